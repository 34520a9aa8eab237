"""`python -m crowd.script WORK` is `legacy.py` as a script, with a closure over all the data."""

import sys

from flwr.client import Client
from flwr.common import Context
from flwr.simulation import start_simulation

from . import legacy, task


def main(work: task.Work) -> None:
    data = [task.load_data(work, partition) for partition in range(work.nodes)]

    def client_fn(context: Context) -> Client:
        return legacy.Trainer(work, data[int(context.node_config["partition-id"])]).to_client()

    parts = legacy.components(work)
    start_simulation(
        client_fn=client_fn, num_clients=work.nodes, config=parts.config, strategy=parts.strategy
    )


if __name__ == "__main__":
    main(task.config_work(sys.argv[1]))
