"""Trains and evaluates the adapter on a site's own text."""

from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from lora.model import adapter_of, load, loss_on, read_blocks

BATCH_BLOCKS = 2

app = ClientApp()


def _model_in(message: Message, context: Context) -> Any:
    arrays = message.content.array_records["arrays"]
    adapter = {name: array.numpy() for name, array in arrays.items()}
    return load(int(context.run_config["rank"]), int(context.run_config["seed"]), adapter)


@app.train()
def train(message: Message, context: Context) -> Message:
    config, model = context.run_config, _model_in(message, context)
    blocks, _ = read_blocks(str(context.node_config["text"]))
    server_round = message.content.config_records["config"]["server-round"]
    assert isinstance(server_round, int)
    torch.manual_seed(1000 * int(config["seed"]) + server_round)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=float(config["learning-rate"]))
    model.train()
    losses = []
    for _ in range(int(config["local-steps"])):
        optimizer.zero_grad()
        loss = loss_on(model, blocks[torch.randint(len(blocks), (BATCH_BLOCKS,))])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    metrics = MetricRecord({"loss": sum(losses) / len(losses), "num-examples": len(blocks)})
    content = RecordDict({"arrays": ArrayRecord(adapter_of(model)), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model = _model_in(message, context).eval()
    _, blocks = read_blocks(str(context.node_config["text"]))
    with torch.no_grad():
        total = sum(loss_on(model, part).item() * len(part) for part in blocks.split(BATCH_BLOCKS))
    metrics = MetricRecord({"loss": total / len(blocks), "num-examples": len(blocks)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
