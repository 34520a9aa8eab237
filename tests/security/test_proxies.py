"""Nodes, executors and commands whose way to the server is an HTTP proxy."""

import pytest

from campaigns.lab import Lab
from campaigns.slurm import Slurm
from harness import UMBEL, Exit, report_in, write_app
from harness.connect_proxy import ConnectProxy
from security.far_server import FarServer
from security.server import NEWEST

CLIENT = "client.query()(lambda message, context: answer(message, name=context.node_config['n']))"
SERVER = "server.main()(lambda grid, context: report(names=ask(grid)))"


def assert_no_password(*processes):
    for process in processes:
        assert "s3cr" not in process.output, process.describe()


@pytest.mark.parametrize("runner", ["fresh", "stock"])
def test_a_run_with_everyone_behind_a_proxy(sandbox, runner):
    server = FarServer(sandbox, NEWEST, "--isolation", "process").start()
    proxy = server.proxy()
    env = {"HTTPS_PROXY": proxy.url, "UMBEL_TOKEN": server.admin_token}
    tail = ["--", "flower-supernode", "--node-config", "n='site'"] if runner == "stock" else []
    node = server.start_node("site", env, tail=tail)
    words = ["executor", "--runner", runner, "--superexec-auth-secret-file", server.secret_file]
    executor = server.start_far("executor", *words, env=env)
    server.umbel.wait_for_ready_nodes(1)

    run = server.start_far("umbel", "run", write_app(sandbox, CLIENT, SERVER), "--wait", env=env)
    assert report_in(run.expect(0).output) == {"names": [{"name": "site"}]}
    assert set(proxy.requests) == {(server.far, 200)}
    assert f"through the proxy {proxy.address} (HTTPS_PROXY)" in node.stderr
    assert_no_password(node, executor, run)


def test_the_doctor_checks_every_step_through_the_proxy(sandbox):
    server = FarServer(sandbox, None).start()
    proxy = server.proxy()
    findings, process = server.doctor({"https_proxy": proxy.url})
    assert f"{proxy.address} (https_proxy) opens a tunnel" in findings["proxy"]["text"]
    assert {findings[step]["level"] for step in ("proxy", "tls", "grpc", "upload")} == {"ok"}
    assert_no_password(process)


def test_what_is_wrong_with_a_proxy_is_named(sandbox):
    server = FarServer(sandbox, None).start()
    good, down = server.proxy(), f"127.0.0.1:{sandbox.reserve_port()}"
    forbidding, lost = server.proxy(routes={}), server.proxy(routes={server.far: down})
    for url, name, cause, verdict in [
        (f"http://{good.address}", good.address, "wants a user name", "credentials"),
        (f"http://site:s3cr@{good.address}", good.address, "does not accept", "credentials"),
        (forbidding.url, forbidding.address, "answered 403 Forbidden", "refused"),
        (lost.url, lost.address, "answered 502 Bad Gateway", "refused"),
        (f"http://site:s3cr@{down}", down, "cannot be reached: Connection refused", "unreachable"),
        ("http://site:s3cr", "in https_proxy", "is not of the form", "malformed"),
        (f"socks5://site:s3cr@{down}", "in https_proxy", "only http://", "malformed"),
    ]:
        env = {"https_proxy": url}
        command = server.start_far("umbel", "runs", env=env).expect(Exit.UNREACHABLE)
        findings, doctor = server.doctor(env)
        assert findings["proxy"]["verdict"] == f"proxy-{verdict}"
        for text in (command.stderr, findings["proxy"]["text"]):
            assert f"the proxy {name}" in text
            assert cause in text
        assert_no_password(command, doctor)


def test_a_node_logs_each_new_cause_and_gets_through_in_the_end(sandbox):
    server = FarServer(sandbox, NEWEST).start()
    port, routes = sandbox.reserve_port(), {}
    first = server.proxy(port=port, routes=routes)
    node = server.start_node("site", {"https_proxy": first.url})
    node.wait_for_output("answered 403 Forbidden.*trying again")
    node.wait_for(lambda: len(first.requests) > 5, "more tries")
    first.close()
    node.wait_for_output(f"the proxy {first.address} .* cannot be reached.*trying again")
    server.proxy(port=port)
    server.umbel.wait_for_ready_nodes(1)
    assert sum("403" in it and "trying again" in it for it in node.stderr.splitlines()) == 1
    assert_no_password(node)


def test_local_servers_are_reached_on_a_cluster_with_a_proxy_for_the_internet(sandbox):
    server = FarServer(sandbox, NEWEST, "--host", "127.0.0.2")
    server.start()
    proxy = server.proxy(routes={})
    env = {"https_proxy": proxy.url, "UMBEL_TOKEN": server.admin_token}

    sandbox.run("umbel", [UMBEL, "runs", "--dir", server.dir], env=env).expect(0)
    server.start_far("umbel", "runs", env=env | {"NO_PROXY": "127.0.0.0/8"}).expect(0)
    assert proxy.requests == []

    node = server.start_node("site", env)
    node.wait_for_output("connected .* directly, since the proxy .* answered 403")
    server.umbel.wait_for_ready_nodes(1)
    findings, _ = server.doctor(env)
    assert (findings["proxy"]["level"], findings["upload"]["level"]) == ("note", "ok")


def test_loopback_is_never_asked_of_the_proxy(sandbox):
    server = FarServer(sandbox, None).start()
    proxy = server.proxy()
    env = {"https_proxy": proxy.url, "no_proxy": ""}
    for host in ("127.0.0.1", "localhost"):
        findings, _ = server.doctor(env, f"{host}:{server.port}")
        assert findings["upload"]["level"] == "ok"
        assert "stock clients may use" in findings["proxy"]["text"]
    assert proxy.requests == []


@pytest.mark.slurm
def test_the_hosts_of_a_job_never_ask_the_proxy(sandbox):
    lab, proxy = Lab(sandbox, NEWEST), sandbox.closing(ConnectProxy(routes={}))
    lab.write("seed = 1")
    command = f"https_proxy={proxy.url} no_proxy= exec umbel campaign run mia.toml --slurm"
    with Slurm(sandbox, lab.release, lab.path) as slurm:
        slurm.expect(slurm.submit("--nodes=3", "--wrap", command), "COMPLETED")
    assert proxy.requests == []
