"""Runs the chosen strategy, and validates and tests the global model after every round."""

import json
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedProx, Strategy

from thesis.task import digits, network

app = ServerApp()


def choose_strategy(context: Context) -> Strategy:
    config = context.run_config
    if config["strategy"] == "fedavg":
        return FedAvg(fraction_evaluate=0.0)
    if config["strategy"] == "fedprox":
        return FedProx(fraction_evaluate=0.0, proximal_mu=float(config["proximal-mu"]))
    if config["strategy"] == "fedadam":
        return FedAdam(fraction_evaluate=0.0, eta=float(config["server-learning-rate"]))
    raise ValueError(f"there is no strategy {config['strategy']!r}")


@app.main()
def main(grid: Grid, context: Context) -> None:
    model = network()

    def evaluate(_server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        figures = MetricRecord()
        for split in ("validation", "test"):
            images, labels = digits(split)
            with torch.no_grad():
                scores = model(images)
            figures[f"{split}-accuracy"] = (scores.argmax(dim=1) == labels).double().mean().item()
            figures[f"{split}-loss"] = torch.nn.functional.cross_entropy(scores, labels).item()
        return figures

    result = choose_strategy(context).start(
        grid,
        ArrayRecord(model.state_dict()),
        num_rounds=int(context.run_config["rounds"]),
        evaluate_fn=evaluate,
    )
    torch.save(result.arrays.to_torch_state_dict(), "model.pt")
    history = [{"round": at, **own} for at, own in result.evaluate_metrics_serverapp.items()]
    Path("history.json").write_text(json.dumps(history))
