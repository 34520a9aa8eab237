"""Reports that a ServerApp waits for nodes. The server knows whether more can ever come."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from ..channel.reports import Reports
from ..compat import on_demand
from ..compat.wrapping import Method, wrap
from .polling import PollWatch

UNWATCHED = "a wait for more nodes than there are would go unnoticed"
_STRATEGIES = "flwr.serverapp.strategy"
# flwr's default, in seconds. An app that names a shorter time means to go on without the nodes.
_FOR_EVER = 86400


def watch_polls(reports: Reports, grid: on_demand.Grid) -> None:
    """For a wait that the app has written by hand. Call it in the ServerApp's thread."""
    watch = PollWatch(time.monotonic)
    told: set[int] = set()

    def note(count: int) -> None:
        if count not in told:
            told.add(count)
            reports.tell("polls", nodes=count)

    def poll(method: Method, /, *args: object, **kwargs: object) -> object:
        return watch.poll(lambda: method(*args, **kwargs), note)

    # The second came with flwr 1.39.
    for name in ("get_node_ids", "get_nodes"):
        wrap(type(grid), name, poll)


def reporter(reports: Reports) -> Callable[[int], None]:
    most = 0

    def note(count: int) -> None:
        nonlocal most
        with reports.guard(UNWATCHED):
            if count > most:
                most = count
                reports.tell("waits", nodes=int(min(count, 2**32 - 1)))

    return note


def install(note: Callable[[int], None]) -> None:
    """`note` learns for how many nodes the app is about to wait without end."""
    from ..compat.on_demand import SimpleClientManager

    def wait_for(
        method: Method,
        manager: on_demand.SimpleClientManager,
        num_clients: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        timeout = args[0] if args else kwargs.get("timeout")
        if (timeout is None or timeout >= _FOR_EVER) and len(manager.clients) < num_clients:
            note(num_clients)
        return method(manager, num_clients, *args, **kwargs)

    wrap(SimpleClientManager, "wait_for", wait_for)
    # These came with flwr 1.21.
    with contextlib.suppress(ImportError):
        stock = on_demand.strategy_utils.sample_nodes

        @functools.wraps(stock)
        def sample_nodes(grid: on_demand.Grid, min_available_nodes: int, sample_size: int) -> Any:
            note(max(min_available_nodes, sample_size))
            return stock(grid, min_available_nodes, sample_size)

        for name, module in list(sys.modules.items()):
            if name.startswith(_STRATEGIES) and vars(module).get("sample_nodes") is stock:
                vars(module)["sample_nodes"] = sample_nodes
