"""What the storage tests share."""

import contextlib
import json
import os
import sqlite3
import tarfile
from pathlib import Path

import psycopg

SCRIBE = Path(__file__).parent / "scribe"
FIXTURES = Path(__file__).parent / "fixtures"

FILES = {
    "final_model.pt": bytes(range(256)) * 3000,
    "empty": b"",
    "rounds/1/metrics.json": b'{"accuracy": 0.5}',
    "-rf 100% #?\\\n\x1b[2J é": b"odd",
    os.fsdecode(b"not utf-8 \xff"): b"odder",
    f"{'deep/' * 30}{'long' * 50}": b"far",
}


def write_files(folder, files=FILES):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def files_in(folder):
    paths = [path for path in folder.rglob("*") if not path.is_dir()]
    assert not any(path.is_symlink() for path in paths)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def pulled(sandbox, umbel, run, *flags):
    """The run's outputs, by way of `umbel pull`."""
    folder = sandbox.path / f"pulled-{len(list(sandbox.path.glob('pulled-*')))}"
    umbel.call("pull", run, "--to", folder, *flags).expect(0)
    return files_in(folder)


def query(directory, database_flags, *statements):
    """The rows of the last statement. No server may be running on SQLite."""
    if database_flags:
        connection = psycopg.connect(database_flags[1], autocommit=True)
    else:
        connection = sqlite3.connect(directory / "umbel.db", isolation_level=None)
    with contextlib.closing(connection):
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def untar(file, folder):
    with tarfile.open(file) as archive:
        # Debian 12's Python has no `filter` argument, and later ones warn without a filter.
        archive.extraction_filter = lambda member, _: member
        archive.extractall(folder)


def unpack(sandbox, stored_format, database_flags):
    folder, kind = sandbox.dir("fixture"), "postgres" if database_flags else "sqlite"
    untar(FIXTURES / f"format-{stored_format}/{kind}.tar.xz", folder)
    if database_flags:
        query(None, database_flags, (folder / "dump.sql").read_text())
    return folder, json.loads((folder / "facts.json").read_text())
