"""FedBuff as a plain Flower loop. A round is one update of the model."""

import json
import os
import random
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid

from stragglers.task import Floats, accuracy


class Sent(NamedTuple):
    node: int
    version: int
    weights: Floats


def record(version: int, weights: Floats) -> None:
    with Path(os.environ.get("UMBEL_RUN_DIR", "."), "metrics.jsonl").open("a") as file:
        print(json.dumps({"round": version, "accuracy": accuracy(weights)}), file=file)


def fedbuff(grid: Grid, weights: Floats, context: Context) -> None:
    config = context.run_config
    size, concurrency = int(config["buffer"]), int(config["concurrency"])
    version, buffer, under_way = 0, list[Floats](), dict[str, Sent]()
    record(version, weights)
    while version < int(config["updates"]) // size:
        if free := concurrency - len(under_way):
            idle = sorted(set(grid.get_node_ids()) - {sent.node for sent in under_way.values()})
            nodes = random.sample(idle, min(free, len(idle)))
            round_ = ConfigRecord({"server-round": version + 1})
            content = RecordDict({"arrays": ArrayRecord([weights]), "config": round_})
            ids = grid.push_messages([Message(content, node, "train") for node in nodes])
            for id_, node in zip(ids, nodes, strict=True):
                under_way[id_] = Sent(node, version, weights)

        time.sleep(float(config["poll-seconds"]))
        for reply in grid.pull_messages(list(under_way)):
            sent = under_way.pop(reply.metadata.reply_to_message_id)
            if reply.has_content():
                (trained,) = reply.content.array_records["arrays"].to_numpy_ndarrays()
                buffer.append((trained - sent.weights) / np.sqrt(1 + version - sent.version))
        if len(buffer) >= size:
            weights, version = weights + np.mean(buffer[:size], axis=0), version + 1
            del buffer[:size]
            record(version, weights)
