"""Takes the place of `client_app` in the rounds with PyTorch."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """One step of SGD for a linear layer, on a random batch."""
    (weights,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    outputs, inputs = weights.shape
    model = torch.nn.Linear(inputs, outputs, bias=False)
    model.load_state_dict({"weight": torch.from_numpy(weights)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(torch.randn(32, inputs)).square().mean().backward()
    optimizer.step()
    arrays = ArrayRecord([model.weight.detach().numpy()])
    metrics = MetricRecord({"num-examples": 1, "nodes": int(context.node_config["partition-id"])})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
