"""What a script calls in flwr to start a simulation or a server, and what those calls rest on."""

from __future__ import annotations

import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from . import flower

# It imports Ray, and scripts take nothing from it but `start_simulation`.
_RAY_MODULE = "flwr.simulation.legacy_app" if flower.RELEASE >= 13 else "flwr.simulation.app"


def find(name: str, *modules: str) -> Any:
    """From the first of flwr's modules that has it, or else `None`."""
    for module in modules:
        try:
            return getattr(importlib.import_module(f"flwr.{module}"), name)
        except (AttributeError, ImportError):
            continue
    return None


def replace(functions: dict[str, Callable[..., Any]]) -> None:
    """Wherever flwr has a function of such a name."""
    importlib.import_module("flwr.simulation")
    home = sys.modules.setdefault(_RAY_MODULE, types.ModuleType(_RAY_MODULE))
    vars(home)["start_simulation"] = functions["start_simulation"]
    for name, module in list(sys.modules.items()):
        attributes = vars(module) if name.partition(".")[0] == "flwr" else {}
        attributes.update({k: it for k, it in functions.items() if callable(attributes.get(k))})


def call_with_known(function: Any, **arguments: object) -> Any:
    """Passes only those arguments that the function has in this release."""
    known = inspect.signature(function).parameters
    return function(**{name: it for name, it in arguments.items() if name in known})


def init_defaults(**components: object) -> tuple[Any, Any]:
    """Returns the `Server` and its config."""
    places = "server.server", "server.app"
    function = find("init_defaults", *places) or find("_init_defaults", *places)
    server, config = function(**components)
    return server, config


def run_rounds(server: object, config: object) -> Any:
    """Returns the `History`."""
    places = "server.server", "server.app"
    return (find("run_fl", *places) or find("_fl", *places))(server=server, config=config)
