"""Averages the sites' adapters, and saves the last."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    sites = int(context.run_config["sites"])
    strategy = FedAvg(min_train_nodes=sites, min_evaluate_nodes=sites, min_available_nodes=sites)
    # The sites make the first adapter themselves, so the server needs no model.
    result = strategy.start(grid, ArrayRecord(), num_rounds=int(context.run_config["rounds"]))
    adapter: dict[str, Any] = {name: array.numpy() for name, array in result.arrays.items()}
    if not adapter:
        raise RuntimeError("no site has sent an adapter")
    np.savez(Path(os.environ.get("UMBEL_RUN_DIR", "."), "adapter.npz"), **adapter)
