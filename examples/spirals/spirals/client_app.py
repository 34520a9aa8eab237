"""Runs on each node: trains the global model for one epoch on that node's points."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader, TensorDataset

from spirals.task import network, points

POINTS = 300
BATCH = 30

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config, partition = context.run_config, int(context.node_config["partition-id"])
    server_round = message.content.config_records["config"]["server-round"]
    torch.manual_seed(hash((config["seed"], partition, server_round)))
    # The seed 0 is the test set's.
    data = TensorDataset(*points(POINTS, seed=1 + partition))
    loader = DataLoader(data, BATCH, shuffle=True, num_workers=int(config["loader-workers"]))

    model = network()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=float(config["learning-rate"]), momentum=0.5)
    total = 0.0
    for coordinates, arms in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(coordinates), arms)
        loss.backward()
        optimizer.step()
        total += loss.item()

    metrics = MetricRecord({"num-examples": POINTS, "loss": total / len(loader)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
