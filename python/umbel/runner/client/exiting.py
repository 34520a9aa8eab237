"""Ends a worker with the effects of an interpreter's exit.

The real exit would also take apart every preloaded library, which takes longer than most messages.
"""

import atexit
import contextlib
import gc
import io
import os
import shutil
import signal
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

from ..channel.frames import LIBC


def disown_finalizers() -> None:
    """What libraries made in the fork server, such as temporary folders, outlasts this worker."""
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    atexit.unregister(shutil.rmtree)


class Terminated(BaseException):
    """The worker has got SIGTERM."""


def unwind_on_sigterm() -> None:
    """Let the app's `finally` blocks run, as they do in Flower's own process."""
    own = os.getpid()

    def unwind(_number: int, _frame: object) -> None:
        # A pool ends its workers with SIGTERM, and they have inherited this handler.
        if os.getpid() != own:
            die_of_sigterm()
        raise Terminated

    signal.signal(signal.SIGTERM, unwind)


def die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def flush_files() -> None:
    """This sees only the objects that are newer than the fork."""
    for thing in gc.get_objects():
        if issubclass(type(thing), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                thing.flush()
    LIBC.fflush(None)


def wind_down(app_folder: Path) -> None:
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # Dropping the app's globals closes its files, outermost first, so a gzip file gets its end.
    prefix = f"{app_folder}/"
    for module in reversed(list(sys.modules.values())):
        names = getattr(module, "__dict__", {})
        if str(names.get("__file__")).startswith(prefix):
            for name in [name for name in reversed(names) if not name.startswith("__")]:
                names[name] = None
    gc.collect()
    flush_files()
