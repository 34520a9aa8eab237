"""Runs flwr's own programs. This must work with releases that the runner cannot call apps in."""

from __future__ import annotations

import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path


def prepare() -> str:
    """Give the app the path and the arguments that it would have without the runner."""
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    return sys.argv[0]


def load_apps_from(own_folder: Callable[[], Path | None]) -> None:
    """In the place of the installed copy, which all runs share. Raises if flwr has changed."""
    usual = importlib.import_module("flwr.common.config").get_project_dir

    def get_project_dir(*args: object, **kwargs: object) -> object:
        return own_folder() or usual(*args, **kwargs)

    for name, module in list(sys.modules.items()):
        if name.startswith("flwr.") and vars(module).get("get_project_dir") is usual:
            vars(module)["get_project_dir"] = get_project_dir


def run_being_served() -> int | None:
    """flwr's programs hold the run in a local variable while they load its app."""
    frame = sys._getframe(1)
    while frame.f_back and not hasattr(frame.f_locals.get("run"), "run_id"):
        frame = frame.f_back
    return getattr(frame.f_locals.get("run"), "run_id", None)


def run(program: str) -> None:
    runpy.run_path(program, run_name="__main__")


def client_app_class() -> type:
    from .on_demand import ClientApp

    return ClientApp
