"""The files through which the runner tells the server things. They outlast a killed server."""

import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_ENDING_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


class Reports:
    """Appends a line of JSON for each report. `crates/common/host` has their schema."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "reports"
        # A signal handler may read a file, and so report, in the middle of a report.
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._is_broken = False
        self._warnings: set[str] = set()

    def tell(self, kind: str, **fields: object) -> None:
        # After a failed write nothing more is told, so the server sees that the end is missing.
        if self._is_broken or os.getpid() != self._pid:
            return
        line = json.dumps({"kind": kind, **fields}) + "\n"
        try:
            with self._lock, self._path.open("a", encoding="ascii") as file:
                file.write(line)
        except OSError as error:
            self._is_broken = True
            with contextlib.suppress(OSError):
                print(f"umbel: cannot record this run's figures: {error}", file=sys.stderr)

    def warn_once(self, topic: str, text: str) -> None:
        """The first text about each topic is shown beside the run's result."""
        if topic not in self._warnings:
            self._warnings.add(topic)
            self.tell("warning", text=text)

    @contextlib.contextmanager
    def guard(self, failure: str) -> Iterator[None]:
        """Turn an exception into a warning, since a hook must never raise into the app."""
        try:
            yield
        except Exception as error:
            self.warn_once(failure, f"{failure}: {type(error).__name__}: {error}")


def record_signals(folder: Path) -> None:
    """Have Python write down the number of each signal that a handler catches."""
    signal.set_wakeup_fd(os.open(folder / "signals", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK))
    # A pool ends its workers with SIGTERM, which says nothing about the app.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def was_signalled(folder: Path) -> bool:
    """Whether the process has been told to end. If that cannot be learned, it may have been."""
    try:
        return not _ENDING_SIGNALS.isdisjoint((folder / "signals").read_bytes())
    except OSError:
        return True
