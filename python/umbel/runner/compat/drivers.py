"""`run_simulation` in flwr 1.8 to 1.17, whose messages differ from today's and from one another.

A ServerApp there gets a `Driver`, and each side gets that release's own messages and contexts.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import pickle
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from . import flower
from .carriers import DEFAULT_TTL, Grid
from .entry_points import call_with_known, find

# The names that each kind of record has had.
_KINDS = {
    "ArrayRecord": ("ArrayRecord", "ParametersRecord"),
    "MetricRecord": ("MetricRecord", "MetricsRecord"),
    "ConfigRecord": ("ConfigRecord", "ConfigsRecord"),
}
# Where a `RecordSet` has the records of each kind. Two kinds may use the same name.
_PLACES = ("parameters_records", "metrics_records", "configs_records")
_SAME_NAME = "\0"
_STATE = "state"
_STARTER = "start_update_client_manager_thread"


@functools.cache
def _common(*names: str) -> Any:
    return next(filter(None, (find(name, "common") for name in names)))


def _new_records() -> Any:
    return _common("RecordDict", "RecordSet")()


def _places(records: Any) -> list[Any]:
    names = (
        _PLACES if flower.RELEASE < 17 else ("array_records", "metric_records", "config_records")
    )
    return [getattr(records, name) for name in names]


def _carried(records: Any) -> flower.RecordDict:
    content: Any = flower.RecordDict()
    for kind, place in zip(_KINDS, _places(records)):
        for name, record in place.items():
            values = dict(record.items())
            if kind == "ArrayRecord":
                fields = {key: (a.dtype, a.shape, a.stype, a.data) for key, a in values.items()}
                values = {key: flower.Array(*each) for key, each in fields.items()}
            while name in content:
                name += _SAME_NAME
            content[name] = getattr(flower, kind)(values)
    return content  # type: ignore[no-any-return]


def _records(content: Any) -> Any:
    places = dict(zip(_KINDS, _places(records := _new_records())))
    for name, carried in content.items():
        record = _common(*_KINDS[type(carried).__name__])()
        for key, it in carried.items():
            is_array = isinstance(it, flower.Array)
            record[key] = (
                _common("Array")(it.dtype, it.shape, it.stype, it.data) if is_array else it
            )
        places[type(carried).__name__][name.rstrip(_SAME_NAME)] = record
    return records


def _message(carrier: Any, content: Any = None, partition: int | None = None) -> Any:
    """The release's own message, with the carrier's content unless another is given."""
    fields = {name[1:]: value for name, value in vars(carrier.metadata).items()}
    fields.update(reply_to_message=fields["reply_to_message_id"], partition_id=partition)
    metadata = call_with_known(_common("Metadata"), **fields)
    metadata.created_at = fields["created_at"]
    if carrier.has_error():
        error = _common("Error")(carrier.error.code, carrier.error.reason)
        return _common("Message")(metadata=metadata, error=error)
    content = _records(carrier.content) if content is None else content
    return _common("Message")(metadata=metadata, content=content)


def _body(message: Any) -> Any:
    if message.has_error():
        return flower.Error(message.error.code, message.error.reason)
    return _carried(message.content)


def own_context(context: flower.Context, node_config: flower.Config, state: Any = None) -> Any:
    fields = {**vars(context), "node_config": node_config}
    fields["state"] = _new_records() if state is None else state
    return call_with_known(_common("Context"), **fields)


@contextlib.contextmanager
def context_like(context: Any, node_config: flower.Config) -> Iterator[Any]:
    """A node's context as this release has it, or `None` before 1.7. Its state is kept."""
    if flower.HAS_MESSAGES:
        (own := copy.copy(context)).node_config = node_config
        yield own
        vars(context).update(flower.added_attributes(own), state=own.state)
    elif flower.RELEASE < 7:
        yield None
    elif flower.RELEASE == 7:
        cls, records = find("Context", "common.context"), find("RecordSet", "common.recordset")
        kept = context.state.get(_STATE)
        yield (own := cls(pickle.loads(kept[_STATE]) if kept else records()))
        context.state[_STATE] = flower.ConfigRecord({_STATE: pickle.dumps(own.state)})
    else:
        yield (own := own_context(context, node_config, _records(context.state)))
        context.state = _carried(own.state)


@dataclasses.dataclass
class OldClientApp:
    app: Any

    def __call__(self, message: flower.Message, context: flower.Context) -> flower.Message:
        partition = int(context.node_config["partition-id"])
        with context_like(context, context.node_config) as own:
            reply = self.app(message=_message(message, partition=partition), context=own)
        return flower.Message(_body(reply), reply_to=message)


class Driver(Grid):
    def __init__(self, grid: Any) -> None:
        self._grid = grid
        self.run, self.run_id = grid.run, grid.run.run_id

    def set_run(self, run_id: int) -> None:
        self._grid.set_run(run_id)

    def get_node_ids(self) -> list[int]:
        return list(self._grid.get_node_ids())

    def create_message(
        self,
        content: Any,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Any:
        empty = flower.RecordDict()
        carrier = self._grid.create_message(empty, message_type, dst_node_id, group_id, ttl)
        flower.set_metadata(carrier, run_id=self.run_id)
        return _message(carrier, content)

    def _carriers(self, messages: Iterable[Any]) -> list[flower.Message]:
        return [
            self._grid.create_message(
                _body(each), it.message_type, it.dst_node_id, it.group_id, it.ttl or DEFAULT_TTL
            )
            for each in messages
            for it in [each.metadata]
        ]

    def push_messages(self, messages: Iterable[Any]) -> list[str]:
        return list(self._grid.push_messages(self._carriers(messages)))

    def pull_messages(self, message_ids: Iterable[str]) -> list[Any]:
        return list(map(_message, self._grid.pull_messages(message_ids)))

    def send_and_receive(
        self, messages: Iterable[Any], *, timeout: float | None = None
    ) -> list[Any]:
        replies = self._grid.send_and_receive(self._carriers(messages), timeout=timeout)
        return list(map(_message, replies))


@functools.cache
def _proxy_class() -> Any:
    """flwr's own polls for its reply with pauses, and in 1.8 speaks gRPC."""
    base: Any = find("GridClientProxy", "server.compat.grid_client_proxy") or find(
        "DriverClientProxy", "server.compat.driver_client_proxy"
    )

    class ScriptProxy(base):  # type: ignore[misc]
        def __init__(self, node_id: int, grid: Driver) -> None:
            super(base, self).__init__(str(node_id))
            self.node_id, self.grid, self.run_id = node_id, grid, grid.run_id

        def _exchange(self, content: Any, kind: str, timeout: Any, group_id: Any) -> Any:
            message = self.grid.create_message(content, kind, self.node_id, str(group_id or ""))
            replies = self.grid.send_and_receive([message], timeout=timeout)
            if not replies or replies[0].has_error():
                raise RuntimeError(replies[0].error.reason if replies else "Timeout reached")
            return replies[0].content

        _send_receive_recordset = _send_receive_recorddict = _exchange

    return ScriptProxy


def serve_client_managers() -> None:
    """flwr registers nodes from a thread, so a round could begin with only some of them."""
    stock = find(_STARTER, "server.compat.app_utils")
    events = 2 if "c_done" in stock.__code__.co_varnames else 1

    def register(driver: Driver, client_manager: Any) -> tuple[Any, ...]:
        for node_id in driver.get_node_ids():
            client_manager.register(_proxy_class()(node_id, driver))
        (idle := threading.Thread()).start()
        (done := threading.Event()).set()
        return idle, *[done] * events

    for name, module in list(sys.modules.items()):
        if name.startswith("flwr.") and vars(module).get(_STARTER) is stock:
            setattr(module, _STARTER, register)
