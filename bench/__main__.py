import argparse
import signal
import sys
import time
from collections.abc import Callable, Iterator

from bench.figure import HEADER, Figure
from bench.layout import NEW, OLD, Release
from bench.rows import (
    clients,
    dashboard,
    fleet,
    footprint,
    habits,
    link,
    messages,
    models,
    runner,
    simulation,
    studies,
)
from bench.workspace import MeasurementError

Row = Callable[[list[Release]], Iterator[Figure]]

ROWS: dict[str, Row] = {
    "runner": runner.rounds,
    "campaign": runner.campaign,
    "node": runner.node,
    "sites": runner.sites,
    "replies": runner.replies,
    "simulation": simulation.rounds,
    "habits": habits.rounds,
    "scripts": simulation.scripts,
    "devices": simulation.devices,
    "million": simulation.million,
    "thesis": studies.thesis,
    "gigabyte": studies.gigabyte,
    "start": footprint.start,
    "round": clients.round_time,
    "message": messages.cost,
    "model": models.cost,
    "stalled": models.stalled,
    "link": link.upload,
    "idle": fleet.idle,
    "large": models.large,
    "scale": messages.scale,
    "holding": clients.holding,
    "restart": fleet.restart,
    "runs": footprint.runs,
    "dashboard": dashboard.pages,
}


def parse_arguments() -> tuple[list[str], list[Release]]:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Prints a Markdown table. Exits with 1 if a target is missed or a row fails.",
        epilog="rows:\n" + "\n".join(f"  {name:11}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all")
    parser.add_argument("--flwr", choices=[OLD.name, NEW.name], help="by default, both")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row called {unknown[0]}; choose from {', '.join(ROWS)}")
    releases = [release for release in (OLD, NEW) if arguments.flwr in (None, release.name)]
    return arguments.rows or list(ROWS), releases


def main() -> int:
    rows, releases = parse_arguments()
    # Workspaces are cleaned up after an interrupt, but not after a plain SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(HEADER, flush=True)
    shortfalls = 0
    for name in rows:
        started = time.monotonic()
        try:
            for figure in ROWS[name](releases):
                print(figure.line(), flush=True)
                shortfalls += figure.target is not None and not figure.target.met
        except MeasurementError as error:
            print(f"Row {name} failed: {error}", file=sys.stderr)
            shortfalls += 1
        print(f"Row {name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return 1 if shortfalls else 0


sys.exit(main())
