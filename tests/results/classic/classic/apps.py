import hashlib

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg


class Client(NumPyClient):
    def __init__(self, partition):
        self.place = partition + 1

    def fit(self, parameters, config):
        trained = [array * 0.9 + 1 / (self.place + 6) for array in parameters]
        return trained, self.place, {"loss": float(parameters[0].sum()) / (self.place + 2)}

    def evaluate(self, parameters, config):
        return float(parameters[0].sum()) / (self.place + 6), self.place, {"hits": self.place}


def tell(server_round, source, figures):
    for key, value in figures.items():
        print("figure", 1, server_round, f"{source}.{key}", float(value).hex())


class Pessimistic(FedAvg):
    """Its figures are nothing like a weighted mean."""

    def aggregate_fit(self, server_round, results, failures):
        parameters, _ = super().aggregate_fit(server_round, results, failures)
        metrics = {"loss": max(result.metrics["loss"] for _, result in results)}
        tell(server_round, "train", metrics)
        return parameters, metrics

    def aggregate_evaluate(self, server_round, results, failures):
        loss = max(result.loss for _, result in results)
        metrics = {"hits": min(result.metrics["hits"] for _, result in results)}
        tell(server_round, "evaluate", {"loss": loss} | metrics)
        return loss, metrics


def central(server_round, arrays, _config):
    loss, metrics = float(arrays[0].mean()), {"accuracy": np.float32(server_round / 3)}
    tell(server_round, "server", {"loss": loss} | metrics)
    print("model", hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())
    return loss, metrics


def make_server(context):
    # With more than ten, the order of their names is not that of their numbers.
    arrays = [np.arange(1, 4) / (index + 7) for index in range(11)]
    strategy = Pessimistic(evaluate_fn=central, initial_parameters=ndarrays_to_parameters(arrays))
    config = ServerConfig(num_rounds=context.run_config["rounds"])
    return ServerAppComponents(strategy=strategy, config=config)


client = ClientApp(lambda context: Client(context.node_config["partition-id"]).to_client())
server = ServerApp(server_fn=make_server)
