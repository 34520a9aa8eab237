"""A native node that is restarted in mid-run loses nothing, unless it keeps state in memory."""

import signal

import pytest

from harness import RELEASES, UMBEL, Cluster, start_node, wait_until
from resuming.props import TENACIOUS, Desk, interrupted, outcome, resumed, unbroken

OLD = RELEASES[0]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_nodes_that_restart_in_and_between_messages_leave_the_run_whole(sandbox, how):
    cluster = Cluster(sandbox, OLD, nodes=4)
    expected, desk = unbroken(cluster), Desk(sandbox, "client-4", "server-8")
    run = cluster.submit(TENACIOUS, desk=desk.path)
    for place in ("client-4", "server-8"):
        desk.wait_for(place)
        for node in cluster.nodes:
            node.send(how)
        for node in cluster.nodes:
            node.wait()
            node.kill_tree()
        desk.release(place)
        cluster.nodes = [start_node(sandbox, OLD, cluster.server.address, n, 4) for n in range(4)]
    ended = cluster.umbel.wait(run)
    assert (ended["short"], ended["details"]) == (None, "")
    assert "has restarted, and goes on" in cluster.umbel.logs(run)
    assert outcome(cluster.umbel, run) == expected


def test_a_group_of_virtual_nodes_restarts_too(sandbox):
    cluster = Cluster(sandbox, OLD, nodes=0)
    command = [UMBEL, "node", "--name", "group", "--dir", cluster.server.dir, "--virtual", 8]
    group = sandbox.start("group", command, release=OLD)
    cluster.umbel.wait_for_ready_nodes(1)
    expected, desk = unbroken(cluster), Desk(sandbox, "client-5")
    run = cluster.submit(TENACIOUS, desk=desk.path)
    desk.wait_for("client-5")
    group.kill_tree()
    desk.release("client-5")
    sandbox.start("group", command, release=OLD)
    ended = cluster.umbel.wait(run)
    assert ended["short"] is None
    assert "its warm worker lost its globals" in ended["details"]
    assert outcome(cluster.umbel, run) == expected


def test_state_in_memory_outlasts_a_server_app_and_not_the_node(sandbox):
    cluster = Cluster(sandbox, OLD, nodes=0)

    def start(number):
        return start_node(sandbox, OLD, cluster.server.address, number, 2, "--state-in-memory")

    nodes = [start(0), start(1)]
    cluster.umbel.wait_for_ready_nodes(2)
    last = resumed(cluster.umbel, interrupted(cluster))
    assert last["resumed"]
    assert outcome(cluster.umbel, last["id"]) == unbroken(cluster)

    desk = Desk(sandbox, "server-2")
    run = cluster.submit(TENACIOUS, desk=desk.path)
    desk.wait_for("server-2")
    assert not list(sandbox.path.rglob("*.states"))
    nodes[0].kill_tree()
    start(0)
    desk.release("server-2")
    assert "on node node-0, its context.state is lost" in cluster.umbel.wait(run)["short"]


def test_a_node_that_comes_back_with_another_config_makes_the_run_short(sandbox):
    cluster, desk = Cluster(sandbox, OLD, nodes=2), Desk(sandbox, "server-2")
    run = cluster.submit(TENACIOUS, desk=desk.path)
    desk.wait_for("server-2")
    cluster.nodes[0].kill_tree()
    start_node(sandbox, OLD, cluster.server.address, 7, 2, name="node-0")
    desk.release("server-2")
    assert "its node config has changed" in cluster.umbel.wait(run)["short"]


def test_a_node_that_restarts_after_its_last_message_frees_its_state(sandbox):
    cluster, desk = Cluster(sandbox, OLD, nodes=2), Desk(sandbox, "server-2")
    run = cluster.submit(TENACIOUS, rounds=2, desk=desk.path)
    desk.wait_for("server-2")
    cluster.nodes[0].kill_tree()
    start_node(sandbox, OLD, cluster.server.address, 0, 2).wait_for_output("has joined")
    (stored,) = sandbox.path.glob("node-state/nodes/node-0.states/*")
    desk.release("server-2")
    assert cluster.umbel.wait(run)["short"] is None
    wait_until(lambda: not stored.exists(), "the state to be freed")
