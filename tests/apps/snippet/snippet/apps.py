import json
import os
import time
from pathlib import Path

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


def report(**facts):
    print(f"report {json.dumps(facts, default=str)} end of report", flush=True)


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.1)


@server.main()
def main(_grid, context):
    names = {"os": os, "Path": Path, "report": report, "wait_for": wait_for}
    exec(context.run_config["code"], names | {"seed": context.run_config["seed"]})
