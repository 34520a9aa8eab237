"""Who may claim a run, and who may act as its ServerApp."""

import os
import re
import secrets

import pytest

from harness import SCRIPTED, Exit, Flwr, Server, Umbel
from harness.wire import Refused, Wire, WireApp
from security.connection import NO_CREDENTIAL, NOT_ALLOWED, refused
from security.credentials import superexec_headers
from security.server import NEWEST, OLDEST, SecureServer, activate

CLAIM = "Runtime/AcquireTask"
NOBODY = 65534


@pytest.fixture
def server(sandbox):
    return SecureServer(sandbox, None, "--isolation", "process").start()


def test_a_task_token_reaches_its_own_run_alone(server):
    node = server.add_node(NEWEST)
    activate(node)
    ours, theirs = server.running_app(), server.running_app()
    message = theirs.message_to(node.id, b"their question")
    theirs.push(message)
    reply = node.reply_to(node.receive()[0], b"their answer")
    node.push(reply)

    with refused(NOT_ALLOWED, theirs.run):
        ours.announce(theirs.message_to(node.id, b"in their name"))
    assert not ours.pull_object(theirs.run, reply.chunk).object_content
    assert reply.id not in [tree.object_id for tree in ours.pull(message.id).message_object_trees]
    ours.confirm(theirs.run, reply.id)
    ours.call("PushLogs", run_id=theirs.run, logs=["our line"])
    ours.finish()

    assert "our line" not in server.umbel.logs(theirs.run)
    assert theirs.receive(message.id)[1] == reply.objects
    assert server.umbel.runs()[str(theirs.run)]["status"] == "running"
    with refused(NO_CREDENTIAL):
        ours.nodes()


def test_a_claim_needs_a_fresh_signature_of_that_very_request(server):
    secret = server.secret_file.read_bytes()
    wire = server.wire(NEWEST)
    body = wire.encode(CLAIM, supported_task_types=["flwr-serverapp"])
    control = server.control(NEWEST, server.admin_token)
    control.start_run()
    used = superexec_headers(secret, CLAIM, body)
    assert wire.schema.response(CLAIM).FromString(wire.send(CLAIM, body, used)).token

    waiting = control.start_run()
    for headers in (
        used,
        used | {"flwr-superexec-nonce": "0" * 32},
        superexec_headers(b"another secret", CLAIM, body),
        superexec_headers(secret, CLAIM, b"another request"),
        superexec_headers(secret, "Runtime/GetRun", body),
        superexec_headers(secret, CLAIM, body, age=86_400),
        superexec_headers(secret, CLAIM, body, age=-86_400),
    ):
        with refused(NO_CREDENTIAL):
            server.wire(NEWEST).send(CLAIM, body, headers)
    assert server.umbel.runs()[str(waiting)]["status"] == "pending"


@pytest.mark.parametrize("age", [0, 240, -240], ids=["on time", "slow clock", "fast clock"])
def test_a_claim_stays_used_after_a_crash_and_a_new_one_is_served(sandbox, database_flags, age):
    server = SecureServer(sandbox, None, "--isolation", "process", *database_flags).start()
    secret = server.secret_file.read_bytes()
    body = server.wire(NEWEST).encode(CLAIM, supported_task_types=["flwr-serverapp"])

    def claimed_run(headers):
        wire = server.wire(NEWEST)
        return wire.schema.response(CLAIM).FromString(wire.send(CLAIM, body, headers)).task.run_id

    control = server.control(NEWEST, server.admin_token)
    first, second = control.start_run(), control.start_run()
    used = superexec_headers(secret, CLAIM, body, age)
    assert claimed_run(used) == first

    server.kill()
    server.start()
    with refused(NO_CREDENTIAL, "replay"):
        claimed_run(used)
    assert claimed_run(superexec_headers(secret, CLAIM, body, age)) == second


@pytest.mark.parametrize("flag", ["--superexec-auth-secret-file", "--admin-token-file"])
def test_a_secret_that_could_be_guessed_is_refused(sandbox, flag):
    file = sandbox.path / "secret"
    file.write_text(secrets.token_hex(12)[:23] + "\n")
    server = Server(sandbox, None, flag, file)
    assert f"{file} is short enough to guess" in server.spawn().expect(Exit.USAGE).stderr
    assert not (server.dir / "admin.token").exists()

    file.write_text(secrets.token_hex(12))
    server.start().stop()


def test_a_short_admin_token_in_the_state_directory_is_refused(server):
    server.stop()
    (server.dir / "admin.token").write_text("admin\n")
    assert "admin.token is short enough to guess" in server.spawn().expect(Exit.USAGE).stderr


def test_a_listener_of_its_own_is_not_trusted_unless_marked(sandbox, release):
    flags = ["--isolation", "process", "--serverappio-api-address", "127.0.0.1:0"]
    server = SecureServer(sandbox, None, *flags).start()
    run = server.control(release, server.admin_token).start_run()
    with refused(NO_CREDENTIAL):
        WireApp(Wire(sandbox, release, server.announcement["addresses"]["runtime"]), run)


def test_trust_in_one_listener_does_not_spread_to_the_others(sandbox):
    flags = ["--isolation", "process", "--serverappio-api-address", "127.0.0.1:0"]
    server = SecureServer(sandbox, None, *flags, "--trust-serverappio-api").start()
    trusted = Wire(sandbox, OLDEST, server.announcement["addresses"]["runtime"])
    run = server.control(OLDEST, server.admin_token).start_run()
    assert WireApp(trusted, run).nodes() == []

    with pytest.raises(Refused, match=f"{NO_CREDENTIAL}|UNIMPLEMENTED"):
        server.wire(OLDEST).call("ServerAppIo/GetNodes", run_id=run)
    with refused("UNIMPLEMENTED"):
        trusted.call("Control/ListRuns")
    # Nor does it open the runs whose ServerApps have a token to show.
    later = server.control(NEWEST, server.admin_token).start_run()
    WireApp(Wire(sandbox, NEWEST, server.announcement["addresses"]["runtime"]), later)
    with pytest.raises(Refused, match=f"{NO_CREDENTIAL}|{NOT_ALLOWED}"):
        trusted.call("ServerAppIo/GetNodes", run_id=later)


class Launched:
    """A stock ServerApp that Umbel has started, with what its own user can find out about it."""

    def __init__(self, sandbox, release, kind=SecureServer):
        self.server = kind(sandbox, release, "--runner", "stock").start()
        umbel = Umbel(sandbox, self.server.dir)
        fab = Flwr(sandbox, release, self.server.address).build(SCRIPTED)
        self.run = umbel.submit(fab, ending="wait")
        umbel.wait_for_log(self.run, "end of report")
        (app,) = self.server.process.descendants("flwr-serverapp")
        self.arguments = " ".join(app.cmdline())
        self.port = re.search(r"-api-address 127\.0\.0\.1:(\d+)", self.arguments)[1]
        flag, value = re.search(r"--(token|token-file) (\S+)", self.arguments).groups()
        self.token = value if flag == "token" else (self.server.cwd / value).read_text().strip()


def test_with_accounts_a_launched_apps_token_works_for_nobody_else(sandbox, release):
    app = Launched(sandbox, release)
    headers = {"flwr-task-token": app.token}
    with refused(NO_CREDENTIAL, "another user or program"):
        Wire(sandbox, NEWEST, f"127.0.0.1:{app.port}").call("Runtime/GetNodes", headers)

    with refused(NO_CREDENTIAL):
        app.server.wire(NEWEST).call("Runtime/GetNodes", headers)
    with pytest.raises(Refused, match=f"{NO_CREDENTIAL}|{NOT_ALLOWED}"):
        app.server.wire(OLDEST).call("ServerAppIo/PullAppInputs", token=app.token)
    assert app.token not in app.server.log + app.server.umbel.logs(app.run)
    # Older releases take it in no other way.
    assert (app.token in app.arguments) == (not release.speaks_http)


@pytest.mark.root
def test_another_user_cannot_act_as_a_launched_app(sandbox, release):
    assert os.geteuid() == 0, "only root can make a call as another user"
    app = Launched(sandbox, release, Server)
    request = "POST /v1/runtime/get-nodes HTTP/1.0\r\ncontent-type: application/protobuf\r\n"
    request += f"content-length: 0\r\nflwr-task-token: {app.token}\r\n\r\n"

    def call_as(user):
        script = 'exec 3<>"/dev/tcp/127.0.0.1/$1" && printf %s "$2" >&3 && cat <&3'
        command = ["setpriv", "--reuid", user, "--regid", user, "--clear-groups"]
        command += ["bash", "-c", script, "call", app.port, request]
        return sandbox.run("caller", command, cwd="/").stdout

    answer = call_as(NOBODY)
    assert "401 Unauthorized" in answer
    assert "another user" in answer
    assert "200 OK" in call_as(0)
