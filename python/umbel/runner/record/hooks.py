"""Installs the hooks that record what a ServerApp does.

From flwr 1.30 a ServerApp tries only once to tell the server how it ended, and it also exits with
status 0 on a signal. So the runner notes whether the app's main function returned.
"""

from __future__ import annotations

import atexit
import os
import time
from pathlib import Path
from typing import Any

from ..app import open_files, platforms
from ..channel.reports import Reports, record_signals, was_signalled
from ..compat import on_demand, simulations
from ..compat.wrapping import Method, wrap
from ..files import usage
from . import histories, model, replies, strategies, waiting
from .exit_handlers import ExitHandlers
from .recorder import LOST, Recorder

_OWN_FILE = "metrics.jsonl"
_EARLY = "the ServerApp may have started before all its simulated nodes"


def _tell_platform(reports: Reports) -> None:
    with reports.guard("its platform was not recorded"):
        reports.tell("platform", description=platforms.describe())


def _watch_server_app(
    recorder: Recorder,
    used: usage.OfServerApp,
    folder: Path,
    outputs: Path,
    main: type,
    *,
    is_simulation: bool,
) -> None:
    reports, pid, started = recorder.reports, os.getpid(), time.time()
    own_file = outputs / _OWN_FILE
    is_running = has_returned = False
    exit_handlers = ExitHandlers()

    # This runs after the app's threads have ended, and after the handlers that it has left.
    @atexit.register
    def read_last_lines() -> None:
        if has_returned and own_file.exists():
            open_files.flush_all()
            recorder.read_own_file(to_the_end=True)

    wait_for_nodes = None
    if is_simulation:
        with reports.guard(_EARLY):
            wait_for_nodes = simulations.watch_registration()

    def call(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running, has_returned
        # One ServerApp may call others.
        if is_running:
            return method(*args, **kwargs)
        is_running = True
        # By now the app's dependencies have been installed, if they are to be.
        _tell_platform(reports)
        used.note_packages()
        with reports.guard("stragglers cannot be noticed"):
            grid = kwargs["grid"] if "grid" in kwargs else args[1]
            replies.install(recorder, grid, is_simulation=is_simulation)
            waiting.watch_polls(reports, grid)
        if wait_for_nodes:
            with reports.guard(_EARLY):
                wait_for_nodes()
        try:
            answer = method(*args, **kwargs)
            has_returned = os.getpid() == pid
        except SystemExit as ending:
            # An app's `sys.exit(0)` is an early stop. flwr's signal handlers exit in the same way.
            if ending.code not in (None, 0) or os.getpid() != pid or was_signalled(folder):
                raise
            answer, has_returned = None, True
        finally:
            if has_returned and own_file.exists():
                exit_handlers.run()
                open_files.flush_all()
            used.finish()
            recorder.finish()
        if (arrays := recorder.latest.model) and model.is_numpy(arrays):
            with reports.guard("the final model was not kept"):
                model.save(arrays, outputs, started)
        reports.tell("returned")
        return answer

    wrap(main, "__call__", call)


def install(folder: Path, *, is_simulation: bool, main: type | None = None) -> Recorder:
    """`folder` takes the files that the server reads. `main` stands for `ServerApp` in a script."""
    outputs = Path(os.environ["UMBEL_RUN_DIR"])
    record_signals(folder)
    recorder = Recorder(Reports(folder), outputs / _OWN_FILE)
    _tell_platform(recorder.reports)
    used = usage.OfServerApp(folder / "scope", recorder.reports)
    main = main or on_demand.ServerApp
    _watch_server_app(recorder, used, folder, outputs, main, is_simulation=is_simulation)
    with recorder.reports.guard(LOST):
        if on_demand.has_message_strategies():
            strategies.install(recorder)
    with recorder.reports.guard(LOST):
        histories.install(recorder)
    with recorder.reports.guard(waiting.UNWATCHED):
        waiting.install(waiting.reporter(recorder.reports))
    return recorder
