"""Watches a ClientApp that one of flwr's own programs calls.

On a node of a job, `crates/node/src/stock/own_tree.rs` starts `main` in the place of
`flwr-clientapp`, with the server's state directory and that program. Ray's actors call `enter`.
"""

from __future__ import annotations

import json
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..app import tree
from ..compat import stock_programs
from ..compat.wrapping import Method, wrap
from ..files.scope import Scope
from ..files.usage import Usage

_usages: list[Usage] = []


def _watch(run_folder: Path, *, is_loaded: bool) -> None:
    """Tell the server what the ClientApp uses. `launcher/node_uses.rs` reads that."""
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

    if is_loaded:
        tell(json.dumps("shared-copy"))
    _usages.append(Usage(Scope(str(run_folder / "scope")), tell))


def _enter(run_folder: Path, *, is_loaded: bool) -> Path | None:
    """Work where the run's ServerApp does, and return the app's folder in the run's own tree."""
    try:
        variables = json.loads((run_folder / "tree").read_bytes())
    except FileNotFoundError:
        return None
    os.environ.update({name: os.fsdecode(bytes(value)) for name, value in variables.items()})
    if working := json.loads((run_folder / "folders").read_bytes())["working"]:
        os.environ["PWD"] = os.fsdecode(bytes(working["Unix"]))
        os.chdir(os.environ["PWD"])
    own = tree.enter()
    if (run_folder / "scope").exists():
        _watch(run_folder, is_loaded=is_loaded)
    return own


def _watch_calls(before: Callable[[int], object]) -> None:
    def call(method: Method, /, *args: Any, **kwargs: Any) -> object:
        before(kwargs.get("context", args[-1]).run_id)
        try:
            return method(*args, **kwargs)
        finally:
            for usage in _usages:
                usage.note_packages()

    wrap(stock_programs.client_app_class(), "__call__", call)


def enter(run_folder: Path) -> None:
    """For one of Ray's actors, which is given the path of the app in the run's own tree."""
    if not tree.has_library():
        raise RuntimeError(
            f"Ray's host {platform.node()} cannot preload Umbel's library from {run_folder}, and"
            " its ClientApps would write to your real files. That folder must not be mounted"
            " noexec, or have a space or a colon in its path"
        )
    _enter(run_folder, is_loaded=False)
    _watch_calls(lambda _: None)


def main(_folder: Path) -> None:
    state_dir = sys.argv.pop(1)
    program = stock_programs.prepare()
    entered: dict[int | None, Path | None] = {}

    def enter_once(run: int | None, *, is_loaded: bool = False) -> Path | None:
        if run not in entered:
            run_folder = Path(state_dir, "apps", str(run)).resolve()
            entered[run] = _enter(run_folder, is_loaded=is_loaded)
        return entered[run]

    try:
        stock_programs.load_apps_from(lambda: enter_once(stock_programs.run_being_served()))
    except (ImportError, AttributeError) as error:
        print(f"umbel: running the copy of the app that all runs share: {error}", file=sys.stderr)
    # However flwr has loaded the app, its calls work in the mirror.
    _watch_calls(lambda run: enter_once(run, is_loaded=True))
    stock_programs.run(program)
