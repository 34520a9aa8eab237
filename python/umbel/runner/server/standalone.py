"""Simulations in a process that no server has started, such as a notebook's kernel.

Each has an `umbel pool` of its own. `crates/runner/src/exchange/standalone.rs` is the other side.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..channel.calls import RunOver, Server
from ..channel.frames import Channel
from ..channel.grid import RunnerGrid
from ..compat import flower
from ..compat.shortcuts import arrays, batches, means, records
from ..record import waiting
from . import ordering, script
from .seeds import NodeSeeds
from .simulations import Simulations

_BAR_WIDTH, _REDRAW_SECONDS = 20, 0.2


class PoolLost(Exception):
    """The workers are gone, or could not be started."""


class _Progress:
    """A bar for the messages that the ServerApp waits for. It sees them as the grid's observer."""

    def __init__(self) -> None:
        self._title, self._sent, self._answered = "", 0, 0
        self._drawn_at = 0.0
        self._is_shown = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._width = 0

    def before_sending(self, messages: list[flower.Message], _frames: object) -> list[int]:
        facts = messages[0].metadata
        title = " ".join(
            filter(None, [facts.message_type, facts.group_id and f"round {facts.group_id}"])
        )
        if title != self._title or self._answered >= self._sent:
            self._title, self._sent, self._answered = title, 0, 0
        self._sent += len(messages)
        return []

    def after_sending(self, *_: object) -> None:
        self._draw()

    def received(self, replies: list[flower.Message], _frames: object) -> None:
        self._answered += len(replies)
        self._draw()

    def passed_over(self, _notes: object) -> None:
        pass

    def collected(self, missing: list[str], *, is_given_up: bool) -> None:
        if is_given_up or not missing:
            self.clear()

    def _draw(self) -> None:
        if self._is_shown and time.monotonic() > self._drawn_at + _REDRAW_SECONDS:
            done = _BAR_WIDTH * min(self._answered, self._sent) // self._sent
            line = f"{'█' * done:░<{_BAR_WIDTH}} {self._answered}/{self._sent} {self._title}"
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._drawn_at, self._width = time.monotonic(), len(line)

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
            self._width = 0


def _forward(output: IO[bytes]) -> None:
    """A notebook shows what Python prints, and not what the kernel's children do."""
    with output:
        for line in output:
            print(line.decode(errors="replace"), end="", flush=True)


class Standalone:
    def __init__(self) -> None:
        for shortcuts in (arrays, records, means):
            shortcuts.install()
        self._run = flower.Run.create_empty(secrets.randbits(63) + 2)
        seeds = NodeSeeds()
        seeds.watch()
        seeds.watch_script()
        self._grid = RunnerGrid(None, self._run, None, seeds)  # type: ignore[arg-type]
        batches.install(self._grid)
        script.install_hooks()
        ordering.install(self._grid)
        waiting.install(self._refuse_to_wait)
        node = flower.SERVER_NODE_ID
        context = flower.context(self._run.run_id, node, {}, flower.RecordDict(), {})
        self._simulations = Simulations(self._grid, seeds, context, Path())
        self._lock = threading.Lock()

    def _refuse_to_wait(self, count: int) -> None:
        if self._lock.locked() and count > (nodes := len(self._grid.roster.ids)):
            raise ValueError(f"the strategy waits for {count} clients, and there are only {nodes}")

    @contextlib.contextmanager
    def open(self, program: str, variables: dict[str, str]) -> Iterator[Simulations]:
        """However the simulation ends, its workers are gone when this does."""
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("a process can have only one simulation at a time")
        with contextlib.ExitStack() as stack:
            stack.callback(self._lock.release)
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="umbel-"))
            own, other = Channel.pair()
            with other.socket:
                pool = subprocess.Popen(
                    [program, "pool", sys.executable, str(self._run.run_id), folder],
                    stdin=other.socket.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=variables,
                    start_new_session=True,
                )
            (printer := threading.Thread(target=_forward, args=[pool.stdout], daemon=True)).start()
            server, progress = Server(own), _Progress()
            # A process that the caller has forked may have the socket open too.
            hang_up = functools.partial(own.socket.shutdown, socket.SHUT_RDWR)
            for step in (
                printer.join,
                pool.wait,
                own.close,
                hang_up,
                server.hang_up,
                progress.clear,
            ):
                stack.callback(step)
            self._grid.server, self._grid.observer = server, progress
            self._simulations.folder, self._simulations.inherited = Path(folder), variables
            flower.identify(self._run.run_id, flower.SERVER_NODE_ID)
            try:
                yield self._simulations
            except (EOFError, RunOver) as loss:
                if isinstance(loss, EOFError) and pool.poll() is None:
                    raise
                raise PoolLost(str(loss)) from None
