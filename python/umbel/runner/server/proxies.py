"""The clients of `start_simulation`, as its `Server` sees them."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any

from ..channel.grid import RunnerGrid
from ..compat import flower, legacy_calls, on_demand
from ..compat.entry_points import find
from ..compat.shortcuts.known import watch
from ..compat.wrapping import Method, wrap

# The round that a `Server` is in. Before flwr 1.8, it does not tell its clients.
_current = types.SimpleNamespace(round=None)


class ClientError(RuntimeError):
    """A simulated client has failed, or has not answered in time."""


def _ask(
    method: str, instructions: list[tuple[ScriptProxy, Any]], timeout: Any, group_id: Any
) -> list[Any]:
    """For each instruction, the client's result or else an exception."""
    grid, kind = instructions[0][0].grid, legacy_calls.MESSAGE_TYPES[method]
    name, group = legacy_calls.record_name(method, is_reply=False), group_id or _current.round
    distinct = {id(ins): ins for _, ins in instructions}
    contents = {key: legacy_calls.pack(ins, name) for key, ins in distinct.items()}
    messages = [
        flower.Message(contents[id(ins)], proxy.node_id, kind, group_id=str(group or ""))
        for proxy, ins in instructions
    ]
    replies = grid.send_and_receive(messages, timeout=timeout or None)
    by_id = {reply.metadata.reply_to_message_id: reply for reply in replies}
    name, outcomes = legacy_calls.record_name(method, is_reply=True), list[Any]()
    for (proxy, _), message in zip(instructions, messages):
        if not (reply := by_id.get(message.metadata.message_id)):
            outcomes.append(ClientError(f"client {proxy.cid} did not answer within {timeout} s"))
        elif reply.has_error():
            outcomes.append(ClientError(f"client {proxy.cid} failed: {reply.error.reason}"))
        else:
            outcomes.append(legacy_calls.unpack(reply.content, name, is_reply=True))
    return outcomes


class ScriptProxy(on_demand.ClientProxy):
    def __init__(self, cid: str, grid: RunnerGrid, partition: int) -> None:
        super().__init__(cid)
        self.grid, self.partition_id, self.node_id = grid, partition, grid.roster.ids[partition]

    def _call(self, method: str, ins: object, timeout: Any, group_id: Any) -> Any:
        (outcome,) = _ask(method, [(self, ins)], timeout, group_id)
        if isinstance(outcome, ClientError):
            raise outcome
        return outcome

    def get_properties(self, ins: object, timeout: Any = None, group_id: Any = None) -> Any:
        return self._call("get_properties", ins, timeout, group_id)

    def get_parameters(self, ins: object, timeout: Any = None, group_id: Any = None) -> Any:
        return self._call("get_parameters", ins, timeout, group_id)

    def fit(self, ins: object, timeout: Any = None, group_id: Any = None) -> Any:
        return self._call("fit", ins, timeout, group_id)

    def evaluate(self, ins: object, timeout: Any = None, group_id: Any = None) -> Any:
        return self._call("evaluate", ins, timeout, group_id)

    def reconnect(self, ins: object, timeout: Any = None, group_id: Any = None) -> Any:
        return find("DisconnectRes", "common")(reason="")


def _send_as_batches(method: str) -> None:
    """flwr gives each client a thread, and would pickle the ClientApp for each."""
    server = on_demand.server_module
    stock = getattr(server, f"{method}_clients")
    tests = [watch(server, f"{method}_client"), watch(ScriptProxy, method)]

    def is_usual(proxies: Iterable[Any]) -> bool:
        are_own = all(type(it) is ScriptProxy and method not in vars(it) for it in proxies)
        return are_own and all(test() for test in tests)

    @functools.wraps(stock)
    def ask(
        client_instructions: Any, max_workers: Any, timeout: Any, *rest: Any, **more: Any
    ) -> Any:
        instructions = list(client_instructions)
        if not instructions or max_workers or not is_usual(proxy for proxy, _ in instructions):
            return stock(instructions, max_workers, timeout, *rest, **more)
        outcomes = _ask(method, instructions, timeout, next(iter([*rest, *more.values()]), None))
        results, failures = list[Any](), list[Any]()
        for (proxy, _), outcome in zip(instructions, outcomes):
            if isinstance(outcome, ClientError):
                failures.append(outcome)
            else:
                is_ok = outcome.status.code == on_demand.Code.OK
                (results if is_ok else failures).append((proxy, outcome))
        return results, failures

    setattr(server, f"{method}_clients", ask)


def install() -> None:
    def in_round(method: Method, /, *args: Any, **kwargs: Any) -> object:
        number = kwargs.get("server_round", args[1] if len(args) > 1 else None)
        outer, _current.round = _current.round, number if type(number) is int else None
        try:
            return method(*args, **kwargs)
        finally:
            _current.round = outer

    for name in ("fit_round", "evaluate_round"):
        wrap(on_demand.Server, name, in_round)
    for method in ("fit", "evaluate"):
        _send_as_batches(method)
