"""Calls a run's ServerApp, with Umbel's own grid."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import traceback
from pathlib import Path

from ..app import denials
from ..app.project import Project
from ..channel import regions
from ..channel.calls import RunOver, Server
from ..channel.frames import Channel, encodable
from ..channel.grid import RunnerGrid, describe_run
from ..checkpoint import loops, planning
from ..checkpoint.attempt import Attempt
from ..checkpoint.journal import Journals
from ..checkpoint.observer import Exchanges
from ..client import exiting, gpu
from ..compat import flower
from ..compat.shortcuts import arrays, batches, means, records
from ..record import hooks
from . import ordering
from .seeds import NodeSeeds

_UNORDERED = "its results may depend on the order of its nodes"
# Also after an error that was caught, since the app or PyTorch has then gone another way.
_CROWDED = (
    "it has run out of GPU memory, which the workers of --node-gpus auto may have taken;"
    " give --node-gpus a number"
)


def _end_in_order_on_signals(server: Server) -> None:
    """Let the app's `finally` blocks and exit handlers run, and then die of the signal."""
    caught: list[int] = []
    own = os.getpid()

    def die() -> None:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def unwind(number: int, _frame: object) -> None:
        caught.append(number)
        # A child that the app has forked has inherited the handler of SIGINT.
        if os.getpid() != own:
            die()
        server.hang_up()
        sys.exit(128 + number)

    # The first to be registered is the last to run.
    atexit.register(die)
    exiting.handle_sigterm(unwind)
    signal.signal(signal.SIGINT, unwind)


def _call_app(server: Server, folder: Path) -> None:
    for shortcuts in (arrays, records, means):
        shortcuts.install()
    recorder = hooks.install(folder, is_simulation=False)
    begun = server.call("begin", {})
    run = describe_run(begun["run"], begun["facts"])
    seeds = NodeSeeds() if begun["simulation"] else None
    grid = RunnerGrid(server, run, begun["simulation"], seeds)
    if seeds:
        regions.keep_heap()
        batches.install(grid)
    with recorder.reports.guard(_UNORDERED):
        ordering.install(grid)
    flower.identify(run.run_id, flower.SERVER_NODE_ID)
    project = Project(**begun["project"])
    project.enter_run()
    config = project.run_config(run.override_config)
    context = flower.context(run.run_id, flower.SERVER_NODE_ID, {}, flower.RecordDict(), config)

    def call() -> None:
        if seeds:
            seeds.watch()
        try:
            project.load("serverapp", flower.ServerApp)(grid=grid, context=context)
        finally:
            if begun["simulation"] and begun["simulation"]["fills_gpus"] and gpu.has_run_out():
                raise RuntimeError(_CROWDED)
        if denied := denials.take_unnoticed():
            text = f"its ServerApp has gone on without data that it asked for ({denied})"
            recorder.reports.warn_once("denied", text)

    if not begun["attempt"]:
        call()
        return
    attempt = Attempt(begun["attempt"], folder, project, server, grid, recorder)
    journals = Journals(attempt, context)
    grid.observer = Exchanges(journals)
    if begun["attempt"]["number"] > 1:
        planning.prepare(attempt, begun["attempt"])
    else:
        attempt.watch_writes()
    attempt.begin()
    last = attempt.plan[-1:]
    try:
        loops.install(journals)
    except Exception as error:
        attempt.obstruct(f"the loops of this flwr are not known: {error!r}")
    try:
        call()
    except BaseException:
        # An attempt that fails before its last checkpoint must not leave the run without its files.
        with contextlib.suppress(Exception):
            if last and not attempt.files.has_restored(last[0]):
                attempt.files.restore(last[0])
        raise


def main(folder: Path) -> None:
    server = Server(Channel.from_input())
    _end_in_order_on_signals(server)
    denials.listen()
    failure = None
    try:
        _call_app(server, folder)
    except RunOver as ending:
        sys.exit(f"umbel: ending the ServerApp: {ending}")
    except Exception as error:
        traceback.print_exc()
        failure = f"ServerApp failed with exception: {error}{denials.explain(error)}"
        failure = encodable(failure)
    denials.take_unnoticed()
    server.call("finish", {"failure": failure})
    sys.exit(1 if failure else 0)
