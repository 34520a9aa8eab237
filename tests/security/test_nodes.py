"""Node authentication: who gets in, and under which id, name and labels."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from harness import Exit, wait_until
from security.connection import NO_CREDENTIAL, refused
from security.credentials import KeyFiles, holder_of
from security.server import NEWEST, SecureServer, activate
from security.supervisor import attach, group_request, supervise

CONFLICT = "FAILED_PRECONDITION"


@pytest.fixture
def server(sandbox):
    return SecureServer(sandbox, None, "--enable-supernode-auth", "--isolation", "process").start()


def names_and_labels(server):
    return {node["name"]: node["labels"] for node in server.umbel.nodes().values()}


def test_a_registration_outlasts_goodbyes_and_crashes_until_it_is_removed(
    sandbox, release, database_flags
):
    server = SecureServer(sandbox, None, "--enable-supernode-auth", *database_flags).start()
    node = server.add_node(release)
    assert activate(node) == node.id
    if release.speaks_http:
        node.call("UnregisterNode", node_id=node.id)
    else:
        node.call("DeleteNode", node={"node_id": node.id})
    server.kill()
    server.start()
    node.wire = server.wire(release)
    assert activate(node) == node.id

    server.umbel.json("nodes", "remove", node.id)
    for call in (node.heartbeat, lambda: activate(node)):
        with refused(NO_CREDENTIAL, "registered"):
            call()


def test_nodes_from_before_authentication_was_on_are_out(sandbox, release):
    server = SecureServer(sandbox, None, "--allow-any-node").start()
    node = server.stranger(release).join()
    server.stop()
    server.flags.clear()
    node.wire = server.start().wire(release)
    for call in (node.heartbeat, lambda: activate(node)):
        with refused(NO_CREDENTIAL, "registered"):
            call()


def test_a_key_is_registered_once(server, sandbox):
    key = KeyFiles(sandbox, "site")
    id_ = server.umbel.json("nodes", "add", key.public)["id"]
    assert id_ in server.umbel.call("nodes", "add", key.public).expect(Exit.USAGE).stderr
    mistake = server.umbel.call("nodes", "add", key.private).expect(Exit.USAGE)
    assert "public key" in mistake.stderr


def test_every_call_on_a_connection_needs_a_true_signature(server, release):
    node = server.add_node(release)
    activate(node)
    borrowed = server.stranger(release).headers() | {"flwr-public-key": node.public_key}
    beat = {"node": {"node_id": node.id}, "heartbeat_interval": 30}
    with refused(NO_CREDENTIAL, "signature"):
        node.wire.call("Fleet/SendNodeHeartbeat", borrowed, **beat)


def test_two_live_holders_of_a_key_are_reported(server, release):
    first = server.add_node(release)
    second = holder_of(first.key, server.wire(release))
    activate(first)
    second.id = activate(second)
    done = Event()

    def keep_pulling(node):
        while not done.wait(0.05):
            node.pull()

    with ThreadPoolExecutor() as threads:
        for node in (first, second):
            threads.submit(keep_pulling, node)
        try:
            wait_until(lambda: "duplicate-key" in server.log, "a warning")
            assert "duplicate-key" in [e["kind"] for e in server.events("--node", first.id)]
            assert "two live processes" in server.umbel.call("why", first.id).stdout
        finally:
            done.set()
            # Ends the pull that is held.
            server.kill()


def test_a_group_answers_only_for_its_own_nodes_and_an_older_one_is_told_to_upgrade(sandbox):
    server = SecureServer(sandbox, None, "--allow-any-node").start()
    group, other = server.stranger(NEWEST), server.stranger(NEWEST)
    with refused(CONFLICT, "upgrade"):
        supervise(group, "Attach", group_request("lab", 2, revision=0))
    with refused(CONFLICT, "upgrade"):
        group.wire.connection.post("/umbel.v1.runner.GroupRunner/Watch", b"", group.headers())
    supervise(group, "Attach", group_request("lab", 2))
    supervise(other, "Attach", group_request("rival", 2))

    member = {"node_id": int(server.umbel.json("nodes", "resume", "lab:1")["id"])}
    confirmation = {"node": member, "run_id": 1, "message_object_id": "0" * 64}
    group.call("ConfirmMessageReceived", **confirmation)
    with refused(NO_CREDENTIAL):
        other.call("ConfirmMessageReceived", **confirmation)
    with refused(NO_CREDENTIAL):
        group.call("UnregisterNode", **member)


def test_only_a_nodes_own_key_has_its_name_even_while_it_is_offline(server):
    owner, other = server.add_node(NEWEST), server.add_node(NEWEST)
    attach(owner, "north")
    supervise(owner, "Detach")
    token = server.token("lab", "--join", "--uses", "1")

    with refused(CONFLICT, "north"):
        attach(other, "north")
    newcomer = server.stranger(NEWEST)
    with refused(CONFLICT, "north"):
        attach(newcomer, "north", join_token=token)
    assert server.umbel.nodes()[str(owner.id)]["name"] == "north"
    # The refusal did not spend the token.
    attach(newcomer, "south", join_token=token)


def test_a_node_cannot_change_its_name_or_labels(server):
    node = server.add_node(NEWEST, "--name", "north", "--label", "tier=public", "--label", "gpu=no")
    attach(node, "vault", {"tier": "secret", "more": "yes"})
    assert names_and_labels(server) == {"north": {"tier": "public", "gpu": "no"}}

    server.umbel.json("nodes", "label", "north", "tier=internal", "gpu=")
    attach(node, "north", {"tier": "secret"}, server.token("x", "--join", "--label", "tier=secret"))
    assert names_and_labels(server) == {"north": {"tier": "internal"}}


def test_a_join_token_ends_when_it_is_used_up_revoked_or_expired(server):
    used = server.token("used", "--join", "--uses", "1", "--label", "site=lab")
    revoked = server.umbel.json("token", "create", "revoked", "--join")
    expired = server.token("expired", "--join", "--expires", "1ms")
    attach(server.stranger(NEWEST), "first", join_token=used)
    server.umbel.call("token", "revoke", revoked["info"]["id"]).expect(0)
    server.kill()
    server.start()

    for token in (used, revoked["token"], expired, server.token("account", "--role", "admin")):
        with refused(NO_CREDENTIAL, "join token"):
            attach(server.stranger(NEWEST), "second", join_token=token)
    assert names_and_labels(server) == {"first": {"site": "lab"}}
