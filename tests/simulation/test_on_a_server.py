"""Simulations that bring their nodes to a server, and groups that stay."""

import os
import shutil
import signal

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
    start_node,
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
def test_a_simulation_sees_only_its_own_nodes_and_they_go_with_it(sandbox, isolation):
    cluster, gate = Cluster(sandbox, OLD, nodes=1, isolation=isolation), Gate(sandbox)
    umbel, app = cluster.umbel, describing(sandbox, gate)
    gate.hold(2, 7)
    run = simulate(cluster, app, 20)
    gate.wait_for(2, 7)
    held = "virtual:7: took the query message"
    wait_until(lambda: held in umbel.call("why", run).stdout, "`why` to name the node")
    groups = [sum(node["virtual_nodes"].values()) for node in umbel.nodes().values()]
    assert sorted(groups) == [0, 20]
    assert "20 virtual nodes" in umbel.call("nodes").stdout
    assert f"part of run {run}" in umbel.call("nodes", "remove", f"simulation:{run}").stderr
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


def test_no_node_sees_a_message_twice_when_the_server_is_killed(sandbox, database_flags):
    cluster, gate = Cluster(sandbox, OLD, *database_flags, nodes=0), Gate(sandbox)
    stops = [(2, 31), (3, 0), (4, 58)]
    for stop in stops:
        gate.hold(*stop)
    run = simulate(cluster, describing(sandbox, gate), 60, rounds=5)
    for stop in stops:
        gate.wait_for(*stop)
        cluster.server.kill()
        gate.release(*stop)
        cluster.server.start()
    rounds = outcome(cluster, run)["rounds"]
    assert [column(answers, "count") for answers in rounds] == [[n] * 60 for n in range(1, 6)]
    assert cluster.umbel.runs()[run]["short"] is None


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
    cluster, gate = Cluster(sandbox, OLD, nodes=0), Gate(sandbox)
    gate.hold(3, 2)
    run = simulate(cluster, describing(sandbox, gate), 10)
    gate.wait_for(3, 2)
    wait_until(
        lambda: "virtual:2: took" in cluster.umbel.call("why", run).stdout, "its confirmation"
    )
    # The deadline comes only now, so that it cannot strike a node that is merely slow.
    cluster.server.kill()
    cluster.server.flags += ["--answer-timeout=5s"]
    cluster.server.start()
    last = outcome(cluster, run)["last"]
    assert "virtual:2" in last.pop(2)["reason"]
    assert column(last, "count") == [3] * 9


def test_the_loss_of_all_its_nodes_fails_a_simulation(sandbox):
    cluster, gate = Cluster(sandbox, OLD, nodes=0), Gate(sandbox)
    gate.hold(1, 0)
    run = simulate(cluster, describing(sandbox, gate), 4)
    gate.wait_for(1, 0)
    (nodes,) = cluster.server.process.descendants("virtual-nodes")
    nodes.kill()
    run = cluster.umbel.wait(run, Exit.FAILED)
    assert "the process of its virtual nodes was killed" in run["details"]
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


def test_a_simulation_takes_no_room_from_real_nodes(sandbox):
    cluster, gate = Cluster(sandbox, OLD, "--max-nodes=5", nodes=0), Gate(sandbox)
    gate.hold(1, 0)
    simulate(cluster, describing(sandbox, gate), 5)
    gate.wait_for(1, 0)
    start_node(sandbox, OLD, cluster.server.address, 0, 1).wait_for_output("has joined")
    refused = cluster.umbel.wait(simulate(cluster, describing(sandbox), 5), Exit.FAILED)
    assert "--max-nodes" in refused["details"]


def test_with_node_authentication_a_group_needs_an_allowance(sandbox):
    server = SecureServer(sandbox, OLD, "--enable-supernode-auth").start()

    def join(name, *labels):
        (token := sandbox.path / name).write_text(server.token(name, "--join", *labels))
        command = [UMBEL, "node", "--name", name, "--dir", server.dir, "--virtual=4"]
        return sandbox.start(name, [*command, "--join-token-file", token], release=OLD)

    assert "virtual-nodes=4" in join("greedy", "--label=virtual-nodes=3").expect(1).stderr
    join("allowed", "--label=virtual-nodes=4").wait_for_output("has joined")
