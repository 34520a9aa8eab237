from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from . import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config = message.content.config_records["config"]
    (weights,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    partition = int(context.node_config["partition-id"])
    trained = task.train(str(config["library"]), weights, partition, int(str(config["steps"])))
    arrays, metrics = ArrayRecord([trained]), MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
