"""A ServerApp that reports its own memory, and its ClientApp, in both of Flower's APIs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.client import Client, ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as older
from flwr.serverapp import Grid, ServerApp, strategy

LAYERS, ROUNDS = 20, 2
app = ServerApp()


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


class Adding(NumPyClient):
    def __init__(self, partition: int) -> None:
        self._partition = partition

    def fit(self, parameters: list[Any], config: Any) -> Any:
        return [layer + (1 + self._partition) for layer in parameters], 1, {}


def client_fn(context: Context) -> Client:
    return Adding(int(context.node_config["partition-id"])).to_client()


legacy_client = ClientApp(client_fn)


def model(numbers: int) -> list[Any]:
    chance = np.random.default_rng(0)
    return [chance.random(numbers // LAYERS, np.float32) for _ in range(LAYERS)]


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, before = context.run_config, megabytes("VmRSS")
    name, numbers = str(config["strategy"]), int(config["numbers"])

    def server_fn(_: Context) -> ServerAppComponents:
        first = ndarrays_to_parameters(model(numbers))
        chosen = getattr(older, name)(initial_parameters=first, fraction_evaluate=0.0)
        return ServerAppComponents(strategy=chosen, config=ServerConfig(ROUNDS))

    if config["is-legacy"]:
        ServerApp(server_fn=server_fn)(grid, context)
    else:
        chosen = getattr(strategy, name)(fraction_evaluate=0.0)
        chosen.start(grid, ArrayRecord(model(numbers)), ROUNDS)
    print("measured", json.dumps({"peak_mb": megabytes("VmHWM") - before}), flush=True)
