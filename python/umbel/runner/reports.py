"""The files through which the runner tells the server things. They outlast a killed server."""

import json
import os
import signal
import threading
from pathlib import Path


class Reports:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "reports"
        self._lock = threading.Lock()

    def tell(self, kind: str, **fields: object) -> None:
        line = json.dumps({"kind": kind, **fields}) + "\n"
        with self._lock, self._path.open("a", encoding="ascii") as file:
            file.write(line)


def record_signals(folder: Path) -> None:
    """Have Python write down the number of each signal that a handler catches."""
    signal.set_wakeup_fd(os.open(folder / "signals", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK))
    # A pool ends its workers with SIGTERM, which says nothing about the app.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
