"""`umbel run`, `wait`, `runs`, `nodes`, `logs` and `stop`, and what they exit with."""

import signal
import tomllib

import pytest

from harness import SCRIPTED, UMBEL, Cluster, Exit, Server, Umbel, report_in
from harness.wire import Wire, WireNode


@pytest.fixture(scope="module")
def cluster(shared_sandbox, release):
    return Cluster(shared_sandbox, release, nodes=0)


@pytest.fixture
def fab(cluster):
    return cluster.flwr.build(SCRIPTED)


def test_run_wait_builds_the_app_prints_its_log_and_exits_0(cluster):
    configs = ["--run-config", 'text="a b" count=2', "--run-config", "nested.key='deep'"]
    command = cluster.umbel.call("run", SCRIPTED, "--wait", *configs).expect(Exit.COMPLETED)

    config = report_in(command.stdout)["config"]
    assert (config["text"], config["count"], config["nested.key"]) == ("a b", 2, "deep")
    assert "the script has ended" in command.stdout
    assert "completed" in command.stderr

    newest = next(iter(cluster.umbel.runs().values()))
    assert (newest["app"], newest["status"]) == ("umbel/scripted", "completed")
    assert tomllib.loads(newest["config"])["count"] == 2
    assert newest["submitted_at"] <= newest["started_at"] <= newest["finished_at"]
    assert cluster.umbel.json("runs", "--limit", 1) == [newest]
    assert newest["id"] in cluster.umbel.call("runs").expect(0).stdout
    assert cluster.umbel.logs(newest["id"]) == command.stdout


def test_a_failed_run_exits_1(cluster, fab):
    flags = ["--wait", "--run-config", 'ending="raise"', "--format", "json"]
    command = cluster.umbel.call("run", fab, *flags).expect(Exit.FAILED)
    assert command.json()["status"] == "failed"
    assert "the script says to raise" in command.json()["details"]
    assert "end of report" in command.stderr
    assert cluster.umbel.wait(command.json()["id"], Exit.FAILED) == command.json()


def test_a_timeout_exits_4_and_a_stop_3(cluster, fab):
    umbel = cluster.umbel
    run = umbel.call("run", fab, "--run-config", 'ending="wait"').expect(0).stdout.strip()
    assert run.isdigit()
    waiter, follower = umbel.start("wait", run), umbel.start("logs", "-f", run)
    follower.wait_for_output("end of report")

    umbel.call("wait", run, "--timeout", "100ms").expect(Exit.TIMED_OUT)
    assert umbel.runs()[run]["status"] == "running"

    stopped = umbel.json("stop", run)
    assert stopped["status"] == "stopped"
    waiter.expect(Exit.STOPPED)
    assert follower.expect(0).stdout.count("end of report") == 1
    assert umbel.json("stop", run) == stopped


def test_nodes_lists_a_node(cluster, sandbox):
    node = WireNode(Wire(sandbox, cluster.release, cluster.server.address)).join()
    listed = cluster.umbel.nodes()[str(node.id)]
    assert listed["state"] == "ready"
    assert listed["address"].startswith("127.0.0.1")
    assert str(node.id) in cluster.umbel.call("nodes").expect(0).stdout


def test_mistakes_are_named_and_make_no_run(cluster, fab, tmp_path):
    (tmp_path / "text.fab").write_text("plain text")
    before = cluster.umbel.runs().keys()
    mistakes = [
        (["run", fab, "--run-config", "cuont=3"], "cuont"),
        (["run", fab, "--run-config", "no-value"], "no-value"),
        (["run", tmp_path / "text.fab"], "zip"),
        (["run", tmp_path / "absent"], "absent"),
        (["wait", "12345"], "12345"),
        (["logs", "12345"], "12345"),
        (["stop", "12345"], "12345"),
        (["wait", "not-an-id"], "not-an-id"),
        (["runs", "--no-such-flag"], "--no-such-flag"),
    ]
    for words, cause in mistakes:
        assert cause in cluster.umbel.call(*words).expect(Exit.USAGE).stderr
    assert cluster.umbel.runs().keys() == before


def test_a_server_is_reached_by_address_until_it_is_gone(sandbox):
    server = Server(sandbox, None).start()
    command = [UMBEL, "runs", "--server", server.address, "--insecure", "--format", "json"]
    assert sandbox.run("umbel", command).expect(0).json() == []

    server.stop()
    assert server.address in sandbox.run("umbel", command).expect(Exit.UNREACHABLE).stderr
    Umbel(sandbox, server.dir).call("stop", "12345").expect(Exit.UNREACHABLE)


def test_local_gives_the_runs_verdict_and_leaves_its_results(sandbox, release, fab):
    umbel = Umbel(sandbox, sandbox.path / "state", release)
    command = umbel.start("run", fab, "--local", 1, "--run-config", 'ending="raise"')
    command.expect(Exit.FAILED)
    assert not command.descendants()
    assert not (sandbox.path / "state/server.json").exists()

    (run,) = umbel.runs()
    assert "the script says to raise" in umbel.logs(run)


def test_local_cleans_up_when_interrupted(sandbox, release, fab):
    umbel = Umbel(sandbox, sandbox.path / "state", release)
    command = umbel.start("run", fab, "--local", 1, "--run-config", 'ending="wait"')
    command.wait_for_output("end of report")
    assert command.descendants("umbel node")

    command.send(signal.SIGINT)
    command.expect(Exit.STOPPED)
    assert not command.descendants()
