"""Runs from `flwr run` take checkpoints too."""

import os
import signal

import pytest

from harness import RELEASES, Cluster, Exit, write_app
from resuming.props import SLOWLY, TENACIOUS, Desk, outcome, resumed, unbroken

OLD = RELEASES[0]


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_such_a_run_is_resumed_to_the_unbroken_result(sandbox, release):
    cluster, desk = Cluster(sandbox, release, nodes=4), Desk(sandbox, "server-6")
    run = cluster.flwr.submit(TENACIOUS, desk=desk.path, **SLOWLY)
    os.kill(desk.wait_for("server-6"), signal.SIGKILL)
    ended = cluster.umbel.wait(run, Exit.FAILED)
    desk.release("server-6")
    last = resumed(cluster.umbel, ended)
    assert last["resumed"]["round"] == ended["checkpoint"] > 0
    assert outcome(cluster.umbel, last["id"]) == unbroken(cluster)


def test_an_app_can_turn_checkpoints_off(sandbox):
    cluster = Cluster(sandbox, OLD, nodes=0)
    server = """
        @server.main()
        def main(grid, context):
            raise ValueError("on purpose")
    """
    app = write_app(sandbox, "", server, tail="[tool.umbel]\nresume = false\n")
    run = cluster.umbel.wait(cluster.submit(app), Exit.FAILED)
    assert "on purpose" in run["details"]
    assert (
        "without checkpoints" in cluster.umbel.call("resume", run["id"]).expect(Exit.USAGE).stderr
    )
