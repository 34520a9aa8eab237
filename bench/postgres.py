"""The throw-away Postgres of scripts/with-postgres."""

import os
import subprocess
import uuid
from urllib.parse import urlsplit

from bench.workspace import MeasurementError


def _url() -> str:
    return os.environ["UMBEL_TEST_POSTGRES"]


def _ask(sql: str) -> str:
    command = ["psql", "--no-psqlrc", "--no-align", "--tuples-only", "--command", sql, _url()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MeasurementError(f"psql failed: {done.stderr}")
    return done.stdout.strip()


def pid() -> int:
    return int(_ask("SELECT pg_read_file('postmaster.pid')").split()[0])


def new_database() -> str:
    """Return its URL."""
    if _ask("SHOW fsync") != "on":
        raise MeasurementError("this Postgres does not sync its commits")
    name = f"bench_{uuid.uuid4().hex}"
    _ask(f"CREATE DATABASE {name}")
    return urlsplit(_url())._replace(path=name).geturl()
