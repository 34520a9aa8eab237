"""Runs the chosen method, and tests the global model after every round."""

import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from stragglers.fedbuff import fedbuff
from stragglers.task import CLASSES, PIXELS, accuracy

DAY = 86_400.0

app = ServerApp()


def evaluate(_server_round: int, arrays: ArrayRecord) -> MetricRecord:
    return MetricRecord({"accuracy": accuracy(arrays.to_numpy_ndarrays()[0])})


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, weights = context.run_config, np.random.normal(0, 0.5, (PIXELS, CLASSES))
    if config["method"] == "fedbuff":
        fedbuff(grid, weights, context)
        return
    timeout = {"fedavg": DAY, "deadline": float(config["deadline"])}[str(config["method"])]
    count = int(config["concurrency"])
    strategy = FedAvg(fraction_train=1e-9, min_train_nodes=count, fraction_evaluate=0.0)
    rounds = int(config["updates"]) // count
    strategy.start(grid, ArrayRecord([weights]), rounds, timeout, evaluate_fn=evaluate)
