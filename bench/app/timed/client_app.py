import threading

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Each node's update differs, so that no upload can be skipped."""
    partition = int(context.node_config["partition-id"])
    layers = message.content.array_records["arrays"].to_numpy_ndarrays()
    for weights in layers:
        weights += 1 + partition
    # The mean of this is 0.5 only if both nodes have answered.
    metrics = MetricRecord({"num-examples": 1, "nodes": partition})
    return Message(
        RecordDict({"arrays": ArrayRecord(layers), "metrics": metrics}), reply_to=message
    )


@app.query("quick")
def quick(message: Message, _context: Context) -> Message:
    return Message(RecordDict(), reply_to=message)


@app.query("slow")
def slow(message: Message, _context: Context) -> Message:
    threading.Event().wait()
    return Message(RecordDict(), reply_to=message)
