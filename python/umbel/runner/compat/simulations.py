"""Holds a simulation's ServerApp back until its nodes exist.

Flower starts the two side by side, so an app that asks for its nodes at once may get only some of
them, or none, and still complete.
"""

import threading
from collections.abc import Callable
from typing import Any

_MOST_SECONDS = 120


def watch_registration() -> Callable[[], None]:
    """Return a function that waits until the engine has registered every node."""
    from flwr.server.superlink.fleet.vce import vce_api

    register_nodes = vce_api._register_nodes
    registered = threading.Event()

    def register(*args: Any, **kwargs: Any) -> Any:
        try:
            return register_nodes(*args, **kwargs)
        finally:
            registered.set()

    def wait() -> None:
        if not registered.wait(_MOST_SECONDS):
            raise TimeoutError(f"they were not registered within {_MOST_SECONDS} s")

    vce_api._register_nodes = register
    return wait
