"""`umbel init`, and certificates that change under a running server."""

import socket
import ssl
import stat

import pytest

from harness import PATIENCE, UMBEL, Exit, Server, Umbel, wait_until
from security.server import NEWEST, SecureServer, activate


def served_certificate(server, name="localhost"):
    """As PEM text, once it is verified against the server's CA."""
    context = ssl.create_default_context(cafile=server.ca)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with (
        socket.create_connection(("127.0.0.1", server.port), PATIENCE) as plain,
        context.wrap_socket(plain, server_hostname=name) as tls,
    ):
        return ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))


def test_init_is_all_that_a_server_needs(sandbox):
    server = SecureServer(sandbox, None).start()
    assert server.announcement["tls"]
    assert server.announcement["root_certificates"] == str(server.ca)
    for name in ("umbel.example.org", "localhost", "127.0.0.1", "::1"):
        assert served_certificate(server, name)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        served_certificate(server, "other.example.org")

    assert server.umbel.runs() == {}
    assert "token" in server.umbel_with(None, "runs").expect(Exit.FAILED).stderr
    for line in ("flower-supernode", "flwr login", "umbel.example.org", "ca.pem"):
        assert line in server.init.output
    assert server.admin_token not in server.init.output


def test_only_the_owner_can_read_the_secrets(sandbox):
    server = SecureServer(sandbox, None).start()
    for name in (".", "tls/ca.key", "tls/server.key", "admin.token", "superexec.secret"):
        assert stat.S_IMODE((server.dir / name).stat().st_mode) & 0o077 == 0, name


def test_a_directory_that_others_can_enter_shows_them_no_secret(sandbox):
    sandbox.dir("server-state").chmod(0o755)
    server = SecureServer(sandbox, None, "--isolation", "process").start()
    node = server.add_node(NEWEST)
    activate(node)
    app = server.running_app()
    app.log("private words")
    app.push(app.message_to(node.id, bytes(100_000)))
    assert server.blob_files()

    def visible(directory):
        for path in directory.iterdir() if directory.stat().st_mode & 0o011 else ():
            if path.is_dir():
                yield from visible(path)
            elif path.stat().st_mode & 0o044 and path.stat().st_size:
                yield path.name

    public = {"ca.pem", "server.pem", "server.json", "accounts", "owner", "umbel.db.owner"}
    assert set(visible(server.dir)) <= public


def test_init_again_renews_the_certificate_of_a_running_server_and_nothing_else(sandbox):
    server = SecureServer(sandbox, None).start()
    kept = [server.ca, server.dir / "tls/ca.key", server.dir / "admin.token", server.secret_file]
    before = [path.read_bytes() for path in kept]
    old = served_certificate(server)

    server.umbel.call("init", "--host", "renamed.example.org").expect(0)
    wait_until(lambda: served_certificate(server) != old, "the new certificate")
    assert served_certificate(server, "renamed.example.org")
    assert [path.read_bytes() for path in kept] == before
    assert server.umbel.runs() == {}


@pytest.mark.parametrize("damage", ["cut off", "of another key"])
def test_a_broken_renewal_keeps_the_old_certificate(sandbox, damage):
    server = SecureServer(sandbox, None).start()
    old = served_certificate(server)
    logged = len(server.log)
    broken = old[:200] if damage == "cut off" else server.ca.read_text()
    (server.dir / "tls/server.pem").write_text(broken)

    wait_until(lambda: "server.pem" in server.log[logged:], "a complaint about the certificate")
    assert served_certificate(server) == old

    server.umbel.call("init", "--host", "umbel.example.org").expect(0)
    wait_until(lambda: served_certificate(server) != old, "the repaired certificate")


def test_the_stock_flags_give_tls_without_accounts(sandbox):
    tls = SecureServer(sandbox, None).dir / "tls"
    directory = sandbox.path / "other-state"
    command = [UMBEL, "serve", "--dir", directory, "--port", 0]
    command += ["--ssl-certfile", tls / "server.pem", "--ssl-keyfile", tls / "server.key"]
    command += ["--ssl-ca-certfile", tls / "ca.pem"]
    assert "--insecure" in sandbox.run("umbel", [*command, "--insecure"]).expect(Exit.USAGE).stderr

    process = sandbox.start("server", command)
    process.wait_for((directory / "server.json").exists, "server.json")
    assert Umbel(sandbox, directory).runs() == {}
    assert not (directory / "admin.token").exists()


@pytest.mark.parametrize(
    ("flags", "warns"),
    [(["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--auth"], False), ([], False)],
    ids=["exposed", "exposed-with-accounts", "loopback"],
)
def test_a_control_api_beyond_loopback_without_accounts_is_warned_of(sandbox, flags, warns):
    # It can start no ServerApp, so nobody can use it to run code while it is open.
    server = Server(sandbox, None, "--isolation", "process", *flags).start()
    server.stop()
    warnings = [line for line in server.log.splitlines() if "WARN" in line and "run code" in line]
    assert bool(warnings) == warns, server.log
