"""Calls a run's ServerApp or its script, with Umbel's own grid."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from ..app import denials, timekeeping
from ..app.debugging import Debugging
from ..app.project import Project
from ..app.sources import Sources
from ..channel import regions
from ..channel.calls import RunOver, Server
from ..channel.clock import Clock
from ..channel.frames import Channel, encodable
from ..channel.grid import RunnerGrid, describe_run
from ..checkpoint import loops, planning
from ..checkpoint.attempt import Attempt
from ..checkpoint.entropy import Entropy
from ..checkpoint.journal import Journals
from ..checkpoint.observer import Exchanges
from ..client import exiting, gpu
from ..compat import flower
from ..compat.shortcuts import arrays, batches, means, records
from ..record import hooks
from ..record.costs import Costs
from ..record.recorder import Recorder
from . import ordering, pausing, script, threads, timing
from . import seeds as seeding
from .inline import Inline
from .simulations import Simulations

_DRAWN_DEVICES = "umbel_devices.csv"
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


def _keep_simulated_time(
    grid: RunnerGrid, seeds: seeding.NodeSeeds, project: Project, recorder: Recorder
) -> None:
    timekeeping.keeper = grid.clock = clock = Clock(seeds.settled)
    clock.warn = lambda text: recorder.reports.warn_once(text, text)
    clock.on_drawn = Path(os.environ["UMBEL_RUN_DIR"], _DRAWN_DEVICES).write_text
    clock.before_moving.append(recorder.read_own_file)
    timekeeping.install(sources := Sources(project.folder))
    threads.install(clock, sources.is_own_file)
    timing.install(grid, clock)


def _call_app(server: Server, folder: Path) -> None:
    for shortcuts in (arrays, records, means):
        shortcuts.install()
    begun = server.call("begin", {})
    simulation, seed = begun["simulation"], begun["seed"]
    run = describe_run(begun["run"], begun["facts"])
    (debugging := Debugging()).begin(run.run_id, "the ServerApp")
    project = Project(**begun["project"])
    kind = script.ScriptMain if project.script else None
    recorder = hooks.install(folder, is_simulation=False, main=kind)
    seeds = seeding.NodeSeeds(seed)
    seeds_nodes = simulation or (seed is not None and begun["has_own_nodes"])
    grid = RunnerGrid(server, run, simulation, seeds if seeds_nodes else None)
    recorder.costs = Costs(grid, recorder.reports)
    if simulation:
        regions.keep_heap()
        batches.install(grid)
    if project.script:
        script.install_hooks()
    with recorder.reports.guard(_UNORDERED):
        ordering.install(grid)
    flower.identify(run.run_id, flower.SERVER_NODE_ID)
    project.enter_run()
    config = project.run_config(run.override_config)
    context = flower.context(run.run_id, flower.SERVER_NODE_ID, {}, flower.RecordDict(), config)
    if simulation and simulation["has_devices"]:
        _keep_simulated_time(grid, seeds, project, recorder)
    simulations = Simulations(grid, seeds, context, folder)
    simulations.warn = lambda text: recorder.reports.warn_once(text, text)
    if simulation and simulation["is_inline"]:
        print(f"umbel: the ServerApp and all ClientApps are in process {os.getpid()}", flush=True)
        simulations.on_begin.append(Inline(server, begun, project, debugging).begin_simulation)

    def load() -> Callable[..., object]:
        if not project.script:
            return project.load("serverapp", flower.ServerApp)
        seeds.watch_script()
        simulations.folder, simulations.inherited = script.shared_folder(folder), dict(os.environ)
        words = script.arguments(project.script, config, seed)
        return script.ScriptMain(project, words, simulations, recorder.reports)

    def call(journals: Journals | None) -> None:
        if seed is not None:
            seeding.give(seed, journals.attempt.entropy if journals else Entropy())
        if simulation:
            seeds.watch()
        if begun["pause_after"] is not None:
            pausing.install(grid, recorder, journals, begun["pause_after"])
        try:
            load()(grid=grid, context=context)
        except script.ScriptEnded as ending:
            recorder.reports.tell("exited", status=ending.status)
            raise
        finally:
            if grid.clock:
                grid.clock.turns.stop()
            if simulation and simulation["fills_gpus"] and gpu.has_run_out():
                raise RuntimeError(_CROWDED)
        if denied := denials.take_unnoticed():
            text = f"its ServerApp has gone on without data that it asked for ({denied})"
            recorder.reports.warn_once("denied", text)

    if not begun["attempt"]:
        call(None)
        return
    attempt = Attempt(begun["attempt"], folder, project, server, grid, recorder)
    attempt.pause_after = begun["pause_after"]
    simulations.on_begin.append(lambda _: attempt.nodes.forget())
    if grid.clock:
        grid.clock.before_moving.append(attempt.keep_app_files_by_itself)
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
        call(journals)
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
    except script.ScriptEnded as ending:
        failure = encodable(str(ending))
    except Exception as error:
        traceback.print_exc()
        failure = f"ServerApp failed with exception: {error}{denials.explain(error)}"
        failure = encodable(failure)
    denials.take_unnoticed()
    server.call("finish", {"failure": failure})
    sys.exit(1 if failure else 0)
