"""Bad calls are refused with their cause, over gRPC (1.22) and HTTP (1.42), and cost nothing."""

import contextlib
import socket
from datetime import timedelta

import pytest

from harness import PATIENCE
from harness.wire import Refused, WireNode, WireRun, fab_bytes, object_id

UNKNOWN_ID = 12345
NODE_UNAVAILABLE = 5


@pytest.fixture
def played(sandbox, release):
    """A run with a message at its node. Whatever the test does, the exchange must then finish."""
    played = WireRun(sandbox, release)
    played.message = played.app.message_to(played.node.id, b"question")
    played.app.push(played.message)
    played.envelope, _ = played.node.receive()
    played.reply = played.node.reply_to(played.envelope, b"answer")
    yield played

    played.node.push(played.reply)
    assert played.app.receive(played.message.id)[1] == played.reply.objects
    played.app.finish()
    assert played.umbel.wait(played.id)["short"] is None
    assert played.control.runs().keys() == {played.id}


@contextlib.contextmanager
def refused(code, cause):
    with pytest.raises(Refused) as refusal:
        yield
    assert refusal.value.code == code, refusal.value
    assert str(cause) in refusal.value.detail


def test_a_truncated_body(played):
    node, app, control = played.node, played.app, played.control
    cut_off = {"run_id": played.id, "object_id": "0" * 64, "object_content": b"content"}
    calls = [
        (node.wire, "Fleet/PushObject", node.headers(), {"node": {"node_id": node.id}, **cut_off}),
        (node.wire, "Fleet/GetRun", node.headers(), {"run_id": played.id}),
        (app.wire, f"{app.service}/PushObject", app.headers(), cut_off),
        (app.wire, f"{app.service}/PushLogs", app.headers(), {"logs": ["a line"]}),
        (control.wire, "Control/StartRun", {}, {"fab": {"content": fab_bytes()}}),
    ]
    for wire, rpc, headers, fields in calls:
        with refused("INVALID_ARGUMENT", "truncated"):
            wire.send(rpc, wire.encode(rpc, **fields)[:-3], headers)


def test_a_connection_that_ends_in_the_middle_of_a_request(played):
    head = b"POST /v1/control/start-run HTTP/1.1\r\nhost: umbel\r\n"
    head += b"content-type: application/protobuf\r\ncontent-length: 1000\r\n\r\n"
    for start in (
        head + b"only this",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\xff\xff",
        b"\x16\x03\x01",
    ):
        with socket.create_connection(("127.0.0.1", played.server.port), PATIENCE) as connection:
            connection.sendall(start)
            connection.shutdown(socket.SHUT_WR)
            assert b"200 OK" not in connection.makefile("rb").read()


def test_an_object_with_a_wrong_hash(played):
    message = played.app.message_to(played.node.id, b"another question")
    for sender, payload in ((played.node, played.reply), (played.app, message)):
        assert payload.chunk in sender.announce(payload).objects_to_push
        altered = payload.objects[payload.chunk][:-1] + b"!"
        with refused("INVALID_ARGUMENT", "hash"):
            sender.push_object(played.id, payload.chunk, altered)
        assert payload.chunk in sender.announce(payload).objects_to_push


def test_an_object_that_nobody_announced(played):
    content = b"ArrayChunk  5\0stray"
    for peer in (played.node, played.app):
        assert not peer.push_object(played.id, object_id(content), content).stored
        assert not peer.pull_object(played.id, object_id(content)).object_found


def test_an_unknown_run(played, release):
    # Older command lines choose what to print by this very text.
    cause = UNKNOWN_ID if release.speaks_http else "Run ID not found"
    for rpc in ("StopRun", "ListRuns", "StreamLogs"):
        with refused("NOT_FOUND", cause):
            played.control.call(rpc, run_id=UNKNOWN_ID)

    node = played.node
    with refused("PERMISSION_DENIED", UNKNOWN_ID):
        node.call("GetRun", node={"node_id": node.id}, run_id=UNKNOWN_ID)
    with refused("PERMISSION_DENIED", UNKNOWN_ID):
        node.pull_object(UNKNOWN_ID, played.message.chunk)
    with refused("PERMISSION_DENIED", UNKNOWN_ID):
        node.announce(node.reply_to(played.envelope, b"answer", run_id=UNKNOWN_ID))


def test_an_unknown_token(played):
    app = played.app
    rpc, body = ("PullTaskInput", {}) if app.headers() else ("PullAppInputs", {"token": "0" * 256})
    with pytest.raises(Refused, match=r"(UNAUTHENTICATED|PERMISSION_DENIED).*token"):
        app.wire.call(f"{app.service}/{rpc}", dict.fromkeys(app.headers(), "0" * 256), **body)


def test_a_call_from_an_unknown_node(played):
    stranger = WireNode(played.connect())
    for stranger.id in (UNKNOWN_ID, played.node.id):
        with refused("UNAUTHENTICATED", "key"):
            stranger.pull()


def test_a_message_to_an_unknown_node_gets_an_error_reply(sandbox, release):
    played = WireRun(sandbox, release)
    app = played.app
    message = app.message_to(UNKNOWN_ID, b"anybody there?")
    assert app.announce(message).message_ids == [message.id]
    app.push(message)
    envelope, _ = app.receive(message.id)
    assert envelope.metadata.reply_to_message_id == message.id
    assert envelope.error.code == NODE_UNAVAILABLE
    assert str(UNKNOWN_ID) in envelope.error.reason
    assert str(UNKNOWN_ID) in played.umbel.runs()[str(played.id)]["short"]


def test_a_missing_wrong_or_stale_signature(played):
    node = played.node
    beat = {"node": {"node_id": node.id}, "heartbeat_interval": 30}
    other = WireNode(node.wire).headers()
    node.clock_skew = timedelta(days=-1)
    stale = node.headers()
    node.clock_skew = timedelta()
    for headers, cause in (
        ({}, "not signed"),
        (other | {"flwr-public-key": node.public_key}, "signature"),
        (node.headers() | {"flwr-public-key": b"no key"}, "key"),
        (stale, "clock"),
    ):
        with refused("UNAUTHENTICATED", cause):
            played.connect().call("Fleet/SendNodeHeartbeat", headers, **beat)


def test_a_reply_in_another_nodes_name(played):
    other = WireNode(played.connect()).join()
    with refused("PERMISSION_DENIED", played.node.id):
        other.announce(played.node.reply_to(played.envelope, b"in its name"))
    with refused("PERMISSION_DENIED", "message"):
        other.announce(other.reply_to(played.envelope, b"in its place"))


def test_a_node_cannot_read_another_nodes_objects(played):
    other = WireNode(played.connect()).join()
    message = played.app.message_to(other.id, b"for the other node")
    played.app.push(message)
    assert not played.node.pull_object(played.id, message.chunk).object_content
    assert other.receive()[1] == message.objects


@pytest.mark.parametrize(
    ("fab", "cause"),
    [
        (b"plain text", "not a zip"),
        (fab_bytes()[:-30], "not a zip"),
        (fab_bytes({"readme.md": "no project"}), "pyproject.toml"),
        (fab_bytes({"pyproject.toml": "[project"}), "pyproject.toml"),
    ],
    ids=["text", "cut-off", "no-pyproject", "bad-toml"],
)
def test_a_bad_fab(played, fab, cause):
    with refused("FAILED_PRECONDITION", cause):
        played.control.start_run(fab)


def test_an_unknown_run_config_key(played):
    with refused("FAILED_PRECONDITION", "cuont"):
        played.control.start_run(override_config={"cuont": {"sint64": 3}})


def test_a_call_that_is_not_served(played, release):
    rpc = "Control/ListInvitations" if release.speaks_http else "ServerAppIo/GetRunStatus"
    with refused("UNIMPLEMENTED", "not"):
        played.control.wire.call(rpc)


def test_a_nul_in_a_log_line_is_stored_with_the_rest(sandbox, release, database_flags):
    played = WireRun(sandbox, release, *database_flags)
    played.app.log("before\0after\n")
    played.app.finish()
    played.crash()
    log = played.umbel.logs(played.id)
    assert "before" in log
    assert "after" in log
