"""Runs on each node: improves the global model on that node's digits."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits.data import load_partition
from digits.model import Model, loss, train

app = ClientApp()


@app.train()
def train_locally(message: Message, context: Context) -> Message:
    data = load_partition(
        int(context.node_config["partition-id"]), int(context.node_config["num-partitions"])
    )
    received = Model(*message.content.array_records["arrays"].to_numpy_ndarrays())
    model = train(
        received,
        data,
        steps=int(context.run_config["local-steps"]),
        learning_rate=float(context.run_config["learning-rate"]),
    )
    # FedAvg weighs each node's model by num-examples.
    metrics = MetricRecord({"num-examples": len(data.labels), "loss": loss(received, data)})
    content = RecordDict({"arrays": ArrayRecord(list(model)), "metrics": metrics})
    return Message(content, reply_to=message)
