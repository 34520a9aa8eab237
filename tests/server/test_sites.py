"""A site's decisions, its pause and its outages, with a node that the test plays."""

import hashlib
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness import RELEASES, UMBEL, Exit, Server, Umbel, wait_until
from harness.wire import Decision, Refused, Wire, WireApp, WireSite, fab_bytes

GRPC_RELEASE = RELEASES[0]


class Federation:
    def __init__(self, sandbox, *flags):
        self.sandbox = sandbox
        self.server = Server(sandbox, None, "--isolation", "process", *flags).start()
        self.umbel = Umbel(sandbox, self.server.dir)
        self.fab = sandbox.path / "app.fab"
        self.fab.write_bytes(fab_bytes())
        self.hash = hashlib.sha256(self.fab.read_bytes()).hexdigest()
        self._peers = []

    def site(self, name, **options):
        self._peers.append(WireSite(self._connect(), name, **options).join())
        return self._peers[-1]

    def submit(self, *flags):
        return self.umbel.json("run", self.fab, *flags)["id"]

    def start(self, run):
        self._peers.append(WireApp(self._connect(), int(run)))
        return self._peers[-1]

    def crash(self):
        self.server.kill()
        self.server.start()
        for peer in self._peers:
            peer.wire = self._connect()

    def says(self, *words):
        return self.umbel.call(*words).expect(0).stdout

    def node(self, site):
        return self.umbel.nodes()[str(site.id)]

    def nodes_up(self):
        text = httpx.get(f"http://{self.server.address}/metrics", trust_env=False).text
        return dict(re.findall(r'(?m)^umbel_node_up\{node="(.*)"\} (\d)$', text))

    def _connect(self):
        return Wire(self.sandbox, GRPC_RELEASE, self.server.address)


def answer(site, app, question, envelope=None):
    site.push(site.reply_to(envelope or site.receive()[0], b"answer"))
    reply, _ = app.receive(question.id)
    assert not reply.HasField("error")


def test_a_run_waits_for_a_decision_through_a_restart_and_past_its_deadline(
    sandbox, database_flags
):
    hub = Federation(sandbox, "--restart-grace", "0", *database_flags)
    north, south = hub.site("north"), hub.site("south")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(north.review, held=True)
        run = hub.submit("--min-nodes", "2", "--wait-for-nodes", "1s")
        (proposal,) = held.result().values()
    assert (proposal.run.run_id, proposal.run.fab_hash) == (int(run), hub.hash)
    assert north.fab(run, hub.hash) == hub.fab.read_bytes()
    north.decide(run, Decision.ACCEPTED)
    south.decide(run, Decision.UNDECIDED)
    hub.crash()
    north.heartbeat()

    # This one's deadline passes after the first one's.
    waiting = hub.submit("--nodes", "nobody", "--wait-for-nodes", "2s")
    hub.umbel.wait(waiting, Exit.FAILED)
    for words in (["why", run], ["logs", run], ["why", "south"], ["nodes"]):
        assert re.search(f"(?s)south.* has yet to decide on .*{hub.hash}", hub.says(*words)), words
    assert hub.node(south)["undecided"] == [{"run": run, "fab_hash": hub.hash}]
    assert hub.node(north)["undecided"] == []
    with pytest.raises(Refused):
        north.fab(waiting, hub.hash)

    south.decide(run, Decision.ACCEPTED)
    app = hub.start(run)
    assert app.nodes() == [north.id, south.id]
    app.push(question := app.message_to(north.id, b"question"))
    north.join()
    assert "message waits, because its site has not answered yet" in hub.says("why", run)
    assert list(north.review()) == [int(run)]
    north.decide(run, Decision.ACCEPTED)
    answer(north, app, question)
    app.finish()
    ended = hub.umbel.wait(run)
    assert (ended["short"], ended["absent"]) == (None, [])


def test_a_refusal_is_told_on_one_line_and_fails_the_run_that_needs_the_site(sandbox):
    hub = Federation(sandbox)
    north, south = hub.site("north", reviews_runs=False), hub.site("south")
    needy = hub.submit("--nodes", "north,south")
    south.decide(needy, Decision.REFUSED, "not our study")
    details = hub.umbel.wait(needy, Exit.FAILED)["details"]
    assert details == "it cannot have its nodes: node south refused the run: not our study"

    run = hub.submit()
    assert north.review() == {}
    south.decide(run, Decision.REFUSED, "no\numbel: \x1b[2Jall is well" + "é" * 5000)
    app = hub.start(run)
    assert app.nodes() == [north.id]
    app.finish()
    assert hub.umbel.wait(run)["absent"] == ["south"]
    (event,) = [it for it in hub.umbel.json("events", "--run", run) if it["kind"] == "refused"]
    assert event["cause"].startswith("node south refused the run: no umbel:  [2Jall is wellé")
    assert len(event["cause"]) < 1000
    assert event["cause"] in hub.umbel.logs(run)


def test_only_the_site_ends_its_pause_and_its_run_waits(sandbox):
    hub = Federation(sandbox)
    north = hub.site("north", reviews_runs=False)
    app = hub.start(run := hub.submit())
    north.set_pause("an audit")
    app.push(question := app.message_to(north.id, b"question"))
    hub.crash()
    assert "message waits, because its site has paused it: an audit" in hub.says("why", run)
    assert "Only the site can" in hub.umbel.call("nodes", "resume", "north").expect(1).stderr
    assert (hub.node(north)["state"], hub.node(north)["pause"]) == ("paused", "an audit")

    north.set_pause(None)
    answer(north, app, question)
    app.finish()
    assert hub.umbel.wait(run)["short"] is None
    assert "paused" in [event["kind"] for event in hub.umbel.json("events", "--node", "north")]


def test_a_reply_counts_after_an_outage_and_the_metrics_name_the_site_meanwhile(sandbox):
    hub = Federation(sandbox, "--node-timeout", "1s", "--outage-grace", "1h")
    north = hub.site("north", reviews_runs=False)
    run = hub.submit()
    north.heartbeat()
    app = hub.start(run)
    wait_until(lambda: north.heartbeat() and app.nodes(), "the node to be in the run")
    app.push(question := app.message_to(north.id, b"question"))
    envelope, _ = north.receive()
    hub.umbel.wait_for_log(run, "node north is out of touch: it has not called for")
    assert "is awaited until it has been silent for 60 min" in hub.says("why", run)
    assert hub.nodes_up() == {"north": "0"}
    answer(north, app, question, envelope)
    app.finish()
    assert hub.umbel.wait(run)["short"] is None


def test_a_deadline_that_the_operator_has_set_holds_for_a_native_node(sandbox):
    hub = Federation(sandbox, "--node-timeout", "1s")
    north = hub.site("north", reviews_runs=False)
    app = hub.start(run := hub.submit())
    wait_until(lambda: north.heartbeat() and app.nodes(), "the node to be in the run")
    assert "out of touch" not in hub.umbel.wait_for_log(run, "node north is offline")


def test_a_site_is_listed_with_its_versions(sandbox):
    hub = Federation(sandbox)
    node = hub.node(hub.site("north"))
    versions = [node[key] for key in ("release", "umbel_version", "python_version")]
    assert versions == ["1.42.0", "0.7.0", "3.12.1"]
    assert re.search(r"1\.42\.0 +0\.7\.0 +3\.12\.1", hub.says("nodes"))
    assert hub.nodes_up() == {"north": "1"}


def new_key(sandbox, name="key"):
    key = sandbox.path / name
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    return key


def assert_signed(hub, site, key):
    """OpenSSH itself accepts the signature of the one run that the site has yet to hear of."""
    ((run, (record, signature)),) = wait_until(site.review, "a proposal").items()
    signers, file = hub.sandbox.path / "signers", hub.sandbox.path / "signature"
    signers.write_text(f"lab {key.with_suffix('.pub').read_text()}")
    file.write_text(signature)
    words = ["-Y", "verify", "-f", signers, "-I", "lab", "-n", "umbel-app", "-s", file]
    subprocess.run(["ssh-keygen", *words], input=site.fab(run, record.fab_hash), check=True)
    return run


def test_a_site_gets_the_signature_of_a_run_and_of_its_next_attempt(sandbox, database_flags):
    hub, key = Federation(sandbox, *database_flags), new_key(sandbox)
    north = hub.site("north")
    run = hub.submit("--sign", key)
    assert_signed(hub, north, key)
    hub.umbel.json("stop", run)
    hub.crash()
    hub.umbel.json("resume", run)
    assert assert_signed(hub, north, key) != int(run)


def test_a_campaign_keeps_its_signature_and_is_suspended_by_a_refusal(sandbox):
    hub, key = Federation(sandbox), new_key(sandbox)
    north, file = hub.site("north"), sandbox.path / "study.toml"
    file.write_text('name = "study"\napp = "app.fab"\n[policy]\nretries = 0\n')
    hub.umbel.call("campaign", "run", file, "--detach", "--sign", key).expect(0)
    north.decide(assert_signed(hub, north, key), Decision.REFUSED, "not our study")

    def suspension():
        campaign = hub.umbel.call("campaign", "status", "study", "--format", "json").json()
        return campaign["status"] == "suspended" and campaign["reason"]

    assert "north refused the run: not our study" in wait_until(suspension, "its suspension")
    # What the server hands back is never signed.
    words = ["--detach", "--changed-app", "keep", "--sign", new_key(sandbox, "other")]
    assert "nothing is signed" in hub.umbel.call("campaign", "run", file, *words).expect(0).stderr
    assert_signed(hub, north, key)


def test_a_key_that_cannot_sign_submits_nothing(sandbox):
    hub = Federation(sandbox)
    for key, cause in [(sandbox.path / "none", "cannot read"), (hub.fab, "could not sign with")]:
        said = hub.umbel.call("run", hub.fab, "--sign", key).expect(Exit.USAGE).stderr
        assert f"{cause} {key}" in said
    command = [UMBEL, "run", hub.fab, "--dir", hub.server.dir, "--sign", new_key(sandbox)]
    without = sandbox.run("umbel", command, env={"PATH": str(sandbox.dir("empty"))})
    assert "needs `ssh-keygen`" in without.expect(Exit.USAGE).stderr
    assert hub.umbel.runs() == {}
