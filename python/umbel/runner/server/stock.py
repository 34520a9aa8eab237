"""Runs one of flwr's own programs behind the hooks, with the app in the run's own tree."""

from pathlib import Path

from ..app import tree
from ..compat import stock_programs
from ..record import hooks


def main(folder: Path) -> None:
    program = stock_programs.prepare()
    recorder = hooks.install(folder, is_simulation=program.endswith("flwr-simulation"))
    with recorder.reports.guard("it ran the copy of the app that all runs share"):
        own = tree.enter()
        stock_programs.load_apps_from(lambda: own)
    stock_programs.run(program)
