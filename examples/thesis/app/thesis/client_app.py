"""Trains the global model on one client's digits."""

from typing import cast

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader

from thesis.task import network, partition

BATCH = 16

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config, sent = context.run_config, message.content.config_records["config"]
    client, clients = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    server_round = cast(int, sent["server-round"])
    # Only FedProx sends this key.
    mu = cast(float, sent.get("proximal-mu", 0.0))
    data = partition(client, clients)

    model = network()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    received = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=float(config["learning-rate"]))
    losses = []
    for _ in range(int(config["local-epochs"])):
        for images, labels in DataLoader(data, BATCH, shuffle=True):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            drift = torch.nn.utils.parameters_to_vector(model.parameters()) - received
            (loss + mu / 2 * drift.square().sum()).backward()
            optimizer.step()
            losses.append(loss.item())

    metrics = MetricRecord({"num-examples": len(data), "loss": sum(losses) / len(losses)})
    print(f"round {server_round}: loss {metrics['loss']:.3f} on {len(data)} images")
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
