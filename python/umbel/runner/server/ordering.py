"""Makes a `server_fn` app see its nodes and their results in the same order on any fleet.

flwr passes node ids and futures through sets, whose order follows from random ids and addresses.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ..channel.grid import RunnerGrid
from ..compat.wrapping import Method, wrap


class _Clients(dict[str, Any]):
    """A client manager's clients, in the order in which the server lists their nodes."""

    def __init__(self, grid: RunnerGrid) -> None:
        super().__init__()
        self._grid = grid

    def __iter__(self) -> Iterator[str]:
        places = self._grid.roster.places
        clients = list(super().items())
        clients.sort(key=lambda each: places.get(getattr(each[1], "node_id", 0), len(places)))
        return (cid for cid, _ in clients)

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def copy(self) -> dict[str, Any]:
        return {cid: client for cid in self if (client := self.get(cid))}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def _in_order(ask_clients: Method) -> Any:
    @functools.wraps(ask_clients)
    def ask(client_instructions: Any, *args: object, **kwargs: object) -> object:
        instructions = list(client_instructions)
        results, failures = ask_clients(instructions, *args, **kwargs)
        places = {id(client): place for place, (client, _) in enumerate(instructions)}
        results.sort(key=lambda result: places.get(id(result[0]), 0))
        return results, failures

    return ask


def install(grid: RunnerGrid) -> None:
    from ..compat.on_demand import SimpleClientManager
    from ..compat.on_demand import server_module as server

    def make(method: Method, manager: Any, /, *args: object, **kwargs: object) -> None:
        method(manager, *args, **kwargs)
        manager.clients = _Clients(grid)

    wrap(SimpleClientManager, "__init__", make)
    server.fit_clients = _in_order(server.fit_clients)
    server.evaluate_clients = _in_order(server.evaluate_clients)
