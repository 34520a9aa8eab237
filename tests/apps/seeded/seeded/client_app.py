import os
import time
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from seeded import model

app = ClientApp()


def pass_gate(gate, server_round, partition):
    (gate / f"reached-{server_round}-{partition}").write_text(str(os.getpid()))
    while (gate / f"hold-{server_round}-{partition}").exists():
        time.sleep(0.1)


@app.train()
def train(message, context):
    partition = context.node_config["partition-id"]
    if gate := context.run_config["gate"]:
        pass_gate(Path(gate), message.content["config"]["server-round"], partition)

    # State that leaks in from another run, or a message handled twice, changes the model.
    step = context.state.get("progress", {"step": 0})["step"] + 1
    context.state["progress"] = ConfigRecord({"step": step})

    arrays = message.content["arrays"].to_numpy_ndarrays()
    trained = model.train(arrays, context.run_config["seed"], partition, step)
    drift = float(abs(trained[0] - arrays[0]).mean())
    metrics = MetricRecord({"num-examples": model.examples(partition), "drift": drift})
    content = RecordDict({"arrays": ArrayRecord(trained), "metrics": metrics})
    return Message(content, reply_to=message)
