"""What a database gets that declines TLS and asks for the password as plain text."""

import socket
import struct

import pytest

from harness import PATIENCE, UMBEL, Exit

PASSWORD = "not-for-strangers"
TLS_REQUEST = struct.pack("!II", 8, 80877103)
PASSWORD_REQUEST = b"R" + struct.pack("!II", 8, 3)


def answer_to_impostor(sandbox, listener, url, *flags, **env):
    """Return the server that has dialled, and its answer to the request for its password."""
    command = [UMBEL, "serve", "--insecure", "--port", 0, "--database", url, *flags]
    server = sandbox.start("server", command, env={"HOME": str(sandbox.path)} | env)
    listener.settimeout(PATIENCE)
    with listener.accept()[0] as link:
        link.settimeout(PATIENCE)
        greeting = link.recv(4096)
        if greeting == TLS_REQUEST:
            link.sendall(b"N")
            greeting = link.recv(4096)
        if not greeting:
            return server, None
        link.sendall(PASSWORD_REQUEST)
        return server, link.recv(4096)


@pytest.fixture
def listener(sandbox):
    return sandbox.closing(socket.create_server(("127.0.0.1", 0)))


def url_of(listener, query="", user="umbel"):
    return f"postgres://{user}@127.0.0.1:{listener.getsockname()[1]}/umbel?{query}"


@pytest.mark.parametrize("query", ["", "sslmode=prefer", "sslmode=allow"])
@pytest.mark.parametrize("source", ["url", "file", "variable", "pgpass"])
def test_the_password_is_withheld_and_the_way_out_is_named(sandbox, listener, source, query):
    file = sandbox.path / (".pgpass" if source == "pgpass" else "password")
    file.write_text(f"*:*:*:*:{PASSWORD}" if source == "pgpass" else PASSWORD)
    file.chmod(0o600)
    url = url_of(listener, query, f"umbel:{PASSWORD}" if source == "url" else "umbel")
    flags = ["--database-password-file", file] if source == "file" else []
    env = {"PGPASSWORD": PASSWORD} if source == "variable" else {}

    server, answer = answer_to_impostor(sandbox, listener, url, *flags, **env)
    assert answer is None
    told = server.expect(Exit.FAILED).stderr
    assert "declines TLS" in told
    assert "sslmode=disable" in told
    assert PASSWORD not in told


@pytest.mark.parametrize(
    ("query", "env"), [("sslmode=disable", {}), ("", {"PGSSLMODE": "disable"})]
)
def test_sslmode_disable_lets_the_password_go(sandbox, listener, query, env):
    url = url_of(listener, query, f"umbel:{PASSWORD}")
    assert PASSWORD.encode() in answer_to_impostor(sandbox, listener, url, **env)[1]


def test_without_a_password_no_tls_is_needed(sandbox, listener):
    url = url_of(listener, user="odd%2F%5Bname")
    assert answer_to_impostor(sandbox, listener, url)[1] == b"p\0\0\0\5\0"


def test_a_unix_socket_needs_no_tls(sandbox):
    listener = sandbox.closing(socket.socket(socket.AF_UNIX))
    listener.bind(str(sandbox.path / ".s.PGSQL.5432"))
    listener.listen()
    url = f"postgres:///umbel?host={sandbox.path}&password={PASSWORD}"
    assert PASSWORD.encode() in answer_to_impostor(sandbox, listener, url)[1]
