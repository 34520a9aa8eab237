"""Ends a worker with the effects of an interpreter's exit.

The real exit would also take apart every preloaded library, which takes longer than most messages.
"""

import atexit
import contextlib
import gc
import os
import shutil
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..app import open_files

_DESCRIPTORS = "/proc/self/fd"
# A campaign puts a hook around `os.stat`.
_stat = os.stat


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

    def unwind(_number: int, _frame: object) -> None:
        raise Terminated

    handle_sigterm(unwind)


def handle_sigterm(handler: Callable[[int, object], None]) -> None:
    """Only in this process, and not in those that it forks.

    A pool ends its workers with SIGTERM. One with a handler in Python would miss a signal that
    comes while it starts, or just before it waits, and the pool would wait for it for ever.
    """
    forking = threading.local()

    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def drop() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        release()

    signal.signal(signal.SIGTERM, handler)
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=drop)


def die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def descriptors() -> dict[int, str]:
    """Those of this process that lead to a path, such as that of a GPU."""
    found = {}
    for name in os.listdir(_DESCRIPTORS):  # noqa: PTH208
        with contextlib.suppress(OSError):
            found[int(name)] = os.readlink(f"{_DESCRIPTORS}/{name}")  # noqa: PTH115
    return {key: it for key, it in found.items() if it[0] == "/" and not it.endswith(" (deleted)")}


class KeptFiles:
    """The files that an app keeps open between messages.

    Looking through all objects takes longer than many a message, so that is done only when the
    process has another number of descriptors than before.
    """

    def __init__(self) -> None:
        self._count = 0
        self._files: list[weakref.ref[Any]] = []

    def flush(self, own_descriptors: int) -> None:
        """So many of the process's descriptors are the runner's, and come and go."""
        # From Linux 6.2 the folder's size is the number of its entries, and far quicker to get.
        count = _stat(_DESCRIPTORS).st_size or len(os.listdir(_DESCRIPTORS))  # noqa: PTH208
        are_open = open_files.flush(file() for file in self._files)
        if not are_open or count - own_descriptors != self._count:
            self._files = [weakref.ref(it) for it in open_files.find() if open_files.flush([it])]
            self._count = count - own_descriptors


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
    open_files.flush_all()
