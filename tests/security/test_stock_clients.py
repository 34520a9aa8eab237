"""Stock programs of both releases train over TLS, with node keys, logins and secrets."""

import pytest

from harness import SCRIPTED, SEEDED, UMBEL, Flwr, model_digest, start_superexec, wait_until
from security.credentials import KeyFiles
from security.nginx import Nginx
from security.server import NEWEST, OLDEST, SecureServer
from security.stock import SecureFlwr, bare_supernode_command, start_keyed_supernode
from seeded.model import expected_digest

# 4 MB, which is more than a proxy lets through unless it is told to.
LARGE = {"rounds": 1, "size": 500_000}


def train_with_keys_and_a_login(sandbox, release, server, address):
    """Return each node's id, key and process."""
    keys = [KeyFiles(sandbox, f"site-{partition}") for partition in range(2)]
    ids = [server.umbel.json("nodes", "add", key.public)["id"] for key in keys]
    nodes = [
        start_keyed_supernode(sandbox, release, address, server.ca, key, partition, 2)
        for partition, key in enumerate(keys)
    ]
    flwr = SecureFlwr(sandbox, release, address, server.ca)
    flwr.log_in(server.umbel, "--account", "researcher", "--role", "submitter", app=SEEDED)
    assert set(server.umbel.wait_for_ready_nodes(2)) == set(ids)

    log = flwr.stream(SEEDED, **LARGE).expect(0).stdout
    assert model_digest(log) == expected_digest(**LARGE)
    (run,) = server.umbel.runs()
    assert server.umbel.wait(run)["owner"] == "researcher"
    return list(zip(ids, keys, nodes, strict=True))


def test_training_and_the_return_of_a_killed_node(sandbox, release):
    # With these, the server cannot notice the death before the node is back.
    patient = ["--node-timeout", "1h", "--disconnect-grace", "1h"]
    server = SecureServer(sandbox, release, "--enable-supernode-auth", *patient).start()
    (id_, key, node), _ = train_with_keys_and_a_login(sandbox, release, server, server.address)

    node.kill_tree()
    before = server.umbel.nodes()[id_]["last_pull"]
    node = start_keyed_supernode(sandbox, release, server.address, server.ca, key, 0, 2)

    def is_back():
        restarted = any(event["kind"] == "restarted" for event in server.events("--node", id_))
        return restarted and server.umbel.nodes()[id_]["last_pull"] != before

    node.wait_for(is_back, "the node to pull under its old id")
    assert id_ in server.umbel.wait_for_ready_nodes(2)
    assert len(server.umbel.nodes("--all")) == 2
    assert "duplicate-key" not in [event["kind"] for event in server.events()]


@pytest.mark.nginx
def test_training_through_nginx(sandbox, release):
    server = SecureServer(sandbox, release, "--enable-supernode-auth").start()
    nginx = Nginx(sandbox, server)
    train_with_keys_and_a_login(sandbox, release, server, nginx.address)

    calls = ["/v1/fleet/push-object", "/v1/control/get-auth-tokens"]
    if not release.speaks_http:
        calls = ["/flwr.proto.Fleet/PushObject", "/flwr.proto.Control/GetAuthTokens"]
    for call in calls:
        assert call in nginx.access_log
    kinds = {event["kind"] for event in server.events()}
    assert not kinds & {"duplicate-key", "offline"}

    command = [UMBEL, "runs", "--server", nginx.address, "--root-certificates", server.ca]
    command += ["--token-file", server.dir / "admin.token"]
    assert "researcher" in sandbox.run("umbel", [*command, "--format", "json"]).expect(0).stdout


def test_supervised_nodes_enrol_with_a_join_token_and_train(sandbox, release):
    server = SecureServer(sandbox, release, "--enable-supernode-auth").start()
    token_file = sandbox.path / "join.token"
    token_file.write_text(server.token("lab", "--join", "--label", "site=lab", "--uses", "2"))

    def start_node(partition, *flags):
        command = [UMBEL, "node", "--name", f"lab-{partition}", "--label", "site=elsewhere"]
        command += ["--dir", sandbox.dir("node-host"), "--server", server.address]
        command += ["--root-certificates", server.ca, *flags, "--"]
        command += bare_supernode_command(sandbox, release, partition, 2)
        return sandbox.start(f"node-{partition}", command, release=release)

    nodes = [start_node(partition, "--join-token-file", token_file) for partition in range(2)]
    fab = Flwr(sandbox, release, server.address).build(SEEDED)
    server.umbel.wait_for_ready_nodes(2)
    enrolled = {node["name"]: node["labels"] for node in server.umbel.nodes().values()}
    assert enrolled == {"lab-0": {"site": "lab"}, "lab-1": {"site": "lab"}}

    run = server.umbel.submit(fab, rounds=1)
    server.umbel.wait(run)
    assert model_digest(server.umbel.logs(run)) == expected_digest(rounds=1)

    # The token is used up, and the key is enough.
    ids = set(server.umbel.nodes())
    nodes[0].terminate()
    server.umbel.wait_for_ready_nodes(1)
    start_node(0, "--join-token-file", token_file)
    assert set(server.umbel.wait_for_ready_nodes(2)) == ids
    assert token_file.read_text() not in server.log + nodes[0].output


def test_flwr_supernode_registers_lists_and_unregisters(sandbox):
    server = SecureServer(sandbox, None, "--enable-supernode-auth").start()
    flwr = SecureFlwr(sandbox, NEWEST, server.address, server.ca)
    flwr.log_in(server.umbel)
    key = KeyFiles(sandbox, "clinic")

    id_ = str(flwr.supernode("register", key.public, "--name", "clinic")["node-id"])
    assert server.umbel.nodes()[id_]["name"] == "clinic"
    (listed,) = flwr.supernode("list")["nodes"]
    assert (listed["node-id"], listed["status"]) == (id_, "registered")

    assert flwr.supernode("unregister", id_)["success"]
    assert server.umbel.nodes("--all")[id_]["state"] == "unregistered"
    node = start_keyed_supernode(sandbox, NEWEST, server.address, server.ca, key, 0, 1)
    # The SuperNode ends without a word of why, so the server's log must say it.
    node.wait()
    assert "only registered keys" in server.log


def test_a_superexec_claims_runs_with_the_secret(sandbox):
    server = SecureServer(sandbox, None, "--isolation", "process").start()
    command = ["flower-superexec", "--runtime-api-address", server.address]
    command += ["--root-certificates", server.ca]
    run = server.umbel.submit(Flwr(sandbox, NEWEST, server.address).build(SCRIPTED))

    without = sandbox.start("superexec", command, release=NEWEST)
    wait_until(lambda: "refused AcquireTask" in server.log, "the claim to be refused")
    without.kill_tree()
    assert server.umbel.runs()[run]["status"] == "pending"

    command += ["--superexec-auth-secret-file", server.secret_file]
    sandbox.start("superexec", command, release=NEWEST)
    server.umbel.wait(run)
    assert "the script has ended" in server.umbel.logs(run)


def test_an_old_superexec_claims_runs_on_a_trusted_listener(sandbox):
    listener = ["--serverappio-api-address", "127.0.0.1:0", "--trust-serverappio-api"]
    server = SecureServer(sandbox, None, "--isolation", "process", *listener).start()
    start_superexec(sandbox, OLDEST, server.announcement["addresses"]["runtime"])
    run = server.umbel.submit(Flwr(sandbox, OLDEST, server.address).build(SCRIPTED))
    server.umbel.wait(run)
    assert "the script has ended" in server.umbel.logs(run)
