"""Unmodified apps train through Umbel, and get the model they should."""

import pytest

from harness import (
    LEGACY,
    SEEDED,
    Cluster,
    Exit,
    Flwr,
    Gate,
    StockSuperLink,
    model_digest,
    start_supernode,
    wait_until,
)
from seeded.model import expected_digest

# 64 MB: thirteen chunks.
MANY_CHUNKS = 8_000_000


@pytest.fixture
def gate(sandbox):
    return Gate(sandbox)


@pytest.mark.full
def test_the_final_model_is_byte_identical_to_stocks_under_both_strategy_apis(cluster, sandbox):
    superlink = StockSuperLink(sandbox, cluster.release)
    for partition in range(2):
        start_supernode(sandbox, cluster.release, superlink.fleet, partition, 2)
    stock = Flwr(sandbox, cluster.release, superlink.control)

    for app, config in ((SEEDED, {"rounds": 2}), (LEGACY, {"rounds": 1})):
        streams = [flwr.stream(app, **config) for flwr in (stock, cluster.flwr)]
        theirs, ours = (model_digest(stream.expect(0).stdout) for stream in streams)
        assert ours == theirs
        if app == SEEDED:
            # The other tests rely on this stand-in for stock.
            assert theirs == expected_digest(**config)

    rows = cluster.umbel.json("metrics", next(iter(cluster.umbel.runs())))
    replies = [row for row in rows if row["node"]]
    assert sorted((reply["round"], *sorted(reply["values"].items())) for reply in replies) == [
        (1, ("loss", 0.5), ("num_examples", examples)) for examples in (10, 11)
    ]


@pytest.mark.slow
def test_consecutive_runs_start_clean(cluster):
    for _ in range(2):
        assert model_digest(cluster.train(SEEDED, rounds=1)) == expected_digest(rounds=1)


def test_concurrent_runs_on_the_same_nodes_keep_apart(cluster, sandbox):
    first_gate, second_gate = Gate(sandbox, "first"), Gate(sandbox, "second")
    first_gate.hold(1, 0)
    first = cluster.submit(SEEDED, seed=1, gate=first_gate.path)
    first_gate.wait_for(1, 0)

    # The free node works for the second run while the other is still busy with the first.
    second = cluster.submit(SEEDED, seed=2, rounds=1, gate=second_gate.path)
    second_gate.wait_for(1, 1)
    assert [cluster.umbel.runs()[run]["status"] for run in (first, second)] == ["running"] * 2
    first_gate.release(1, 0)

    for run in (first, second):
        assert cluster.umbel.wait(run)["short"] is None
    assert model_digest(cluster.umbel.logs(first)) == expected_digest(seed=1)
    assert model_digest(cluster.umbel.logs(second)) == expected_digest(seed=2, rounds=1)


def test_a_model_of_many_chunks_arrives_whole_and_is_freed(cluster, gate):
    gate.hold(1, 0)
    run = cluster.submit(SEEDED, rounds=1, size=MANY_CHUNKS, gate=gate.path)
    gate.wait_for(1, 0)
    wait_until(cluster.server.blob_files, "the model's chunks to be among the blobs")
    gate.release(1, 0)

    cluster.umbel.wait(run)
    assert model_digest(cluster.umbel.logs(run)) == expected_digest(rounds=1, size=MANY_CHUNKS)
    wait_until(lambda: not cluster.server.blob_files(), "the run's blobs to be deleted")


@pytest.mark.slow
def test_a_model_with_repeated_arrays_and_chunks_arrives_whole(cluster):
    config = {"rounds": 2, "copies": 3, "zeros": MANY_CHUNKS}
    assert model_digest(cluster.train(SEEDED, **config)) == expected_digest(**config)


@pytest.mark.full
def test_a_stock_superexec_claims_runs_under_process_isolation(sandbox, release, gate):
    cluster = Cluster(sandbox, release, isolation="process", runner="stock")
    gate.hold(1, 0)
    stopped = cluster.submit(SEEDED, gate=gate.path)
    gate.wait_for(1, 0)
    assert len(cluster.executor.descendants("flwr-serverapp")) == 1
    assert not cluster.server.process.descendants()

    # Umbel cannot signal this ServerApp, which has to learn of the stop from an answer.
    cluster.umbel.json("stop", stopped)
    cluster.umbel.wait(stopped, Exit.STOPPED)
    wait_until(lambda: not cluster.executor.descendants("flwr-serverapp"), "the ServerApp to end")
    gate.release(1, 0)

    assert model_digest(cluster.train(SEEDED, rounds=1)) == expected_digest(rounds=1)
