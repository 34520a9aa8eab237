import hashlib
import json
import os
import pickle
import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()
# Not in alphabetical order, and not all names that `numpy.savez` accepts.
KEYS = ("z.weight", "file", "a/bias")


def work(message, context):
    partition, config = context.node_config["partition-id"], context.run_config
    if partition < config["failing"]:
        raise ValueError("this node has no data")
    while partition == 1 and config["stuck"] and Path(config["stuck"]).exists():
        time.sleep(0.1)
    arrays = {key: array.numpy() for key, array in message.content["arrays"].items()}
    loss = float(sum(array.sum() for array in arrays.values())) / (partition + 3)
    # The two weights favour different nodes.
    metrics = {"loss": loss, "num-examples": 1 + 2 * partition, "trust": 3 - 2 * partition}
    return arrays, MetricRecord(metrics)


@client.train()
def train(message, context):
    arrays, metrics = work(message, context)
    step = 1 / (context.node_config["partition-id"] + 7)
    trained = ArrayRecord({key: Array(array * 0.9 + step) for key, array in arrays.items()})
    return Message(RecordDict({"arrays": trained, "metrics": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message, context):
    return Message(RecordDict({"metrics": work(message, context)[1]}), reply_to=message)


def initial(scale=1.0):
    return ArrayRecord({key: Array(np.arange(1, 4) * scale / 7) for key in KEYS})


def central(server_round, arrays):
    norm = float(np.linalg.norm(arrays[KEYS[0]].numpy()))
    return MetricRecord({"accuracy": norm / (server_round + 3), "tiny": 5e-324})


def tell(training, result):
    for source, rounds in [
        ("train", result.train_metrics_clientapp),
        ("evaluate", result.evaluate_metrics_clientapp),
        ("server", result.evaluate_metrics_serverapp),
    ]:
        for number, metrics in rounds.items():
            for key, value in metrics.items():
                print("figure", training, number, f"{source}.{key}", float(value).hex())
    data = b"".join(array.numpy().tobytes() for array in result.arrays.values())
    print("model", hashlib.sha256(data).hexdigest())


def weighted(grid):
    strategy = FedAvg(weighted_by_key="trust")
    tell(1, strategy.start(grid, initial(), num_rounds=2, evaluate_fn=central))


class Penalised(FedAvg):
    """Changes what its parent has aggregated."""

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        return arrays, MetricRecord({"loss": metrics["loss"] + 0.1, "penalty": 0.1})


def twice(grid):
    first = Penalised(fraction_evaluate=0.0)
    tell(1, first.start(grid, initial(1000), num_rounds=2, evaluate_fn=central))
    tell(2, Penalised(fraction_evaluate=0.0).start(grid, initial(), num_rounds=1))
    (Path(os.environ["UMBEL_RUN_DIR"]) / "umbel_final_model.npz").write_text("the app's own")


class Tracker:
    """An `evaluate_fn` with a state."""

    calls = 0

    def __call__(self, server_round, arrays):
        self.calls += 1
        return central(server_round, arrays)


class WarmedUp(FedAvg):
    def start(self, grid, evaluate_fn):
        tell(1, super().start(grid, initial(1000), num_rounds=2, evaluate_fn=evaluate_fn))
        assert isinstance(evaluate_fn, Tracker)
        assert pickle.loads(pickle.dumps(evaluate_fn)).calls == evaluate_fn.calls == 3
        return super().start(grid, initial(), num_rounds=1, evaluate_fn=evaluate_fn)


def nested(grid):
    tell(2, WarmedUp(fraction_evaluate=0.0).start(grid, Tracker()))


def once(grid, timeout=3600):
    FedAvg(fraction_evaluate=0.0).start(grid, initial(), num_rounds=1, timeout=timeout)


def impatient(grid):
    once(grid, timeout=1)


def messages_for_all(grid):
    while len(nodes := list(grid.get_node_ids())) < 2:
        time.sleep(0.1)
    content = RecordDict({"arrays": initial(), "config": ConfigRecord()})
    return [Message(content, node, "train") for node in nodes]


def by_hand(grid):
    replies = [grid.send_and_receive([message])[0] for message in messages_for_all(grid)]
    for reply in replies:
        print("reply", reply.content["metrics"]["num-examples"], reply.content["metrics"]["loss"])
    with (Path(os.environ["UMBEL_RUN_DIR"]) / "metrics.jsonl").open("a") as file:
        for number in (1, 2):
            print(json.dumps({"round": number, "accuracy": number / 7, "by": "text"}), file=file)
            print("figure", 1, number, "server.accuracy", (number / 7).hex())
        print("accuracy: 0.9", file=file)


def asynchronous(grid):
    ids = list(grid.push_messages(messages_for_all(grid)))
    while not list(grid.pull_messages(ids)):
        time.sleep(0.5)


@server.main()
def main(grid, context):
    globals()[context.run_config["way"]](grid)
