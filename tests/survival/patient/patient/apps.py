import os
import time
from pathlib import Path

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@server.main()
def main(_grid, context):
    orders = Path(context.run_config["orders"])
    print(f"process {os.getpid()} awaits its orders", flush=True)
    while not any(orders.iterdir()):
        time.sleep(0.1)
    print("the orders have come", flush=True)
    (orders / "seen").touch()
    if (orders / "raise").exists():
        raise RuntimeError("the orders say to raise")
