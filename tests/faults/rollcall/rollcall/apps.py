import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


def content(context, **values):
    ballast = ConfigRecord({"bytes": os.urandom(context.run_config["ballast"])})
    return RecordDict({"values": ConfigRecord(values), "ballast": ballast})


@server.main()
def main(grid, context):
    for server_round in range(1, context.run_config["rounds"] + 1):
        # Like Flower's strategies, it takes the first listing that is not empty for all there is.
        while not (nodes := list(grid.get_node_ids())):
            time.sleep(0.5)
        question = content(context, round=server_round)
        messages = [Message(question, node, "train", group_id=str(server_round)) for node in nodes]
        replies = list(grid.send_and_receive(messages))
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        answers = [dict(reply.content["values"]) for reply in replies if reply.has_content()]
        roll = {"asked": sorted(map(str, nodes)), "answers": answers, "errors": errors}
        print(f"roll {json.dumps(roll)} end of roll", flush=True)
        if errors:
            raise RuntimeError(f"round {server_round} lacks a reply")


@client.train()
def train(message, context):
    server_round = message.content["values"]["round"]
    partition = context.node_config["partition-id"]
    if gate := context.run_config["gate"]:
        pass_gate(Path(gate), f"{server_round}-{partition}")
    # The count starts again if the SuperNode does.
    memory = context.state.config_records.setdefault("memory", ConfigRecord({"seen": 0}))
    memory["seen"] += 1
    return Message(content(context, partition=partition, seen=memory["seen"]), reply_to=message)


def pass_gate(gate, place):
    (gate / f"reached-{place}").write_text(str(os.getpid()))
    if (gate / f"stay-{place}").exists():
        threading.Thread(target=signal.pause, daemon=False).start()
    while (gate / f"hold-{place}").exists():
        if (gate / f"exit-{place}").exists():
            sys.exit(3)
        time.sleep(0.1)
