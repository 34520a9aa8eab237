import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import ArrayRecord, Message, MetricRecord, RecordDict

from tenacious.desk import pass_by


def step(context, weights, number):
    """What a node has in `context.state` goes into all that it computes."""
    state, partition = context.state, context.node_config["partition-id"]
    pass_by(context.run_config, f"client-{number}")
    seen = state["seen"]["count"] if "seen" in state else 0
    momentum = state["momentum"].to_numpy_ndarrays()[0] if seen else 0.0
    noise = np.random.default_rng([context.run_config["seed"], partition, seen]).normal(size=50)
    momentum = 0.9 * momentum + noise - weights
    state["momentum"] = ArrayRecord([momentum])
    state["seen"] = MetricRecord({"count": seen + 1})
    return weights + 0.1 * momentum, {"drift": float(abs(momentum).mean()), "seen": seen}


modern = ClientApp()


@modern.train()
def train(message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    weights, metrics = step(context, weights, message.content["config"]["server-round"])
    metrics = MetricRecord({**metrics, "num-examples": context.node_config["partition-id"] + 1})
    return Message(
        RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), reply_to=message
    )


@modern.evaluate()
def evaluate(message, context):
    seen = context.state["seen"]["count"] if "seen" in context.state else 0
    metrics = MetricRecord({"seen": seen, "num-examples": 1})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


class Client(NumPyClient):
    def __init__(self, context):
        self.own = context

    def fit(self, parameters, config):
        weights, metrics = step(self.own, parameters[0], config["round"])
        return [weights], self.own.node_config["partition-id"] + 1, metrics

    def evaluate(self, parameters, _config):
        return float(parameters[0].sum()), 1, {}


def client_fn(context):
    return Client(context).to_client()


class Either(ClientApp):
    def __call__(self, message, context):
        is_modern = context.run_config["api"] in ("strategy", "twice")
        return (modern if is_modern else ClientApp(client_fn))(message, context)


app = Either()
