"""A server refuses state that is in use or not its own, and leaves it untouched."""

import contextlib
import sqlite3

import psycopg
import pytest

from harness import Exit, Server, StockSuperLink
from harness.wire import Wire, WireControl, WireRun


def refusal(server):
    return server.spawn().expect(Exit.FAILED).stderr


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_refused_and_untouched(sandbox, database, cause):
    before = contents(database.parent)
    assert cause in refusal(Server(sandbox, None, "--database", database, name="refused"))
    assert contents(database.parent) == before


def assert_still_serves(played):
    message = played.app.message_to(played.node.id, b"still there")
    played.app.push(message)
    assert played.node.receive()[1] == message.objects
    assert played.umbel.runs()[str(played.id)]["status"] == "running"


def test_a_second_server_on_the_same_directory(sandbox, release):
    played = WireRun(sandbox, release)
    # The first server goes on writing to its database and its owner record, so only names compare.
    files = contents(played.server.dir).keys()
    announced = (played.server.dir / "server.json").read_text()
    second = Server(sandbox, None, name="second")
    second.dir = played.server.dir

    assert str(played.server.process.pid) in refusal(second)
    assert contents(played.server.dir).keys() == files
    assert (played.server.dir / "server.json").read_text() == announced
    assert_still_serves(played)


def test_a_second_server_on_the_same_database(sandbox, release, database_flags):
    flags = database_flags or ["--database", sandbox.dir("elsewhere") / "shared.db"]
    played = WireRun(sandbox, release, *flags)
    assert "another" in refusal(Server(sandbox, None, *flags, name="second"))
    assert_still_serves(played)


def test_a_database_of_stock_flower(sandbox, release):
    database = sandbox.dir("stock") / "state.db"
    superlink = StockSuperLink(sandbox, release, "--isolation", "process", "--database", database)
    WireControl(Wire(sandbox, release, superlink.control)).start_run()
    superlink.process.terminate()
    assert_refused_and_untouched(sandbox, database, "Flower")


def test_a_database_of_a_newer_umbel(sandbox):
    database = sandbox.dir("newer") / "umbel.db"
    Server(sandbox, None, "--database", database).start().stop()
    with contextlib.closing(sqlite3.connect(database)) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        connection.execute(f"PRAGMA user_version = {version + 1}")
    assert_refused_and_untouched(sandbox, database, "newer")


def test_a_file_that_is_no_database(sandbox):
    thesis = sandbox.dir("papers") / "thesis.tex"
    thesis.write_text("\\documentclass{book}\n" * 100)
    assert_refused_and_untouched(sandbox, thesis, "thesis.tex")


@pytest.mark.postgres
def test_a_postgres_database_of_another_program(sandbox, postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("CREATE TABLE invoices AS SELECT 42 AS total")
        server = Server(sandbox, None, "--database", postgres_url)
        assert "not an Umbel database" in refusal(server)
        tables = connection.execute("SELECT relname FROM pg_stat_user_tables").fetchall()
        assert tables == [("invoices",)]
        assert connection.execute("SELECT total FROM invoices").fetchall() == [(42,)]


@pytest.mark.postgres
def test_a_postgres_database_of_a_newer_umbel(sandbox, postgres_url):
    server = Server(sandbox, None, "--database", postgres_url).start()
    server.stop()
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        before = connection.execute("UPDATE umbel SET format = format + 1 RETURNING *").fetchall()
        assert "newer" in refusal(server)
        assert connection.execute("SELECT * FROM umbel").fetchall() == before
