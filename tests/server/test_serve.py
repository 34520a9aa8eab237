"""`umbel serve`: its flags, listeners, server.json and health checks."""

import re

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from harness import PATIENCE, SCRIPTED, UMBEL, Exit, Flwr, Server, StockSuperLink, Umbel
from harness.server import announcement
from harness.wire import Refused, Wire, WireNode

ANY_PORT = "127.0.0.1:0"

# Every flag of either stock release is in one of these three.
ACTED_ON = [
    "--insecure",
    "--isolation process",
    "--database state.db",
    "--host 127.0.0.1",
    "--port 0",
    f"--fleet-api-address {ANY_PORT}",
    f"--control-api-address {ANY_PORT}",
    f"--exec-api-address {ANY_PORT}",
    f"--serverappio-api-address {ANY_PORT}",
    f"--health-server-address {ANY_PORT}",
    "--allow-runtime-dependency-installation",
    "--log-file server.log",
    "--enable-supernode-auth",
    "--simulation",
]
IGNORED = [
    "--auth-superlink-private-key key",
    "--auth-superlink-public-key key.pub",
    "--executor module:executor",
    "--executor-config a=1",
    "--executor-dir executors",
    "--fleet-api-num-workers 1",
    "--fleet-api-type grpc-rere",
    "--flwr-dir flwr",
    "--log-rotation-backup-count 7",
    "--log-rotation-interval-hours 24",
    f"--simulationio-api-address {ANY_PORT}",
    "--storage-dir fabs",
]
# With files that do not exist. tests/security has them at work.
UNSAFE_TO_IGNORE = [
    "--account-auth-config accounts.yaml",
    "--auth-list-public-keys keys.csv",
    "--ssl-ca-certfile ca.crt",
    "--ssl-certfile server.pem",
    "--ssl-keyfile server.key",
    "--superexec-auth-secret-file exec.secret",
]


def names(flags):
    return {flag.split()[0] for flag in flags}


def serve(sandbox, *flags):
    """Each of `flags` is a flag with its value. The state goes to .umbel in the sandbox."""
    return sandbox.start("server", [UMBEL, "serve", *" ".join(flags).split()])


def listening_on(process):
    connections = psutil.Process(process.pid).net_connections("tcp")
    return {f"{c.laddr.ip}:{c.laddr.port}" for c in connections if c.status == psutil.CONN_LISTEN}


def apis_at(sandbox, release, address):
    wire = Wire(sandbox, release, address)
    runtime = "Runtime/PullTaskInput" if release.speaks_http else "ServerAppIo/ListAppsToLaunch"
    probes = {
        "fleet": WireNode(wire).join,
        "control": lambda: wire.call("Control/ListRuns"),
        "runtime": lambda: wire.call(runtime),
    }
    served = set(probes)
    for api, probe in probes.items():
        try:
            probe()
        except Refused as refusal:
            if refusal.code == "UNIMPLEMENTED":
                served.remove(api)
    return served


def assert_healthy(address):
    for method in ("GET", "HEAD"):
        assert httpx.request(method, f"http://{address}/health", trust_env=False).status_code == 200
    with grpc.insecure_channel(address) as channel:
        answer = HealthStub(channel).Check(HealthCheckRequest(), timeout=PATIENCE)
    assert answer.status == HealthCheckResponse.SERVING


def test_it_refuses_to_start_without_insecure(sandbox):
    assert "--insecure" in serve(sandbox, "--port 0").expect(Exit.USAGE).stderr
    assert not (sandbox.path / ".umbel").exists()


def test_port_serves_every_api_and_server_json_lasts_as_long_as_the_server(sandbox, release):
    server, state = serve(sandbox, "--insecure", "--port 0"), sandbox.path / ".umbel"
    announced = announcement(state, server)
    (address,) = listening_on(server)
    assert announced["addresses"] == dict.fromkeys(["fleet", "control", "runtime"], address)
    assert announced["tls"] is False
    assert state.stat().st_mode & 0o777 == 0o700
    assert apis_at(sandbox, release, address) == {"fleet", "control", "runtime"}
    assert_healthy(address)

    assert server.terminate() == 0
    assert not (state / "server.json").exists()
    successor = serve(sandbox, "--insecure", "--port 0")
    assert announcement(state, successor)["instance"] != announced["instance"]


def test_each_address_flag_opens_a_listener_for_its_api_alone(sandbox, release):
    kinds = ("fleet-api", "control-api", "serverappio-api", "health-server")
    server = serve(sandbox, "--insecure", *(f"--{kind}-address {ANY_PORT}" for kind in kinds))
    addresses = announcement(sandbox.path / ".umbel", server)["addresses"]

    assert addresses.keys() == {"fleet", "control", "runtime", "health"}
    assert listening_on(server) == set(addresses.values())
    for api, address in addresses.items():
        assert apis_at(sandbox, release, address) == {api} - {"health"}
        assert_healthy(address)


def test_a_port_in_use_is_named(sandbox):
    first = Server(sandbox, None, name="first").start()
    second = serve(sandbox, "--insecure", f"--port {first.port}")
    assert first.address in second.expect(Exit.FAILED).stderr


def test_no_stock_flag_is_missing_from_these_tests(sandbox, release):
    help_text = sandbox.run("help", ["flower-superlink", "--help"], release=release).stdout
    usage = help_text.split("\n\n")[0]
    stock = set(re.findall(r"--[a-z-]+", usage))
    assert "--database" in stock
    # Every server of the harness has that one.
    stock.discard("--disable-runtime-dependency-installation")
    assert stock <= names(ACTED_ON + IGNORED + UNSAFE_TO_IGNORE)


def test_stock_flags_are_taken_and_those_without_effect_warn(sandbox):
    server = serve(sandbox, *ACTED_ON, *IGNORED)
    announcement(sandbox.path / ".umbel", server)
    assert (sandbox.path / "state.db").exists()
    for log in (server.stderr, (sandbox.path / "server.log").read_text()):
        assert set(re.findall(r"(--\S+) has no effect", log)) == names(IGNORED)


@pytest.mark.parametrize("flag", UNSAFE_TO_IGNORE, ids=lambda flag: flag.split()[0])
def test_security_that_cannot_be_had_is_an_error(sandbox, flag):
    server = serve(sandbox, "--insecure", "--port 0", flag)
    error = server.expect(Exit.USAGE).stderr.splitlines()
    assert any(word in line for word in flag.split() for line in error[:2])


def test_linked_as_flower_superlink_it_takes_stocks_place(sandbox, release):
    link = sandbox.dir("bin") / "flower-superlink"
    link.symlink_to(UMBEL)
    superlink = StockSuperLink(sandbox, release, program=link)
    (state,) = sandbox.flwr_home("superlink").glob("umbel/*")
    announcement(state, superlink.process)
    assert listening_on(superlink.process) == superlink.addresses

    flwr = Flwr(sandbox, release, superlink.control)
    assert "the script has ended" in flwr.run(SCRIPTED, "--stream").expect(0).stdout
    assert [run["status"] for run in Umbel(sandbox, state).runs().values()] == ["completed"]
