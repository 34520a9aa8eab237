"""Runs `flwr build --app APP`, and has it write to FAB. Umbel starts this as `python -c`."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def skip_unwanted_files(build: Any, utils: Any) -> None:
    """flwr resolves every file below the app, and only then drops those of other kinds."""
    patterns = getattr(utils, "APP_PUBLISH_INCLUDE_PATTERNS", ["unknown"])
    endings = [re.fullmatch(r"(?:\*\*/\*?|/)([\w.]+)", each) for each in patterns]
    collect = getattr(build, "collect_files", None)
    if not (collect and all(endings) and hasattr(build, "filter_paths_for_publish")):
        return
    # A pattern also matches all that is in a folder of such a name.
    may_match = re.compile("|".join(re.escape(each[1]) for each in endings if each)).search
    usual = os.walk

    def walk(root: Any, **options: Any) -> Iterator[tuple[str, list[str], list[str]]]:
        for folder, folders, names in usual(root, **options):
            is_wanted = may_match(os.path.relpath(folder, root))
            yield folder, folders, names if is_wanted else list(filter(may_match, names))

    def collect_files(root: Path) -> object:
        vars(os)["walk"] = walk
        try:
            return collect(root)
        finally:
            vars(os)["walk"] = usual

    build.collect_files = collect_files


def build_in_spite_of_changes(build: Any, app: Path) -> None:
    """flwr lists the files and then reads them. A run that is just ending removes its own."""
    for _ in range(3):
        with contextlib.suppress(FileNotFoundError):
            build.build(app)
            return
    build.build(app)


def main(app: str, fab: str) -> None:
    # The `flwr` command does not import from the working directory, as `python -c` would.
    sys.path = [entry for entry in sys.path if entry]
    build: Any = importlib.import_module("flwr.cli.build")
    utils: Any = importlib.import_module("flwr.cli.utils")
    # flwr imports the app's package to check it, which must leave nothing in the user's folder.
    sys.dont_write_bytecode = True
    build.get_fab_filename = lambda *_: fab
    # Umbel's own files must not count against these. It checks the size once they are out.
    build.FAB_MAX_SIZE = utils.MAX_DIR_DEPTH = sys.maxsize
    skip_unwanted_files(build, utils)
    # The folder's name is not part of the FAB, so there is no reason to refuse any.
    folder = Path(app).name
    for name in ("is_valid_project_name", "validate_project_name"):
        if check := getattr(build, name, None):
            setattr(build, name, lambda text, *rest, f=check: text == folder or f(text, *rest))

    # Not through flwr's command line, which fails in older releases with today's click.
    try:
        build_in_spite_of_changes(build, Path(app))
    except Exception as error:
        if not hasattr(error, "exit_code"):
            raise
        # The errors of click and typer have a message for the user, or have printed one.
        sys.exit(getattr(error, "message", 1))


main(*sys.argv[1:])
