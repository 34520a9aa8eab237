"""What a server has acknowledged is there after a restart, on SQLite and on Postgres."""

import contextlib
import sqlite3

import psycopg
import pytest

from harness import SEEDED, Cluster, Exit, Server, model_digest, wait_until
from harness.wire import WireRun
from seeded.model import expected_digest

# Too large to be kept in the database.
BLOB = bytes(range(256)) * 8192


def stored_objects(server, database_flags):
    """Count the rows. The server must have ended, because it keeps SQLite to itself."""
    if database_flags:
        connection = psycopg.connect(database_flags[-1])
    else:
        connection = sqlite3.connect(server.dir / "umbel.db")
    with contextlib.closing(connection):
        return connection.execute("SELECT count(*) FROM objects").fetchone()[0]


def test_stock_nodes_runs_and_logs_outlast_a_restart(sandbox, release, database_flags):
    cluster = Cluster(sandbox, release, *database_flags)
    umbel = cluster.umbel
    first = cluster.submit(SEEDED, rounds=1)
    finished, log, nodes = umbel.wait(first), umbel.logs(first), umbel.nodes()
    assert model_digest(log) == expected_digest(rounds=1)

    cluster.server.stop()
    cluster.server.start()
    assert umbel.runs() == {first: finished}
    assert log in cluster.flwr.log(first).expect(0).stdout
    assert umbel.nodes().keys() == nodes.keys()

    assert model_digest(cluster.train(SEEDED, rounds=1, seed=1)) == expected_digest(
        rounds=1, seed=1
    )
    assert umbel.nodes("--all").keys() == nodes.keys()


@pytest.mark.parametrize("data", [b"small", BLOB], ids=["small", "blob"])
def test_a_message_outlasts_a_crash_at_every_stage(sandbox, release, database_flags, data):
    played = WireRun(sandbox, release, *database_flags)
    app, node = played.app, played.node
    message = app.message_to(node.id, data)
    app.push(message)
    app.log("before the crashes\n")

    played.crash()
    envelope, objects = node.receive()
    assert objects == message.objects

    played.crash()
    reply = node.reply_to(envelope, data[::-1])
    node.push(reply)

    played.crash()
    assert app.receive(message.id)[1] == reply.objects
    app.finish()

    played.crash()
    played.umbel.wait(played.id)
    assert "before the crashes" in played.umbel.logs(played.id)


@pytest.mark.parametrize("ending", ["completed", "stopped"])
def test_a_run_that_ends_frees_the_objects_that_nobody_took(
    sandbox, release, database_flags, ending
):
    played = WireRun(sandbox, release, *database_flags)
    played.app.push(played.app.message_to(played.node.id, BLOB))
    played.server.kill()
    assert stored_objects(played.server, database_flags) > 0
    played.restart()
    assert played.server.blob_files()

    if ending == "completed":
        played.app.finish()
    else:
        played.umbel.json("stop", played.id)
    wait_until(lambda: not played.server.blob_files(), "the run's blobs to be deleted")
    played.server.stop()
    assert stored_objects(played.server, database_flags) == 0


@pytest.mark.parametrize("end_server", [Server.stop, Server.kill], ids=["stopped", "killed"])
def test_results_are_read_with_no_server_running(sandbox, release, end_server):
    played = WireRun(sandbox, release)
    umbel, run = played.umbel, played.id
    played.app.log("a line to keep\n")
    stopped = umbel.json("stop", run)

    end_server(played.server)
    assert umbel.runs() == {str(run): stopped}
    assert umbel.wait(run, Exit.STOPPED) == stopped
    assert "a line to keep" in umbel.logs(run)
    assert umbel.nodes().keys() == {str(played.node.id)}


def test_the_in_memory_database_keeps_nothing(sandbox, release):
    played = WireRun(sandbox, release, "--database", ":flwr-in-memory:")
    assert played.umbel.runs()
    played.crash()
    assert played.umbel.runs() == {}
