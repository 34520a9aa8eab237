"""kill -9 in the middle of a round, under Umbel's runner and under Flower's programs."""

import time

import pytest

from harness import SEEDED, Cluster, Gate, is_alive, model_digest, wait_until
from seeded.model import expected_digest
from survival.props import GRPC_RELEASE

# Large enough for blobs.
SIZE = 100_000


def train_through_an_outage(cluster, seconds=0):
    """In round 2, one node has replied, and the other finishes while the server is down."""
    umbel, gate = cluster.umbel, Gate(cluster.sandbox)
    nodes = umbel.nodes().keys()
    gate.hold(2, 1)
    run = cluster.submit(SEEDED, rounds=3, size=SIZE, gate=gate.path)
    gate.wait_for(2, 0)
    client_app = gate.wait_for(2, 1)
    umbel.wait_for_ready_nodes(1)

    cluster.server.kill()
    gate.release(2, 1)
    if cluster.is_stock:
        wait_until(lambda: cluster.nodes[1].output.count("Sending") == 2, "the node's first try")
    else:
        wait_until(lambda: not is_alive(client_app), "the ClientApp to finish")
    time.sleep(seconds)
    cluster.server.start()

    # After a long outage a gRPC client may take two minutes to try again.
    waiter = umbel.start("wait", run, "--format", "json")
    waiter.wait(timeout=600)
    assert waiter.expect(0).json()["short"] is None
    assert model_digest(umbel.logs(run)) == expected_digest(rounds=3, size=SIZE)
    assert umbel.nodes("--all").keys() == nodes
    rounds = umbel.json("why", run)["rounds"]
    outcomes = [[node["outcome"] for node in each["participants"]] for each in rounds]
    assert outcomes == [["replied", "replied"]] * 3
    wait_until(lambda: not cluster.server.blob_files(), "the run's blobs to be deleted")


@pytest.mark.parametrize("isolation", ["subprocess", "process"])
def test_the_same_run_finishes_with_the_same_model(sandbox, release, isolation, runner):
    train_through_an_outage(Cluster(sandbox, release, isolation=isolation, runner=runner))


@pytest.mark.postgres
def test_the_same_on_postgres(sandbox, postgres_url):
    train_through_an_outage(Cluster(sandbox, GRPC_RELEASE, "--database", postgres_url))


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["subprocess", "process"])
def test_the_same_after_an_outage_longer_than_the_node_and_app_timeouts(
    sandbox, release, isolation, runner
):
    train_through_an_outage(
        Cluster(sandbox, release, isolation=isolation, runner=runner), seconds=130
    )
