"""Databases on the Postgres server that scripts/with-postgres starts."""

import contextlib
import os
import uuid
from urllib.parse import urlsplit

import psycopg


@contextlib.contextmanager
def fresh_database():
    """The URL of an empty database, which is dropped afterwards."""
    server = os.environ.get("UMBEL_TEST_POSTGRES")
    assert server, "UMBEL_TEST_POSTGRES is not set: use scripts/test --postgres"
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server)._replace(path=name).geturl()
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
