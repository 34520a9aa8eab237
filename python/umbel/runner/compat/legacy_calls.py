"""The calls of `start_simulation`, as messages: `fit`, `evaluate`, and the two questions.

Until flwr 1.8, Ray pickled them whole, and scripts have come to put anything into them. So they are
pickled here too, apart from the model. Umbel reads copies of their plain values in records.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

from . import by_value, drivers, flower, on_demand
from .entry_points import find
from .shortcuts import arrays

# Its bytes differ between attempts wherever a time does, so checkpoints do not compare them.
PICKLED = "umbel.pickled"
# For each of a client's methods, the type of its messages.
MESSAGE_TYPES = {
    "fit": "train",
    "evaluate": "evaluate",
    "get_parameters": "get_parameters",
    "get_properties": "get_properties",
}
_METHODS = {kind: method for method, kind in MESSAGE_TYPES.items()}
_CLIENT_MODULES = ("client.client", "compat.client.client")


def _plain(value: object) -> object:
    """`None` for what a record cannot hold."""
    if isinstance(value, (bool, str)):
        return value if not isinstance(value, str) or value.isascii() else None
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < 2**63 else None
    return float(value) if isinstance(value, numbers.Real) else None


def _has_plain_model(call: object) -> bool:
    model = getattr(call, "parameters", None)
    if type(model) is not on_demand.Parameters or len(vars(model)) != 2:
        return False
    tensors = vars(model)["tensors"]
    is_plain = type(tensors) is list and type(model.tensor_type) is str
    return is_plain and all(type(each) in (bytes, memoryview) for each in tensors)


def pack(call: Any, name: str) -> flower.RecordDict:
    """`name` is such as `fitins`. The records are named as in flwr's own messages."""
    records: dict[str, Any] = {}
    if _has_plain_model(call):
        model, call = call.parameters, copy.copy(call)
        tensors = enumerate(arrays.tensors_of(model))
        records[f"{name}.parameters"] = flower.ArrayRecord(
            {str(at): arrays.make("", (), model.tensor_type, it) for at, it in tensors}
        )
        call.parameters = on_demand.Parameters([], model.tensor_type)
    for field in ("config", "metrics"):
        if isinstance(given := getattr(call, field, None), dict) and given:
            values: Any = {key: _plain(it) for key, it in given.items() if type(key) is str}
            kept = {key: it for key, it in values.items() if it is not None}
            records[f"{name}.{field}"] = flower.ConfigRecord(kept)
    for field in ("loss", "num_examples"):
        number: Any = _plain(getattr(call, field, None))
        if type(number) in (int, float):
            records[f"{name}.{field}"] = flower.MetricRecord({field: number})
    records[PICKLED] = flower.ConfigRecord({"call": by_value.dumps(call)})
    return flower.RecordDict(records)


def unpack(content: Any, name: str, *, is_reply: bool) -> Any:
    call = by_value.loads(content[PICKLED]["call"], wants_originals=is_reply)
    if f"{name}.parameters" in content:
        call.parameters.tensors = list(map(arrays.data_of, content[f"{name}.parameters"].values()))
    return call


def record_name(method: str, *, is_reply: bool) -> str:
    return method.replace("_", "") + ("res" if is_reply else "ins")


@functools.cache
def _caller(method: str) -> Any:
    """It answers for a client that lacks the method."""
    return find(f"maybe_call_{method}", *_CLIENT_MODULES)


@functools.cache
def _adapter() -> Any:
    """From 1.10, `client_fn` takes a `Context`, and flwr still serves one that takes a `cid`."""
    modules = "clientapp.client_app", "client.client_app"
    return find("_inspect_maybe_adapt_client_fn_signature", *modules)


def _as_client(made: Any) -> Any:
    return made.to_client() if hasattr(made, "to_client") else find("to_client", "client")(made)


@dataclasses.dataclass
class LegacyClients:
    """Stands for a ClientApp, and calls the client that `client_fn` makes as this release would."""

    client_fn: Callable[[Any], Any]
    # By partition, if the script has named its clients.
    cids: list[str] | None

    def __call__(self, message: flower.Message, context: flower.Context) -> flower.Message:
        method = _METHODS[message.metadata.message_type]
        ins = unpack(message.content, record_name(method, is_reply=False), is_reply=False)
        config = {key: str(it) for key, it in context.node_config.items() if "partition" in key}
        with drivers.context_like(context, {**context.node_config, **config}) as own:
            if flower.RELEASE >= 10:
                made = _adapter()(self.client_fn)(own)
            else:
                partition = config["partition-id"]
                made = self.client_fn(self.cids[int(partition)] if self.cids else partition)
            client = _as_client(made)
            if own is not None and flower.RELEASE < 13:
                client.set_context(own)
            result = _caller(method)(client, ins)
        return flower.Message(pack(result, record_name(method, is_reply=True)), reply_to=message)
