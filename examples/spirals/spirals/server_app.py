"""Averages the nodes' models, and tests the result after every round."""

import random

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from spirals.task import network, points

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    # Flower samples nodes with `random`, and their order is the order of the sum.
    random.seed(int(config["seed"]))
    torch.manual_seed(int(config["seed"]))
    model, (coordinates, arms) = network(), points(1000, seed=0)

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        with torch.no_grad():
            score = (model(coordinates).argmax(dim=1) == arms).float().mean().item()
        print(f"round {server_round}: test accuracy {score:.1%}")
        return MetricRecord({"accuracy": score})

    nodes = int(config["nodes"])
    strategy = FedAvg(min_train_nodes=nodes, min_available_nodes=nodes, fraction_evaluate=0.0)
    arrays = ArrayRecord(model.state_dict())
    strategy.start(grid, arrays, num_rounds=int(config["rounds"]), evaluate_fn=evaluate)
