"""`python on_ray.py FOLDER NODES CONFIG` runs an app on two workers of Flower's Ray engine.

CONFIG is JSON, and overrides the app's own. The app must be on `PYTHONPATH`.
"""

import dataclasses
import json
import pkgutil
import sys
import tomllib
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

folder, nodes, overrides = sys.argv[1:]
APP = tomllib.loads(Path(folder, "pyproject.toml").read_text())["tool"]["flwr"]["app"]
# This way of starting the engine takes no run config.
CONFIG = APP["config"] | json.loads(overrides)
server, client = ServerApp(), ClientApp()


def call(component: str, first: object, context: Context) -> Any:
    app = pkgutil.resolve_name(APP["components"][component])
    return app(first, dataclasses.replace(context, run_config=CONFIG))


@server.main()
def main(grid: Grid, context: Context) -> None:
    call("serverapp", grid, context)


@client.train()
def train(message: Message, context: Context) -> Any:
    return call("clientapp", message, context)


run_simulation(
    server,
    client,
    num_supernodes=int(nodes),
    backend_config={
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "num_cpus": 2},
    },
)
