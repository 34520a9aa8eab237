"""Umbel beside libpq, on the same URLs."""

import contextlib
import sys
from urllib.parse import urlsplit

import psycopg
import pytest

from harness import UMBEL, Exit, Server, wait_until
from harness.postgres import OwnPostgres

pytestmark = pytest.mark.postgres

LIBPQ = "import psycopg, sys; psycopg.connect(sys.argv[1]).close()"
UNTRUSTED = "invalid peer certificate"


class Callers:
    """Of a Postgres with a certificate from the authority `right`."""

    def __init__(self, sandbox, postgres):
        self._sandbox, self._url = sandbox, urlsplit(postgres.url)._replace(query="").geturl()
        for name in ("right", "wrong"):
            sandbox.run("umbel", [UMBEL, "init", "--dir", name]).expect(0)
        self.right, self.wrong = (sandbox.path / name / "tls/ca.pem" for name in ("right", "wrong"))
        postgres.offer_tls(self.right.with_name("server.pem"), self.right.with_name("server.key"))
        with psycopg.connect(postgres.url, autocommit=True) as admin:
            wait_until(lambda: admin.execute("SHOW ssl").fetchone() == ("on",), "TLS to be on")
        self.home = sandbox.dir("home")
        Server(sandbox, None, "--database", self._url, env={"HOME": str(self.home)}).start().stop()

    def umbel(self, query, **env):
        return self._run([UMBEL, "runs", "--database", f"{self._url}?{query}"], env)

    def libpq(self, query, **env):
        return self._run([sys.executable, "-c", LIBPQ, f"{self._url}?{query}"], env)

    def both_connect(self, query, **env):
        self.libpq(query, **env).expect(0)
        self.umbel(query, **env).expect(0)

    def both_refuse(self, cause, query, **env):
        self.libpq(query, **env).expect(1)
        self.umbel_refuses(cause, query, **env)

    def umbel_refuses(self, cause, query, **env):
        told = self.umbel(query, **env).expect(Exit.UNREACHABLE).stderr
        assert cause in told
        assert urlsplit(self._url).password not in told

    def _run(self, command, env):
        env = {name: str(value) for name, value in ({"HOME": self.home} | env).items()}
        return self._sandbox.run("caller", command, env=env)


def test_umbel_refuses_what_libpq_refuses(sandbox):
    with contextlib.closing(OwnPostgres(sandbox)) as postgres:
        callers = Callers(sandbox, postgres)
        right, wrong = callers.right, callers.wrong

        callers.both_connect("sslmode=require&connect_timeout=60&channel_binding=prefer")
        callers.both_connect("sslmode=allow")
        for mode in ("require", "verify-ca", "verify-full"):
            callers.both_connect(f"sslmode={mode}&sslrootcert={right}")
            # The host trusts the server's authority, which must not count beside a named one.
            query = f"sslmode={mode}&sslrootcert={wrong}"
            callers.both_refuse(UNTRUSTED, query, SSL_CERT_FILE=right)
        callers.both_refuse(UNTRUSTED, "", PGSSLMODE="require", PGSSLROOTCERT=wrong)
        callers.both_refuse(UNTRUSTED, f"ssl=true&sslrootcert={wrong}")
        callers.both_refuse("needs sslrootcert", "sslmode=verify-ca", SSL_CERT_FILE=right)
        callers.both_refuse("needs sslmode=verify-full", "sslmode=require&sslrootcert=system")
        callers.both_refuse("unknown parameter `sslmod`", "sslmod=verify-full")
        callers.both_refuse("not an sslmode", "", PGSSLMODE="verify_full")
        callers.both_refuse("not a file of PEM", f"sslmode=require&sslrootcert={__file__}")

        # libpq goes on without a check in these two.
        callers.umbel_refuses("No such file", "sslmode=require&sslrootcert=absent.pem")
        callers.umbel_refuses(UNTRUSTED, f"sslrootcert={wrong}")
        callers.umbel_refuses("cannot enforce sslcrl", f"sslmode=require&sslcrl={right}")
        callers.umbel_refuses("cannot enforce channel_binding", "", PGCHANNELBINDING="require")

        for query in ("sslrootcert=system", "sslmode=verify-full"):
            callers.umbel(query, SSL_CERT_FILE=right).expect(0)
            callers.umbel_refuses(UNTRUSTED, query, SSL_CERT_FILE=wrong)

        by_default = callers.home / ".postgresql/root.crt"
        by_default.parent.mkdir()
        by_default.write_bytes(wrong.read_bytes())
        callers.both_refuse(UNTRUSTED, "sslmode=require")
        callers.both_connect("")
        by_default.write_bytes(right.read_bytes())
        callers.both_connect("sslmode=verify-ca")
