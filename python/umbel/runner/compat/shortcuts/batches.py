"""Sends a round of a `server_fn` app as one batch.

flwr gives each node a thread, which sends the model by itself. That limits a round to as many nodes
at once as there are threads, and copies the model once for each node. This is for simulations only:
on real nodes, a message's TTL would run while it waits behind the others.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from .. import flower, on_demand
from ..wrapping import unhooked
from .known import are_known, in_place_of, watch

_ERROR = (
    "Message contains an Error (reason: {}). It originated during client-side execution of a"
    " message."
)


def _install(grid: flower.Grid, verb: str, message_type: str) -> None:
    server, proxy = on_demand.server_module, on_demand.GridClientProxy
    functions = f"{verb}_client", f"_handle_finished_future_after_{verb}"
    methods = verb, "_send_receive_recorddict"
    stock, conversions = getattr(server, f"{verb}_clients"), sys.modules[proxy.__module__].compat
    needed = [getattr(server, it) for it in functions] + [getattr(proxy, it) for it in methods]
    if not are_known(stock, *needed):
        return
    tests = [watch(server, *functions), watch(proxy, *methods)]
    tests.append(watch(sys.modules[proxy.__module__], "Message", "compat"))
    tests.append(
        watch(conversions, *(name for name, it in vars(conversions).items() if callable(it)))
    )
    of_grid = {name: vars(type(grid))[name] for name in ("push_messages", "send_and_receive")}
    keeping = {"keep_input": False} if verb == "fit" else {}

    def is_usual(clients: list[Any]) -> bool:
        return (
            all(test() for test in tests)
            and all(type(it) is proxy and it.grid is grid for it in clients)
            and all(vars(it).keys().isdisjoint(methods) for it in clients)
            and len({it.node_id for it in clients}) == len(clients)
            and vars(grid).keys().isdisjoint(of_grid)
            and all(unhooked(vars(type(grid))[name]) is it for name, it in of_grid.items())
        )

    def compose(instructions: Any, ttl: float | None, group_id: int) -> list[flower.Message]:
        convert, group = getattr(conversions, f"{verb}ins_to_recorddict"), str(group_id or "")
        distinct = {id(each): each for _, each in instructions}
        contents = {key: convert(each, keep_input=True) for key, each in distinct.items()}
        return [
            flower.Message(contents[id(it)], client.node_id, message_type, ttl=ttl, group_id=group)
            for client, it in instructions
        ]

    @in_place_of(stock)
    def ask(client_instructions: Any, max_workers: Any, timeout: Any, group_id: Any) -> Any:
        instructions, messages = list(client_instructions), None
        # An app that limits the threads may count on that order.
        if max_workers is None and is_usual([client for client, _ in instructions]):
            # flwr makes a failure of each message that cannot be made.
            with contextlib.suppress(Exception):
                messages = compose(instructions, timeout, group_id)
        if not messages:
            return stock(instructions, max_workers, timeout, group_id)
        results: list[Any] = []
        failures: list[Any] = []
        for (client, _), reply in zip(instructions, grid.send_and_receive(messages)):
            try:
                if reply.has_error():
                    raise ValueError(_ERROR.format(reply.error.reason))
                result = getattr(conversions, f"recorddict_to_{verb}res")(reply.content, **keeping)
            except Exception as error:
                failures.append(error)
            else:
                is_ok = result.status.code == on_demand.Code.OK
                (results if is_ok else failures).append((client, result))
        return results, failures


def install(grid: flower.Grid) -> None:
    """The grid gives each message one reply, in the order of the messages."""
    for verb, message_type in (("fit", "train"), ("evaluate", "evaluate")):
        with contextlib.suppress(AttributeError, ImportError, KeyError):
            _install(grid, verb, message_type)
