"""Watches a ClientApp that one of flwr's own programs calls.

On a node of a job, `crates/node/src/stock/own_tree.rs` starts `main` in the place of
`flwr-clientapp`, with the server's state directory and that program. Ray's actors call `watch`.
"""

from __future__ import annotations

import functools
import json
import os
import platform
import sys
from pathlib import Path

from ..app import tree
from ..compat import stock_programs
from ..compat.wrapping import Method, wrap
from ..files.scope import Scope
from ..files.usage import Usage


def watch(run_folder: Path) -> None:
    """Tell the server what the ClientApp uses. `launcher/node_uses.rs` reads that."""
    if not (run_folder / "scope").exists():
        return
    # On NFS, the lines that several hosts append to one file overwrite each other.
    log = run_folder / "uses" / f"on-{platform.node()}"
    log.parent.mkdir(exist_ok=True)
    log.touch()
    # Each message has a new process, which would repeat what the one before has told.
    told = set(log.read_text().splitlines())

    def tell(line: str) -> None:
        if line not in told:
            with log.open("ab", buffering=0) as file:
                file.write(f"{line}\n".encode())

    usage = Usage(Scope(str(run_folder / "scope")), tell)

    def call(method: Method, /, *args: object, **kwargs: object) -> object:
        try:
            return method(*args, **kwargs)
        finally:
            usage.note_packages()

    wrap(stock_programs.client_app_class(), "__call__", call)


@functools.cache
def _enter(state_dir: str, run: int | None) -> Path | None:
    """Work where the run's ServerApp does, and return the app's folder in the run's own tree."""
    run_folder = Path(state_dir, "apps", str(run)).resolve()
    try:
        variables = json.loads((run_folder / "tree").read_bytes())
    except FileNotFoundError:
        return None
    os.environ.update({name: os.fsdecode(bytes(value)) for name, value in variables.items()})
    if working := json.loads((run_folder / "folders").read_bytes())["working"]:
        os.environ["PWD"] = os.fsdecode(bytes(working["Unix"]))
        os.chdir(os.environ["PWD"])
    watch(run_folder)
    return tree.enter()


def main(_folder: Path) -> None:
    state_dir = sys.argv.pop(1)
    program = stock_programs.prepare()
    stock_programs.load_apps_from(lambda: _enter(state_dir, stock_programs.run_being_served()))
    stock_programs.run(program)
