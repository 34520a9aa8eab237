"""Trouble with the disk or the database costs clients a retry, and damage an error reply."""

import contextlib
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from harness import SEEDED, Cluster, Exit, Gate, is_alive, model_digest, wait_until
from harness.postgres import OwnPostgres
from harness.wire import Refused, WireNode, WireRun
from seeded.model import expected_digest
from storage.props import FILES, pulled, write_files
from survival.props import (
    BLOB,
    GRPC_RELEASE,
    HTTP_RELEASE,
    PatientApp,
    assert_told_to_retry,
    error_reply,
    keep_beating,
    retrying,
)


@contextlib.contextmanager
def full_disk(server):
    """Every write of the server to a file fails, those to its own log too."""
    soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, hard))
    yield
    if server.process.status is None:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (soft, hard))


@contextlib.contextmanager
def locked_tables(url):
    with psycopg.connect(url) as connection:
        connection.execute("LOCK TABLE nodes, runs, messages, objects IN ACCESS EXCLUSIVE MODE")
        yield


def exchange_through(played, trouble):
    """A reply is half uploaded when the trouble begins."""
    app, node = played.app, played.node
    message = app.message_to(node.id, BLOB)
    app.push(message)
    reply = node.reply_to(node.receive()[0], BLOB[::-1])
    node.announce(reply)
    newcomer = WireNode(played.connect())
    calls = [
        lambda: node.push(reply),
        lambda: node.push_object(played.id, reply.chunk, reply.objects[reply.chunk]),
        lambda: app.log("said once\n"),
        newcomer.join,
        played.control.start_run,
    ]

    with trouble:
        for call in calls:
            assert_told_to_retry(call)
        assert node.heartbeat().success
        waiter = played.umbel.start("wait", played.id)
        waiter.wait_for(
            lambda: assert_told_to_retry(newcomer.join) or "waiting for it" in waiter.stderr,
            "it to notice the trouble",
        )

    for call in calls:
        retrying(call)
    assert app.receive(message.id)[1] == reply.objects
    app.finish()
    waiter.expect(Exit.COMPLETED)
    assert played.umbel.wait(played.id)["short"] is None
    assert played.umbel.logs(played.id).count("said once") == 1
    assert len(played.umbel.runs()) == len(played.umbel.nodes("--all")) == 2
    wait_until(lambda: not played.server.blob_files(), "all blobs to be deleted")


def test_a_full_disk(sandbox, release):
    played = WireRun(sandbox, release)
    exchange_through(played, full_disk(played.server))


@contextlib.contextmanager
def failing_writes(played):
    """A new node retries without a pause, so that one commit after another fails."""
    newcomer, done = WireNode(played.connect()), threading.Event()

    def insist():
        while not done.is_set():
            assert_told_to_retry(newcomer.join)

    assert_told_to_retry(newcomer.join)
    with ThreadPoolExecutor() as pool:
        insisting = pool.submit(insist)
        try:
            yield
        finally:
            done.set()
        insisting.result()


def test_on_a_full_disk_commands_read_what_is_stored(sandbox):
    played = WireRun(sandbox, HTTP_RELEASE)
    umbel, run, ended = played.umbel, played.id, played.control.start_run()
    umbel.json("stop", ended)
    played.app.log("stored\n")
    write_files(played.server.dir / f"outputs/{ended}")

    with full_disk(played.server), failing_writes(played):
        assert_told_to_retry(played.control.start_run)
        assert_told_to_retry(lambda: played.app.log("lost\n"))
        assert list(umbel.runs()) == [str(ended), str(run)]
        assert list(umbel.nodes("--all")) == [str(played.node.id)]
        assert umbel.logs(run).endswith("stored\n")
        assert pulled(sandbox, umbel, ended) == FILES
        assert umbel.wait(ended, Exit.STOPPED)["status"] == "stopped"
        for words in (
            ["show", run],
            ["why", played.node.id],
            ["metrics", run],
            ["events"],
            ["token", "list"],
            ["campaign", "status"],
            ["prune", "--older-than", "1d", "--dry-run"],
        ):
            umbel.call(*words).expect(0)
        wait_until(
            lambda: "cannot use its database" in umbel.call("why", run).expect(0).stdout,
            "the trouble to be named",
        )


@pytest.mark.postgres
def test_a_locked_postgres(sandbox, release, postgres_url):
    played = WireRun(sandbox, release, "--database", postgres_url)
    exchange_through(played, locked_tables(postgres_url))


@pytest.mark.postgres
def test_a_restarted_postgres(sandbox, release):
    with contextlib.closing(OwnPostgres(sandbox)) as postgres:
        played = WireRun(sandbox, release, "--database", postgres.url)
        exchange_through(played, postgres.stopped())


@pytest.mark.slow
def test_stock_clients_train_on_through_a_full_disk(sandbox, release):
    cluster, gate = Cluster(sandbox, release), Gate(sandbox)
    gate.hold(1, 1)
    run = cluster.submit(SEEDED, size=100_000, gate=gate.path)
    gate.wait_for(1, 1)
    with full_disk(cluster.server):
        gate.release(1, 1)
        cluster.nodes[1].wait_for_output(r"(?s)Sending(.*retrying){3}")
    assert cluster.umbel.wait(run)["short"] is None
    assert model_digest(cluster.umbel.logs(run)) == expected_digest(size=100_000)


def test_sigint_ends_a_server_that_cannot_write(sandbox, database_flags):
    cluster = Cluster(sandbox, GRPC_RELEASE, *database_flags, nodes=0)
    app, server = PatientApp(cluster), cluster.server
    with locked_tables(database_flags[1]) if database_flags else full_disk(server):
        server.process.send(signal.SIGINT)
        server.process.wait(timeout=10)
    assert not is_alive(app.pid)
    server.start()
    assert "ServerApp" in cluster.umbel.wait(app.run, Exit.FAILED)["details"]


DAMAGE = {
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("victim", ["message", "reply"])
def test_a_blob_damaged_while_the_server_was_down(sandbox, release, victim, damage):
    played = WireRun(sandbox, release)
    app, node, server = played.app, played.node, played.server
    message = app.message_to(node.id, BLOB if victim == "message" else b"small")
    app.push(message)
    if victim == "reply":
        node.push(node.reply_to(node.receive()[0], BLOB))

    server.kill()
    (blob,) = server.blob_files()
    damage(blob)
    server.start()
    app.wire, node.wire = played.connect(), played.connect()

    reason = error_reply(played, message)
    assert f"node {node.id} (127.0.0.1) is damaged" in reason
    assert reason in played.umbel.logs(played.id)
    again = app.message_to(node.id, BLOB)
    app.push(again)
    assert node.receive()[1] == again.objects


@pytest.mark.full
def test_a_reply_that_nobody_collects_is_freed_at_its_ttl(sandbox):
    played = WireRun(sandbox, GRPC_RELEASE)
    app, node = played.app, played.node
    message = app.message_to(node.id, b"small", ttl=10)
    app.push(message)
    node.push(node.reply_to(node.receive()[0], BLOB))
    assert played.server.blob_files()
    keep_beating(node, lambda: not played.server.blob_files(), "the reply to be freed")
    assert played.umbel.runs()[str(played.id)]["short"] is None
    assert "was not collected within the TTL" in error_reply(played, message)


@pytest.mark.root
def test_uploads_are_refused_while_the_database_still_has_room(sandbox):
    disk = sandbox.dir("disk")
    mount = f'mount -t tmpfs -o size=40m tmpfs {disk} && exec "$0" "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", mount]
    played = WireRun(sandbox, HTTP_RELEASE, "--database", disk / "umbel.db", wrapper=wrapper)
    messages = [played.app.message_to(played.node.id, BLOB + bytes([n])) for n in range(20)]
    with pytest.raises(Refused, match="disk is nearly full"):
        list(map(played.app.push, messages))
    played.app.log("commits go on\n" * 10_000)
    played.app.finish()
    assert "disk is nearly full" in played.umbel.wait(played.id)["short"]
