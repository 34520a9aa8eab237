"""Runs one of flwr's own programs behind the hooks, with the app in the run's own tree."""

import contextlib
import importlib.util
import os
import shutil
from pathlib import Path

from ..app import tree
from ..app.imports import ImportHook
from ..app.sources import RUNNER, RUNNER_PACKAGE
from ..channel.reports import Reports
from ..compat import ray_actors, stock_programs
from ..record import hooks


def _libraries_for_actors(folder: Path) -> str:
    """Umbel's comes last in the list. It is a file in memory, which no other host can open."""
    *others, library = os.environ["LD_PRELOAD"].split(":")
    can_preload = not os.statvfs(folder).f_flag & os.ST_NOEXEC and not set(": ") & set(str(folder))
    if can_preload:
        # `programs.c` knows this name, and does not add the library a second time.
        library = str(shutil.copyfile(library, folder / "umbel-preload.so"))
    return ":".join([*others, library])


def _prepare_actors(folder: Path, reports: Reports) -> None:
    # A new cluster inherits the tree. The actors of a running one would write to real files.
    is_vital = bool(os.environ.get("RAY_ADDRESS"))
    unseen = "the files that its ClientApps use were not seen"
    with contextlib.nullcontext() if is_vital else reports.guard(unseen):
        ray_actors.set_variables({"LD_PRELOAD": _libraries_for_actors(folder)})
        ray_actors.watch(folder, Path(RUNNER), RUNNER_PACKAGE)


def main(folder: Path) -> None:
    program = stock_programs.prepare()
    is_simulation = program.endswith("flwr-simulation")
    reports = hooks.install(folder, is_simulation=is_simulation).reports
    if own := tree.enter():
        with reports.guard("it ran the copy of the app that all runs share"):
            stock_programs.load_apps_from(lambda: own)
    if own and is_simulation:
        run_folder = folder.resolve()
        if importlib.util.find_spec("ray"):
            _prepare_actors(run_folder, reports)
        else:
            # flwr installs Ray with the app's dependencies, or says itself that it is missing.
            ImportHook(
                lambda name, _: name == ray_actors.BACKEND,
                lambda _: _prepare_actors(run_folder, reports),
            )
    stock_programs.run(program)
