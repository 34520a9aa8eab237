"""A run that an earlier release has interrupted goes on to the unbroken result."""

import pytest

from harness import Cluster
from resuming.make_fixture import RELEASE
from resuming.props import outcome, resumed
from storage.props import FIXTURES, untar


@pytest.mark.parametrize(
    "fixture", sorted(FIXTURES.glob("*/interrupted.tar.xz")), ids=lambda it: it.parent.name
)
def test_its_checkpoint_is_restored(sandbox, fixture):
    untar(fixture, sandbox.dir("server-state"))
    cluster = Cluster(sandbox, RELEASE.installed(), nodes=0)
    cut_short, whole = cluster.umbel.json("runs")
    last = resumed(cluster.umbel, cut_short)
    assert (last["resumed"]["round"], last["resumed"]["replies_matched"]) == (3, True)
    assert (last["details"], last["started_over"]) == ("", None)
    assert outcome(cluster.umbel, last["id"]) == outcome(cluster.umbel, whole["id"])
    logs = [cluster.server.dir / "outputs" / run["id"] / "log.txt" for run in (last, whole)]
    assert logs[0].read_text() == logs[1].read_text()
