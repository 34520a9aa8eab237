"""Runs one of flwr's own programs behind the hooks."""

import runpy
import sys
from pathlib import Path

from ..record import hooks


def main(folder: Path) -> None:
    # The app sees the path and the arguments that it would have without the runner.
    del sys.argv[0]
    program = sys.argv[0]
    sys.path.insert(0, str(Path(program).resolve().parent))
    hooks.install(folder, is_simulation=program.endswith("flwr-simulation"))
    runpy.run_path(program, run_name="__main__")
