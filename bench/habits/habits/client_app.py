from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, arrays_size_mod

STATE_NUMBERS, LINES = 250_000, 1000


def trained(layers: list[Any], context: Context) -> list[Any]:
    return [layer + np.float32(int(context.node_config["partition-id"]) / 999) for layer in layers]


def train(message: Message, context: Context) -> Message:
    if context.run_config["habit"] == "state":
        old = context.state.array_records.get("own", ArrayRecord([np.zeros(STATE_NUMBERS, "f4")]))
        context.state["own"] = ArrayRecord([old.to_numpy_ndarrays()[0] + 1])
    for step in range(LINES if context.run_config["habit"] == "printing" else 0):
        print(f"node {context.node_id}, step {step}: loss {1 / (1 + step):.6f}")
    layers = trained(message.content.array_records["arrays"].to_numpy_ndarrays(), context)
    metrics = MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": ArrayRecord(layers), "m": metrics}), reply_to=message)


class Masked(NumPyClient):
    def __init__(self, context: Context) -> None:
        self._context = context

    def fit(self, parameters: list[Any], config: Any) -> Any:
        return trained(parameters, self._context), 1, {}


def client_fn(context: Context) -> Client:
    return Masked(context).to_client()


plain, modded = ClientApp(), ClientApp(mods=[arrays_size_mod, LocalDpMod(1, 1, 5, 1e-3)])
plain.train()(train)
modded.train()(train)
BY_HABIT = {"mods": modded, "secagg": ClientApp(client_fn, mods=[secaggplus_mod])}
app = ClientApp()


@app.train()
def choose(message: Message, context: Context) -> Message:
    return BY_HABIT.get(str(context.run_config["habit"]), plain)(message, context)
