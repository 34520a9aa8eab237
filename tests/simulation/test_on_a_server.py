"""Simulations on a standing server, and groups that stay."""

import os
import shutil
import signal

import httpx
import pytest

from harness import (
    RELEASES,
    SEEDED,
    UMBEL,
    Cluster,
    Exit,
    Gate,
    model_digest,
    report_in,
    wait_until,
)
from harness.apps import run_config_flags
from security.server import SecureServer
from seeded.model import expected_digest
from simulation.apps import column, describing

OLD, NEW = RELEASES


def simulate(cluster, app, nodes, **config):
    words = ["run", app, "--simulate", nodes, "--node-cpus=1", *run_config_flags(config)]
    return cluster.umbel.json(*words)["id"]


def outcome(cluster, run):
    cluster.umbel.wait(run)
    return report_in(cluster.umbel.logs(run))


def start_group(cluster, name, *flags):
    command = [UMBEL, "node", "--name", name, "--dir", cluster.server.dir, "--node-cpus=1", *flags]
    return cluster.sandbox.start(name, command, release=cluster.release)


@pytest.mark.parametrize("isolation", ["subprocess", "process"])
def test_a_simulation_sees_only_its_own_nodes_and_says_which_it_waits_for(sandbox, isolation):
    cluster, gate = Cluster(sandbox, OLD, nodes=1, isolation=isolation), Gate(sandbox)
    umbel, app = cluster.umbel, describing(sandbox, gate)
    gate.hold(2, 7)
    run = simulate(cluster, app, 20)
    gate.wait_for(2, 7)
    held = "virtual:7: took the query message"
    wait_until(lambda: held in umbel.call("why", run).stdout, "`why` to name the node")
    assert held in umbel.call("why", "virtual:7").expect(0).stdout
    gate.release(2, 7)

    assert column(outcome(cluster, run)["last"], "partition") == list(range(20))
    assert [node["name"] for node in umbel.nodes().values()] == ["node-0"]


def test_two_simulations_at_once_have_the_same_ids_and_their_own_states(sandbox):
    cluster, gate = Cluster(sandbox, OLD, nodes=0), Gate(sandbox)
    gate.hold(3, 0)
    first = simulate(cluster, describing(sandbox, gate), 6)
    gate.wait_for(3, 0)
    second = outcome(cluster, simulate(cluster, describing(sandbox, gate), 6, rounds=2))
    gate.release(3, 0)
    first = outcome(cluster, first)
    assert first["ids"] == second["ids"] == column(second["last"], "id")
    assert (column(first["last"], "count"), column(second["last"], "count")) == ([3] * 6, [2] * 6)


def test_a_simulation_goes_on_without_its_server_and_each_message_is_recorded_once(
    sandbox, database_flags
):
    cluster, gate = Cluster(sandbox, OLD, *database_flags, nodes=0), Gate(sandbox)
    gate.hold(2, 31)
    gate.hold(5, 58)
    run = simulate(cluster, describing(sandbox, gate), 60, rounds=5)
    gate.wait_for(2, 31)
    cluster.server.kill()
    gate.release(2, 31)
    gate.wait_for(5, 58)
    cluster.server.start()
    gate.release(5, 58)
    rounds = outcome(cluster, run)["rounds"]
    assert [column(answers, "count") for answers in rounds] == [[n] * 60 for n in range(1, 6)]
    assert cluster.umbel.runs()[run]["short"] is None
    recorded = cluster.umbel.json("why", run)["rounds"]
    assert [column(each["participants"], "name") for each in recorded] == [
        [f"virtual:{partition}" for partition in range(60)]
    ] * 5


def test_a_killed_worker_costs_one_reply_and_no_state(sandbox):
    cluster, gate = Cluster(sandbox, OLD, nodes=0), Gate(sandbox)
    gate.hold(2, 4)
    run = simulate(cluster, describing(sandbox, gate), 10)
    os.kill(gate.wait_for(2, 4), signal.SIGKILL)
    _, second, third = outcome(cluster, run)["rounds"]
    assert "on virtual node 4, the ClientApp was killed" in second.pop(4)["reason"]
    assert column(second, "count") == [2] * 9
    assert column(third, "count") == [3, 3, 3, 3, 2, 3, 3, 3, 3, 3]
    assert "virtual node 4" in cluster.umbel.runs()[run]["short"]


def test_a_node_that_misses_its_deadline_holds_up_no_other(sandbox):
    cluster, gate = Cluster(sandbox, OLD, "--answer-timeout=3s", nodes=0), Gate(sandbox)
    gate.hold(3, 2)
    run = simulate(cluster, describing(sandbox, gate), 10)
    last = outcome(cluster, run)["last"]
    assert "virtual:2" in last.pop(2)["reason"]
    assert column(last, "count") == [3] * 9


def test_the_loss_of_its_workers_fails_a_simulation(sandbox):
    cluster, gate = Cluster(sandbox, OLD, nodes=0), Gate(sandbox)
    gate.hold(1, 0)
    run = simulate(cluster, describing(sandbox, gate), 4)
    gate.wait_for(1, 0)
    (nodes,) = cluster.server.process.descendants('"door"')
    nodes.kill()
    run = cluster.umbel.wait(run, Exit.FAILED)
    assert "its workers on host local were killed" in run["details"]
    assert run["blame"] == "infrastructure"


def test_flwr_run_uses_the_servers_simulation_settings(sandbox):
    cluster = Cluster(sandbox, NEW, "--simulation", nodes=0)
    output = cluster.flwr.run(SEEDED, "--stream").expect(0).output
    assert model_digest(output) == expected_digest()
    assert "has 2 virtual nodes" in output


@pytest.mark.parametrize("runner", ["fresh", pytest.param("stock", marks=pytest.mark.slow)])
def test_groups_share_the_partitions_and_keep_state_on_disk(sandbox, runner):
    cluster = Cluster(sandbox, OLD, nodes=0, runner=runner)
    groups = [
        start_group(cluster, f"part-{n}", "--virtual=9", f"--shard={n}/2", "--state-memory=50kB")
        for n in range(2)
    ]
    cluster.umbel.wait_for_ready_nodes(2)
    for _ in range(2):
        last = cluster.report(describing(sandbox), ballast=20_000)["last"]
        assert sorted(column(last, "partition")) == list(range(9))
        assert {(answer["count"], answer["partitions"]) for answer in last} == {(3, 9)}

    assert groups[1].terminate() == 0
    assert "offline" in cluster.umbel.call("why", "part-1:8").expect(0).stdout


@pytest.mark.full
def test_a_groups_timeline_has_true_phases_and_a_late_node_holds_up_no_other(sandbox):
    cluster, gate = Cluster(sandbox, OLD, "--answer-timeout=10s", nodes=0), Gate(sandbox)
    start_group(cluster, "many", "--virtual=5", "--workers=1")
    cluster.umbel.wait_for_ready_nodes(1)
    gate.hold(3, 2)
    run = cluster.umbel.json("run", describing(sandbox, gate))["id"]
    last = sorted(outcome(cluster, run)["last"], key=lambda answer: "reason" in answer)
    assert "many:2" in last.pop()["reason"]
    assert column(last, "count") == [3] * 4

    url = f"http://{cluster.server.address}/dashboard/api/timeline?id={run}"
    rows = httpx.get(url, trust_env=False).json()["data"]["rows"]
    bars = sorted((bar["starts"][1:3], bar["end"]) for row in rows for bar in row["bars"])
    assert len(bars) == 15
    # The one worker downloads a message only once it is done with the last.
    times = [time for starts, end in bars for time in (*starts, end)]
    assert times == sorted(times)


def test_a_killed_group_is_named_and_a_run_without_checkpoints_is_short(sandbox):
    cluster, gate = Cluster(sandbox, OLD, nodes=0), Gate(sandbox)
    group = start_group(cluster, "many", "--virtual=6")
    cluster.umbel.wait_for_ready_nodes(1)
    gate.hold(2, 3)
    run = cluster.umbel.json("run", describing(sandbox, gate), "--no-resume")["id"]
    gate.wait_for(2, 3)
    group.kill_tree()
    gate.release(2, 3)
    start_group(cluster, "many", "--virtual=6")
    assert "many" in cluster.umbel.wait(run)["short"]


@pytest.mark.full
def test_a_second_process_with_a_groups_key_is_refused(sandbox):
    cluster = Cluster(sandbox, OLD, nodes=0)
    first = start_group(cluster, "many", "--virtual=6")
    cluster.umbel.wait_for_ready_nodes(1)
    key = shutil.copy(cluster.server.dir / "nodes/many.key", sandbox.path)
    second = start_group(cluster, "many", "--virtual=6", "--key-file", key)
    wait_until(lambda: "another live process" in first.output + second.output, "a refusal")
    assert "duplicate-key" in cluster.umbel.call("events").stdout


def test_with_node_authentication_a_group_needs_an_allowance(sandbox):
    server = SecureServer(sandbox, OLD, "--enable-supernode-auth").start()

    def join(name, *labels):
        (token := sandbox.path / name).write_text(server.token(name, "--join", *labels))
        command = [UMBEL, "node", "--name", name, "--dir", server.dir, "--virtual=4"]
        return sandbox.start(name, [*command, "--join-token-file", token], release=OLD)

    assert "virtual-nodes=4" in join("greedy", "--label=virtual-nodes=3").expect(1).stderr
    join("allowed", "--label=virtual-nodes=4").wait_for_output("has joined")
