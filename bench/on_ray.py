"""`python on_ray.py CLIENT_MODULE ROUNDS NUMBERS` runs bench/app in Flower's Ray engine."""

import importlib
import sys

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

client_module, rounds, numbers = sys.argv[1:]
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    """This way of starting the engine takes no run config."""
    context.run_config = {"rounds": int(rounds), "numbers": int(numbers)}
    context.run_config |= {"server-pid": 0, "timeouts": "", "updates": 0}
    importlib.import_module("timed.server_app").app(grid, context)


run_simulation(
    server,
    importlib.import_module(client_module).app,
    num_supernodes=2,
    backend_config={
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"include_dashboard": False, "_node_ip_address": "127.0.0.1"},
    },
)
