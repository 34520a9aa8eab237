import hashlib
import json
import os
import random
import time
from pathlib import Path

import numpy as np
from flwr.common import ArrayRecord, ConfigRecord, MetricRecord, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerAppComponents, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow

from tenacious.desk import pass_by

EVALUATIONS = 0
HALF = {"min_available_clients": 2, "fraction_fit": 0.5, "fraction_evaluate": 0.25}


class Judge:
    """State that only a callback's closure leads to."""

    def __init__(self, config):
        self.smoothed = np.zeros(3)
        self.generator = np.random.default_rng(config["seed"])
        self.network = None
        if config["torch"]:
            import torch

            torch.manual_seed(config["seed"])
            layers = torch.nn.Linear(50, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
            self.network = torch.nn.Sequential(*layers)
            self.optimizer = torch.optim.Adam(self.network.parameters())
            self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)

    def score(self, weights):
        self.smoothed += weights[:3] + self.generator.random() + np.random.random()
        if not self.network:
            return float(self.smoothed.sum())
        import torch

        loss = self.network(torch.from_numpy(weights).float()).square().sum()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return float(self.smoothed.sum()) + loss.item()


def with_strategy(grid, config, weights, evaluate):
    from flwr.serverapp.strategy import FedAdam

    class Decaying(FedAdam):
        def configure_train(self, server_round, arrays, config, grid):
            config["rate"] *= 0.9
            return super().configure_train(server_round, arrays, config, grid)

    def evaluate_fn(number, arrays):
        return MetricRecord(evaluate(number, arrays.to_numpy_ndarrays()[0]))

    strategy = Decaying(fraction_train=0.5, fraction_evaluate=0.25, min_evaluate_nodes=1)
    arrays, rounds = ArrayRecord([weights]), config["rounds"]
    for count in [2, rounds] if config["api"] == "twice" else [rounds]:
        rate = ConfigRecord({"rate": 1.0})
        result = strategy.start(grid, arrays, count, train_config=rate, evaluate_fn=evaluate_fn)
        arrays = result.arrays
    tables = (result.train_metrics_clientapp, result.evaluate_metrics_clientapp)
    return [{number: dict(row) for number, row in table.items()} for table in tables], rate["rate"]


def with_server(grid, context, weights, evaluate):
    config = ServerConfig(num_rounds=context.run_config["rounds"])
    strategy = legacy.FedAdam(
        initial_parameters=ndarrays_to_parameters([weights]),
        on_fit_config_fn=lambda number: {"round": number},
        evaluate_fn=lambda number, arrays, _: (0.5, evaluate(number, arrays[0])),
        min_evaluate_clients=1,
        **HALF,
    )
    if context.run_config["api"] == "workflow":
        context = LegacyContext(context, config, strategy)
        DefaultWorkflow()(grid, context)
        return context.history.losses_distributed

    def server_fn(context):
        return ServerAppComponents(strategy=strategy, config=config)

    return ServerApp(server_fn=server_fn)(grid, context)


app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    random.seed(config["seed"])
    np.random.seed(config["seed"])
    judge, scores, digest = Judge(config), [], ""
    # A resumed attempt empties this file again, and never closes it.
    log = (Path(os.environ["UMBEL_RUN_DIR"]) / "log.txt").open("w")
    if os.environ["UMBEL_ATTEMPT"] == "1":
        time.sleep(config["lead"])
    if config["lead"]:
        # A run that seems an hour old can afford every checkpoint, however busy the machine is.
        time.monotonic = lambda real=time.monotonic: real() + 3600

    def evaluate(number, weights):
        global EVALUATIONS
        nonlocal digest
        pass_by(config, f"server-{number}")
        time.sleep(config["pause"])
        EVALUATIONS += 1
        digest = hashlib.sha256(weights.tobytes()).hexdigest()
        scores.append(judge.score(weights))
        print(number, digest, file=log)
        context.state["last"] = MetricRecord(
            {"count": context.state.get("last", {"count": 0})["count"] + 1}
        )
        return {"score": scores[-1], "evaluations": EVALUATIONS}

    if config["api"] in ("strategy", "twice"):
        seen = with_strategy(grid, config, np.random.normal(size=50), evaluate)
    else:
        seen = with_server(grid, context, np.random.normal(size=50), evaluate)
    log.flush()
    facts = {
        "model": digest,
        "scores": scores,
        "seen": seen,
        "count": context.state["last"]["count"],
    }
    facts["log"] = Path(log.name).read_text()
    print(f"report {json.dumps(facts)} end of report")
