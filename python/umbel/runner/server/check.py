"""Tries what the runner needs of an flwr that is newer than any it knows. Any failure is a no."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np

from ..channel import fields, records
from ..channel.frames import PayloadReader, PayloadWriter, memory_file
from ..channel.grid import RunnerGrid, describe_run
from ..compat import flower, on_demand
from . import ordering

_RUN, _NODE = 7, 9
_GRID_METHODS = ("get_node_ids", "push_messages", "pull_messages", "send_and_receive")


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise RuntimeError(failure)


def _there_and_back(message: flower.Message) -> flower.Message:
    batch = records.dump_batch([message], payload := PayloadWriter())
    with PayloadReader(payload.to_file(memory_file())) as written:
        return records.load_message(batch, written)


def _check_objects(content: Any) -> None:
    """Nodes of this release have to read the objects that Umbel makes, and the other way round."""
    array = content["arrays"]["weights"]
    (chunk,) = array.children.values()
    head = b"ArrayChunk  %d\0" % len(array.data)
    _require(chunk.deflate() == head + array.data, "the chunks of arrays have a new format")
    _require(b'"arraychunk_ids": [0]' in array.deflate(), "arrays have a new format")
    body = bytes.fromhex("0a090a036b657912021002")
    _require(flower.MetricRecord({"key": 1}).deflate().endswith(body), "records have a new format")


def main(_folder: Path) -> None:
    run = fields.Run(
        run_id=_RUN,
        fab_id="",
        fab_version="",
        fab_hash="",
        federation="",
        flwr_aid="",
        overrides=[],
    )
    facts = fields.RunFacts(
        pending_at="",
        starting_at="",
        running_at="",
        status="running",
        primary_task_type="",
        account_name="",
    )
    on_demand.require_all()
    grid = RunnerGrid(None, describe_run(run, facts))  # type: ignore[arg-type]
    ordering.install(grid)
    for name in _GRID_METHODS:
        own, theirs = (inspect.signature(getattr(cls, name)) for cls in (RunnerGrid, flower.Grid))
        _require(set(theirs.parameters) <= set(own.parameters), f"Grid.{name} has new parameters")
    unknown = [
        name for name in vars(flower.Grid) if name not in vars(RunnerGrid) and name[0] != "_"
    ]
    _require(not unknown, f"Grid has new methods: {', '.join(unknown)}")

    client, server = flower.ClientApp(), flower.ServerApp()
    seen = []

    def train(message: flower.Message, context: flower.Context) -> flower.Message:
        context.state["kept"] = message.content["config"]
        return flower.Message(message.content, reply_to=message)

    def drive(grid: flower.Grid, context: flower.Context) -> None:
        arrays = flower.ArrayRecord({"weights": flower.Array(np.arange(3.0))})
        config = flower.ConfigRecord({"rate": 0.1, "key": b"k", "names": ["a"]})
        content = flower.RecordDict({"arrays": arrays, "config": config})
        _check_objects(content)
        message = flower.Message(content, _NODE, "train")
        flower.set_metadata(message, run_id=grid.run.run_id, message_id="asked")
        on_node = flower.context(_RUN, _NODE, {}, flower.RecordDict(), context.run_config)
        reply = _there_and_back(client(message=_there_and_back(message), context=on_node))
        weights = reply.content.array_records["arrays"]["weights"].numpy().tolist()
        addressing = reply.metadata.reply_to_message_id, reply.metadata.src_node_id
        seen.extend([weights, dict(on_node.state["kept"]), addressing, reply.metadata.run_id])

    client.train()(train)
    server.main()(drive)
    flower.identify(_RUN, flower.SERVER_NODE_ID)
    server(grid=grid, context=flower.context(_RUN, 1, {}, flower.RecordDict(), {}))
    expected = [[0, 1, 2], {"rate": 0.1, "key": b"k", "names": ["a"]}, ("asked", _NODE), _RUN]
    _require(seen == expected, "a message did not come back as it was sent")
