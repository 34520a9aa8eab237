"""Certificates that expire, are renewed, and get a new CA."""

import re
import shutil
import ssl
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from harness import SEEDED, Exit, Gate, model_digest, wait_until
from security.connection import Connection
from security.far_server import FarServer
from security.server import NEWEST, SecureServer
from security.test_tls import served_certificate
from seeded.model import expected_digest

GAUGE = r'umbel_certificate_expiry_timestamp_seconds\{certificate="(\w+)"\} (\d+)'


def certificate(server, *words, status=0):
    return server.umbel.call("certificate", *words).expect(status)


def new_certificate(server, *words):
    """Run a step that issues a certificate, and wait until the running server presents it."""
    old = served_certificate(server)
    certificate(server, *words)
    wait_until(lambda: served_certificate(server) != old, "the new certificate")


def shorten(server, name, days):
    """Sign a certificate of the server again, to expire in `days`. Returns that moment."""
    path, end = server.dir / "tls" / name, datetime.now(UTC) + timedelta(days, hours=1)
    old = x509.load_pem_x509_certificate(path.read_bytes())
    start = datetime(2020, 1, 1, tzinfo=UTC)
    builder = x509.CertificateBuilder(
        old.issuer, old.subject, old.public_key(), old.serial_number, start, end, [*old.extensions]
    )
    key = serialization.load_pem_private_key((server.dir / "tls/ca.key").read_bytes(), None)
    draft = path.with_suffix(".draft")
    draft.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    draft.replace(path)
    return int(end.timestamp())


def gauges(server):
    address = server.announcement["addresses"]["health"]
    text = httpx.get(f"http://{address}/metrics", trust_env=False).text
    return {role: int(end) for role, end in re.findall(GAUGE, text)}


def tls_findings(server):
    report = server.umbel.call("doctor", "--hold", "10ms", "--timeout", "60", "--format", "json")
    findings = report.json()["findings"]
    return [found for found in findings if found["step"] == "tls" and found["level"] != "ok"]


def test_a_running_server_warns_of_its_certificate_until_it_is_renewed(sandbox):
    server = FarServer(sandbox, NEWEST, "--health-server-address", "127.0.0.1:0").start()
    at_first = gauges(server)
    assert at_first["server"] < at_first["ca"]
    assert "expires" not in server.log

    end = shorten(server, "server.pem", days=20)
    warning = "the server's certificate expires on .* in 20 days"
    server.process.wait_for_output(f"WARN.*{warning}.*umbel certificate renew")
    wait_until(lambda: gauges(server) == at_first | {"server": end}, "the gauge")
    (note,) = tls_findings(server)
    assert note["level"] == "note"
    assert re.match(warning, note["text"])
    server.start_node("site", {"https_proxy": server.proxy().url}).wait_for_output(warning)

    new_certificate(server, "renew", "--host", "more.example.org")
    for name in ("127.0.0.2", "more.example.org", "::1"):
        assert served_certificate(server, name)
    wait_until(lambda: gauges(server)["server"] >= at_first["server"], "the gauge")
    assert server.log.count("expires on") == 1


def test_an_expiring_ca_is_warned_of_while_it_signs_the_certificate(sandbox):
    server = SecureServer(sandbox, None, "--health-server-address", "127.0.0.1:0")
    end = shorten(server, "ca.pem", days=3)
    server.start().process.wait_for_output("WARN.*the CA's certificate expires .* in 3 days")
    certificate(server, "new-ca")
    assert gauges(server)["ca"] == end
    assert "new-ca" in tls_findings(server)[0]["advice"]

    new_certificate(server, "switch-ca")
    wait_until(lambda: gauges(server)["ca"] > end, "the new CA's date")
    assert tls_findings(server) == []


def test_an_expired_ca_is_a_problem_because_flower_refuses_it(sandbox):
    server = SecureServer(sandbox, None)
    shorten(server, "ca.pem", days=-2)
    server.start()
    with pytest.raises(ssl.SSLCertVerificationError, match="expired"):
        served_certificate(server)
    assert [found["verdict"] for found in tls_findings(server)] == ["certificate-expired"]


def test_a_run_goes_on_while_the_ca_is_replaced_as_the_manual_says(sandbox):
    server = FarServer(sandbox, NEWEST, "--isolation", "process").start()
    proxy, gate, copy = server.proxy(), Gate(sandbox), sandbox.path / "site-ca.pem"
    env = {"https_proxy": proxy.url, "UMBEL_TOKEN": server.admin_token}
    old_ca = shutil.copy(server.ca, sandbox.path / "old-ca.pem")
    shutil.copy(server.ca, copy)
    for partition in (0, 1):
        config = f"partition-id={partition} num-partitions=2"
        server.start_node(f"site-{partition}", env, ca=copy, tail=["--node-config", config])
    secret = ["--superexec-auth-secret-file", server.secret_file]
    server.start_far("executor", "executor", *secret, env=env, ca=copy)
    for server_round in (1, 2, 3):
        gate.hold(server_round, 1)
    run = server.umbel.submit(SEEDED, rounds=4, gate=gate.path)
    waiter = server.start_far("umbel", "wait", run, "--format", "json", env=env, ca=copy)

    def go_on_with_new_connections(server_round):
        # Stock clients of both transports must accept what they are given at this step.
        stock = sandbox.closing(Connection(server.address, copy))
        assert stock.post("/umbel.v1.Probe/Describe", b"", {})
        assert stock.post("/v1/probe/describe", b"", {})
        proxy.cut()
        gate.release(server_round, 1)

    gate.wait_for(1, 1)
    certificate(server, "new-ca")
    shutil.copy(server.ca, copy)
    go_on_with_new_connections(1)

    gate.wait_for(2, 1)
    new_certificate(server, "switch-ca")
    go_on_with_new_connections(2)

    gate.wait_for(3, 1)
    certificate(server, "retire-ca")
    shutil.copy(server.ca, copy)
    go_on_with_new_connections(3)

    assert waiter.expect(0).json()["short"] is None
    assert model_digest(server.umbel.logs(run)) == expected_digest(rounds=4)
    assert copy.read_text().count("BEGIN") == 1
    forgotten = server.start_far("umbel", "runs", env=env, ca=old_ca).expect(Exit.UNREACHABLE)
    assert f"no CA in {old_ca} has signed it" in forgotten.stderr


def test_a_forgotten_node_names_its_file_and_joins_once_that_is_replaced(sandbox):
    server = FarServer(sandbox, NEWEST)
    copy = shutil.copy(server.ca, sandbox.path / "site-ca.pem")
    for step in ("new-ca", "switch-ca"):
        certificate(server, step)
    node = server.start().start_node("site", {"https_proxy": server.proxy().url}, ca=copy)
    node.wait_for_output(f"no CA in {copy} has signed it; trying again")
    copy.write_text("half a file")
    node.wait_for_output("keeping the CA that was read before")
    shutil.copy(server.ca, copy)
    server.umbel.wait_for_ready_nodes(1)


def test_steps_out_of_order_change_nothing(sandbox):
    server = SecureServer(sandbox, None)

    def files():
        return {path.name: path.read_bytes() for path in (server.dir / "tls").iterdir()}

    before = files()
    for step in ("switch-ca", "retire-ca"):
        assert "new-ca" in certificate(server, step, status=Exit.USAGE).stderr
    assert files() == before

    certificate(server, "new-ca")
    before = files()
    assert "switch-ca" in certificate(server, "retire-ca", status=Exit.USAGE).stderr
    assert "switch-ca" in certificate(server, "new-ca").stdout
    assert files() == before
    assert (server.dir / "tls/ca-next.key").stat().st_mode & 0o077 == 0


def test_init_again_keeps_the_names_unless_it_is_given_some(sandbox):
    server = SecureServer(sandbox, None)
    server.umbel.call("init").expect(0)
    assert "is for umbel.example.org, " in certificate(server, "show").stdout
    server.umbel.call("init", "--host", "other.example.org").expect(0)
    assert "umbel.example.org" not in certificate(server, "show").stdout
