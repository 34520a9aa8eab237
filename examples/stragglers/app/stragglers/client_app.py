"""Trains the global model on one device's images."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from stragglers.task import IMAGES_PER_DEVICE, descend, partition

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    (weights,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    data = partition(int(context.node_config["partition-id"]))
    trained = ArrayRecord([descend(weights, data, float(context.run_config["learning-rate"]))])
    metrics = MetricRecord({"num-examples": IMAGES_PER_DEVICE})
    return Message(RecordDict({"arrays": trained, "metrics": metrics}), reply_to=message)
