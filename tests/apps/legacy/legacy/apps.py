import hashlib

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg


class NoisyClient(NumPyClient):
    def __init__(self, partition):
        self.partition = partition

    def get_parameters(self, config):
        return [np.random.default_rng(0).random(1000)]

    def fit(self, parameters, config):
        noise = np.random.default_rng([self.partition, config["round"]]).random(1000)
        return [parameters[0] * 0.9 + noise], 10 + self.partition, {"loss": 0.5, "by": "text"}


def make_client(context):
    return NoisyClient(context.node_config["partition-id"]).to_client()


def make_server(context):
    rounds = context.run_config["rounds"]

    def report(server_round, parameters, _config):
        if server_round == rounds:
            print("final model", hashlib.sha256(parameters[0].tobytes()).hexdigest())

    # Without initial parameters the strategy first asks one node for them.
    strategy = FedAvg(
        fraction_evaluate=0.0,
        on_fit_config_fn=lambda server_round: {"round": server_round},
        evaluate_fn=report,
        accept_failures=False,
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=rounds))


client = ClientApp(client_fn=make_client)
server = ServerApp(server_fn=make_server)
