import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow


class Trainer(NumPyClient):
    def __init__(self, partition):
        self.partition = partition

    def fit(self, parameters, config):
        step = np.random.default_rng(self.partition).random(100)
        return [parameters[0] * 0.5 + step], 100 * (self.partition + 1), {}


def client(context):
    trainer = Trainer(context.node_config["partition-id"])
    return ClientApp(client_fn=lambda context: trainer.to_client(), mods=[secaggplus_mod])


def serve(grid, context):
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=3,
        min_available_clients=3,
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters([np.zeros(100)]),
    )
    context = LegacyContext(context, ServerConfig(num_rounds=1), strategy)
    DefaultWorkflow(SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))(grid, context)
    return context.state.array_records["parameters"].to_numpy_ndarrays()
