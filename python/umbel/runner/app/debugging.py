"""Lets a person look into a run's process: with `pdb`, and with `umbel why --stacks`.

`breakpoints.rs` and `stacks.rs` in `crates/common/host` are the other sides.
"""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import io
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from typing import Any

from ..channel.frames import memory_file
from ..compat.wrapping import Method, wrap
from .imports import ImportHook

# A campaign's command learns of a new run only after a moment.
_TERMINAL_TRIES, _PAUSE_SECONDS = 50, 0.02
_NO_TERMINAL = "umbel: a breakpoint needs a terminal, with `umbel run` waiting on this host"


class _Terminal(io.TextIOBase):
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lines = connection, connection.makefile("rb")

    def write(self, text: str) -> int:
        self._connection.sendall(text.replace("\0", "").encode(errors="replace"))
        return len(text)

    def readline(self, _size: int = -1) -> str:  # type: ignore[override]
        with contextlib.suppress(OSError):
            self._connection.sendall(b"\0")
            return self._lines.readline().decode(errors="replace")
        return ""

    def close(self) -> None:
        self._lines.close()


def _connect(run_id: int) -> socket.socket | None:
    for _ in range(_TERMINAL_TRIES):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        if connection.connect_ex(f"\0umbel-terminal-{run_id}") == 0:
            # Anyone on the host can take that name, and would then run code here.
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", peer)[1] == os.geteuid():
                return connection
        connection.close()
        time.sleep(_PAUSE_SECONDS)
    return None


@contextlib.contextmanager
def _prompt(run_id: int) -> Iterator[None]:
    """One process of a run has it at a time. While one does, Umbel lets no deadline run."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mark:
        while True:
            try:
                mark.bind(f"\0umbel-prompt-{run_id}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                time.sleep(_PAUSE_SECONDS)
        yield


class Debugging:
    def __init__(self) -> None:
        self._stacks = memory_file(b"umbel-stacks")
        self._run_id = 0
        # Whose code is running, for the person at the prompt.
        self.where = ""

    def begin(self, run_id: int, role: str) -> None:
        if self._run_id:
            return
        self._run_id, self.where = run_id, role
        os.write(self._stacks, f"{run_id} {role}\n".encode())
        # Nothing else in Python uses this signal, and without a handler it does nothing.
        faulthandler.register(signal.SIGURG, self._stacks)
        if "pdb" in sys.modules:
            self._hook("pdb")
        else:
            ImportHook(lambda name, _: name == "pdb", self._hook)

    def _hook(self, name: str) -> None:
        wrap(sys.modules[name].Pdb, "interaction", self._interact)

    def _interact(self, method: Method, debugger: Any, /, *args: object) -> object:
        # A debugger that was given an input of its own needs no terminal.
        if debugger.stdin is not sys.stdin:
            return method(debugger, *args)
        with _prompt(self._run_id):
            if not (connection := _connect(self._run_id)):
                print(_NO_TERMINAL, file=sys.stderr)
                return method(debugger, *args)
            own = {name: vars(debugger).get(name) for name in ("stdin", "stdout")}
            with connection, _Terminal(connection) as terminal:
                terminal.write(f"umbel: in {self.where}\n")
                vars(debugger).update(stdin=terminal, stdout=terminal)
                debugger.use_rawinput, debugger.nosigint = False, True
                try:
                    return method(debugger, *args)
                finally:
                    vars(debugger).update(own)
