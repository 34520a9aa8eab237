"""`umbel doctor` against the real server. Its Rust tests cover each verdict."""

import os
import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from harness import RELEASES, UMBEL, Exit, Server, Umbel
from harness.flower import is_listening
from security.credentials import KeyFiles
from security.nginx import Nginx
from security.server import SecureServer


@pytest.fixture
def doctor(sandbox):
    """Returns the problems by verdict. Its flwr is a stand-in, which starts at once."""
    flwr = sandbox.dir("bin") / "flwr"
    flwr.write_text("#!/bin/sh\necho Flower version: 1.42.0\n")
    flwr.chmod(0o755)

    def run(*words, prefix=(), hold="10ms"):
        command = [*prefix, UMBEL, "doctor", *words, "--hold", hold, "--timeout", "60"]
        env = {"PATH": str(flwr.parent)}
        process = sandbox.run("doctor", [*command, "--format", "json"], env=env)
        report = process.json()
        problems = {f["verdict"]: f for f in report["findings"] if f["level"] == "problem"}
        process.expect(Exit.FAILED if problems else Exit.COMPLETED)
        assert report["ok"] == (not problems)
        return problems

    return run


def test_all_is_well_with_a_real_flwr_and_nothing_changes(sandbox, release):
    server = SecureServer(sandbox, release).start()
    before = server.events()
    printed = server.umbel.call("doctor", "--hold", "10ms", "--timeout", "60").expect(0).stdout
    for words in (f"flwr {release} is", "is writable", "accepts this token", "over gRPC arrives"):
        assert words in printed
    assert printed.endswith("All is well.\n")
    assert server.events() == before


def test_an_empty_place_has_no_flwr_and_no_server(sandbox):
    env = {"PATH": str(sandbox.dir("empty"))}
    printed = sandbox.run("doctor", [UMBEL, "doctor"], env=env).expect(Exit.FAILED).stdout
    assert "flwr is not on PATH" in printed
    assert "no server is running" in printed
    assert not (sandbox.path / ".umbel").exists()


def test_a_read_only_directory(sandbox, doctor):
    directory = sandbox.dir("state")
    directory.chmod(0o500)
    # Root may write anywhere until it gives that up.
    prefix = [shutil.which("setpriv"), "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    assert list(doctor("--dir", directory, prefix=prefix)) == ["directory-read-only", "no-server"]


def test_bad_arguments_are_usage_errors(sandbox):
    address = f"127.0.0.1:{sandbox.reserve_port()}"
    public = KeyFiles(sandbox, "node").public
    for words, cause in [
        (["127.0.0.1"], "HOST:PORT"),
        ([f"https://{address}"], "HOST:PORT"),
        ([address, "--key-file", public], "neither an OpenSSH private key"),
        ([address, "--root-certificates", public], "no PEM certificate"),
        ([address, "--hold", "2m"], "at most 60"),
    ]:
        assert cause in sandbox.run("doctor", [UMBEL, "doctor", *words]).expect(Exit.USAGE).stderr


def test_a_plaintext_server_with_a_port_for_each_api(sandbox, doctor):
    control = f"127.0.0.1:{sandbox.reserve_port()}"
    server = Server(sandbox, None, "--control-api-address", control).start()
    assert doctor("--dir", server.dir) == {}
    assert list(doctor(server.address)) == ["server-is-plaintext"]
    problems = doctor(control, "--insecure", "--api", "fleet")
    assert f"on port {server.port}" in problems["wrong-port"]["advice"]
    server.kill()
    assert list(doctor("--dir", server.dir)) == ["refused"]


def test_tls_keys_and_tokens(sandbox, doctor):
    server = SecureServer(sandbox, None, "--enable-supernode-auth").start()
    trusting = [server.address, "--root-certificates", server.ca]
    assert list(doctor(server.address, "--insecure")) == ["server-needs-tls"]
    assert list(doctor(server.address)) == ["unknown-ca"]

    for curve in (ec.SECP256R1(), ec.SECP384R1(), ec.SECP521R1()):
        key = KeyFiles(sandbox, curve.name, ec.generate_private_key(curve))
        assert list(doctor(*trusting, "--key-file", key.private)) == ["key-not-registered"]
        server.umbel.call("nodes", "add", key.public).expect(0)
        assert doctor(*trusting, "--key-file", key.private) == {}
    assert {node["state"] for node in server.umbel.nodes("--all").values()} == {"registered"}

    token = sandbox.path / "token"
    token.write_text("made-up\n")
    assert list(doctor(*trusting, "--token-file", token)) == ["token-refused"]


@pytest.mark.nginx
def test_the_example_nginx_passes(sandbox, doctor):
    server = SecureServer(sandbox, None).start()
    flags = ["--root-certificates", server.ca, "--token-file", server.dir / "admin.token"]
    assert doctor(Nginx(sandbox, server).address, *flags) == {}


@pytest.mark.nginx
def test_a_naive_nginx_breaks_grpc_cuts_held_calls_and_limits_bodies(sandbox, doctor):
    server = Server(sandbox, None).start()
    address, home = f"127.0.0.1:{sandbox.reserve_port()}", sandbox.dir("nginx")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (home / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path temp;" for kind in kinds)}
            server {{
                listen {address};
                location / {{ proxy_pass http://{server.address}; }}
                location /v1/probe/hold {{
                    proxy_pass http://{server.address}; proxy_read_timeout 100ms;
                }}
            }}
        }}""")
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    process = sandbox.start("nginx", [nginx, "-p", home, "-c", "nginx.conf", "-e", "stderr"])
    process.wait_for(lambda: is_listening(address), "its listener")
    problems = doctor(address, "--insecure", hold="60s")
    assert list(problems) == ["grpc-broken", "held-call-cut", "body-limited"]
    assert "504 Gateway Time-out" in problems["held-call-cut"]["text"]


def start_node(sandbox, *flags):
    command = [UMBEL, "node", "--name", "a", *flags, "--", "flower-supernode"]
    return sandbox.start("node", command, release=RELEASES[0])


def test_a_node_explains_each_outage_once(sandbox):
    server = Server(sandbox, None)
    node = start_node(sandbox, "--server", server.address, "--insecure")
    advice = "It listens on loopback alone"
    node.wait_for_output(advice)
    server.start()
    Umbel(sandbox, server.dir).wait_for_ready_nodes(1)
    assert node.stderr.count(advice) == 1
    said = node.stderr.count("doctor:")
    server.kill()
    # The dying server may still accept a connection, which gets other advice.
    node.wait_for(lambda: node.stderr.count("doctor:") > said, "the second outage to be explained")


def test_a_node_in_plaintext_is_told_that_the_server_speaks_tls(sandbox):
    server = SecureServer(sandbox, None).start()
    start_node(sandbox, "--server", server.address, "--insecure").wait_for_output("speaks TLS")
