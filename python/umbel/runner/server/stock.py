"""Runs one of flwr's own programs behind the hooks, with the app in the run's own tree."""

from pathlib import Path

from ..app import tree
from ..app.sources import RUNNER, RUNNER_PACKAGE
from ..compat import ray_actors, stock_programs
from ..record import hooks


def main(folder: Path) -> None:
    program = stock_programs.prepare()
    is_simulation = program.endswith("flwr-simulation")
    recorder = hooks.install(folder, is_simulation=is_simulation)
    if is_simulation and (folder / "scope").exists():
        with recorder.reports.guard("the files that its ClientApps use were not seen"):
            ray_actors.watch(folder.resolve(), Path(RUNNER), RUNNER_PACKAGE)
    with recorder.reports.guard("it ran the copy of the app that all runs share"):
        own = tree.enter()
        stock_programs.load_apps_from(lambda: own)
    stock_programs.run(program)
