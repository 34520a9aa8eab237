"""A module of every generated app, which kills the ServerApp at the place that the test names.

The order is a file in a folder outside the run's own, so no checkpoint brings it back.
"""

import contextlib
import os
import signal
import time
from pathlib import Path


def begin(context):
    """The ServerApp's first call. It signs the order with its process id."""
    # Checkpoints get a share of the run's time, so the run is made to seem an hour old.
    time.monotonic = lambda: time.clock_gettime(time.CLOCK_MONOTONIC) + 3600
    if orders := context.run_config["orders"]:
        for order in Path(orders).iterdir():
            order.write_text(str(os.getpid()))


def pass_by(context, place):
    if orders := context.run_config["orders"]:
        order = Path(orders, place)
        # An order that is still empty is meant for the next attempt.
        with contextlib.suppress(FileNotFoundError, ValueError):
            server_app = int(order.read_text())
            # Of several clients, only one can remove the order.
            order.unlink()
            os.kill(server_app, signal.SIGKILL)
