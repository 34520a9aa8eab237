"""Runs `flwr-clientapp` on a node of a job, with the app in the run's own tree.

`crates/node/src/stock/own_tree.rs` starts this, with the server's state directory and the program.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from pathlib import Path

from ..app import tree
from ..compat import stock_programs


@functools.cache
def _enter(state_dir: str, run: int | None) -> Path | None:
    try:
        variables = json.loads(Path(state_dir, "apps", str(run), "tree").read_bytes())
    except FileNotFoundError:
        return None
    os.environ.update({name: os.fsdecode(bytes(value)) for name, value in variables.items()})
    return tree.enter()


def main(_folder: Path) -> None:
    state_dir = sys.argv.pop(1)
    program = stock_programs.prepare()
    stock_programs.load_apps_from(lambda: _enter(state_dir, stock_programs.run_being_served()))
    stock_programs.run(program)
