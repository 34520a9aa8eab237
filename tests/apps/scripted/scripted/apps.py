import json
import os
import subprocess
import sys
import time
from pathlib import Path

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@server.main()
def main(_grid, context):
    config = context.run_config
    report = {"config": config, "cwd": str(Path.cwd()), "pid": os.getpid(), "group": os.getpgrp()}
    if config["ending"] == "wait":
        # Deaf to SIGTERM, as a stuck data loader would be.
        report["child"] = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"]).pid
    print(f"report {json.dumps(report)} end of report", flush=True)

    match config["ending"]:
        case "raise":
            raise RuntimeError("the script says to raise")
        case "exit":
            # Past Flower's log uploader, as the last words of a crashing native library are.
            os.write(sys.__stderr__.fileno(), b"the script says to exit\n")
            os._exit(7)
        case "wait":
            os.write(sys.__stderr__.fileno(), b"the script says to wait\n")
            while not Path(config["until"]).is_file():
                time.sleep(0.1)
    print("the script has ended")
