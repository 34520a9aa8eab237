"""Umbel's runner and Flower's own programs understand each other, to the last bit."""

import pytest

from harness import RELEASES, Cluster, report_in, start_node, start_supernode, write_app

SAMPLE = """
import hashlib, struct
import numpy as np
from flwr.common import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

def sample():
    weights = np.random.default_rng(0).random(1_500_000)
    arrays = {"z": weights, "a": np.zeros(1_400_000), "again": weights}
    arrays["ü"] = np.ones((2, 0, 3), "i2")
    record = ArrayRecord({key: Array(value) for key, value in arrays.items()})
    record["own"] = Array("text", (0,), "custom", b"")
    numbers = {"nan": float("nan"), "zero": -0.0, "low": -2**63, "high": 2**64 - 1, "one": 1.0}
    lists = {"floats": [0.1, float("inf")], "ints": [-1, 2], "large": [1, 2**63], "none": []}
    config = {"flag": True, "flags": [False], "text": "\\0é🙂", "texts": ["", "b"], "empty": b""}
    config |= {"bytes": bytes(range(256)) * 300, "blobs": [b"a", b"", b"a"]}
    return RecordDict({
        "second": record,
        "first": MetricRecord(numbers | lists),
        "config": ConfigRecord(config | numbers | lists),
        "bare": MetricRecord(),
        "bare too": MetricRecord(),
    })

def describe(value):
    if isinstance(value, Array):
        return value.dtype, tuple(value.shape), value.stype, hashlib.sha256(value.data).hexdigest()
    if hasattr(value, "items"):
        return type(value).__name__, [(key, describe(each)) for key, each in value.items()]
    return repr(value)
"""
CLIENT = """
    from sample import describe, sample

    @client.query()
    def query(message, context):
        if message.content["config"].get("fail"):
            raise KeyError("é")
        assert describe(message.content) == describe(sample()), "the message has changed"
        if context.state:
            assert describe(context.state) == describe(sample()), "the state has changed"
        context.state = sample()
        assert (message.metadata.group_id, message.metadata.ttl) == ("g", 999.1)
        assert message.metadata.dst_node_id == context.node_id
        return Message(sample(), reply_to=message)
"""
SERVER = """
    from sample import describe, sample

    @server.main()
    def main(grid, context):
        nodes, whole = list(grid.get_node_ids()), []
        for _ in range(2):
            messages = [Message(sample(), node, "query", ttl=999.1, group_id="g") for node in nodes]
            for reply in grid.send_and_receive(messages):
                is_same = reply.has_content() and describe(reply.content) == describe(sample())
                whole.append(is_same or facts(reply))
        errors = [(each["code"], each["reason"].splitlines()[0]) for each in ask(grid, fail=True)]
        report(whole=whole, errors=errors)
"""


@pytest.mark.parametrize(
    ("runner", "theirs", "ours"),
    [
        ("fresh", *RELEASES),
        ("stock", *reversed(RELEASES)),
        pytest.param("fresh", *reversed(RELEASES), marks=pytest.mark.slow),
        pytest.param("stock", *RELEASES, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_kind_of_value_passes_between_any_two(sandbox, runner, theirs, ours):
    cluster = Cluster(sandbox, theirs, nodes=0, runner=runner)
    start_supernode(sandbox, theirs, cluster.server.address, 0, 2)
    start_node(sandbox, ours, cluster.server.address, 1, 2)
    cluster.umbel.wait_for_ready_nodes(2)

    log = cluster.train(write_app(sandbox, CLIENT, SERVER, files={"sample.py": SAMPLE}))

    error = [2, "<class 'KeyError'>:<''é''>"]
    assert report_in(log) == {"whole": [True] * 4, "errors": [error] * 2}
    assert f"runner: {runner}" in log
