import os
import time
from pathlib import Path

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    place = context.node_config["partition-id"] + 1
    metrics = {
        "loss": context.run_config["lr"] * place,
        "num-examples": place,
        "partitions": context.node_config["num-partitions"],
        "extra": context.node_config.get("extra", 0),
    }
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


@server.main()
def main(grid, context):
    seed, desk = context.run_config["seed"], Path(context.run_config["desk"])
    if seed < 0:
        raise ValueError("a seed must not be negative")
    (desk / f"reached-{seed}").write_text(str(os.getpid()))
    while (desk / f"hold-{seed}").exists():
        time.sleep(0.1)

    content = RecordDict({"config": ConfigRecord({"server-round": 1})})
    messages = [Message(content, node, "train") for node in grid.get_node_ids()]
    replies = list(grid.send_and_receive(messages))
    print(f"seed {seed} had {len(replies)} replies")
    Path("final_model.txt").write_text(f"seed {seed}")
    with (desk / "ledger").open("a") as ledger:
        ledger.write(f"{seed}\n")
