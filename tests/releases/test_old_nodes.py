"""Sites upgrade when they like, so the nodes of Umbel's last release work with this server."""

import subprocess

import pytest

from harness import RELEASES, ROOT, Cluster
from resuming.props import interrupted, outcome, resumed, unbroken

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def released():
    script = ROOT / "scripts/build-released"
    return subprocess.run([script], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.mark.parametrize("kind", ["fresh", "stock"])
def test_a_run_on_released_nodes_is_resumed_to_the_unbroken_result(sandbox, released, kind):
    cluster = Cluster(sandbox, RELEASES[-1], nodes=0)
    for partition in range(2):
        command = [released, "node", "--name", f"node-{partition}", "--runner", kind]
        command += ["--server", cluster.server.address, "--insecure", "--dir", sandbox.dir("nodes")]
        command += ["--node-config", f"partition-id={partition} num-partitions=2"]
        sandbox.start(f"node-{partition}", command, release=cluster.release)
    cluster.umbel.wait_for_ready_nodes(2)
    assert {node["umbel_version"] for node in cluster.umbel.nodes().values()} == {None}

    whole = unbroken(cluster, rounds=3)
    last = resumed(cluster.umbel, interrupted(cluster, at=3, rounds=3))
    assert (last["short"], last["absent"]) == (None, [])
    if kind == "stock":
        assert "Flower's own SuperNode" in last["started_over"]
    else:
        assert (last["started_over"], last["resumed"]["round"]) == (None, 2)
    assert outcome(cluster.umbel, last["id"]) == whole
