"""Starts the stock program, and notes how its ServerApp ends.

From flwr 1.30 a ServerApp tries only once to tell the server, and it also exits with status 0 on a
signal or on `sys.exit`. So its exit status does not say whether its work was done.
"""

import contextlib
import functools
import runpy
import sys
from pathlib import Path
from typing import Any

from .reports import Reports, record_signals


def note_return(reports: Reports) -> None:
    from flwr.server import ServerApp

    call = ServerApp.__call__
    depth = 0

    @functools.wraps(call)
    def noting(*args: Any, **kwargs: Any) -> None:
        nonlocal depth
        depth += 1
        try:
            call(*args, **kwargs)
        finally:
            depth -= 1
        # One ServerApp may call others.
        if depth == 0:
            with contextlib.suppress(OSError):
                reports.tell("returned")

    ServerApp.__call__ = noting  # type: ignore[method-assign]


def main(folder: Path) -> None:
    record_signals(folder)
    note_return(Reports(folder))
    runpy.run_path(sys.argv[0], run_name="__main__")
