"""flwr's messages and contexts as frames. `crates/runner/src/frames.rs` is the other side."""

from __future__ import annotations

import json
import pickle
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from ..compat import flower
from .frames import PayloadReader, PayloadWriter

# In the order in which flwr tries them. A bool is an int too, and an empty list takes the first.
_CONFIG_TYPES = (bool, int, float, str, bytes)
_METRIC_TYPES = (float, int)
_PLAIN_METADATA = (
    "run_id",
    "message_id",
    "src_node_id",
    "dst_node_id",
    "reply_to_message_id",
    "group_id",
    "message_type",
)
_FLOAT_METADATA = ("created_at", "ttl")
_LENGTH_BYTES = 8


def _bits(numbers: Iterable[float]) -> list[int]:
    return array("Q", array("d", numbers).tobytes()).tolist()


def _floats(bits: Iterable[int]) -> list[float]:
    return array("d", array("Q", bits).tobytes()).tolist()


def _dump_value(key: str, value: Any, types: tuple[type, ...], payload: PayloadWriter) -> Any:
    items = value if isinstance(value, list) else [value]
    kind = next((kind for kind in types if all(isinstance(item, kind) for item in items)), None)
    if kind is None:
        raise TypeError(f"a record cannot hold {value!r:.100} under the key {key!r}")
    if kind is float:
        items = _bits(items)
    elif kind is bytes:
        items = [payload.add(item) for item in items]
    elif kind is int:
        items = [int(item) for item in items]
        if items and not -(2**63) <= min(items) <= max(items) < 2**64:
            raise ValueError(f"the value under the key {key!r} does not fit into 64 bits")
    name = kind.__name__
    return {f"{name}_list": items} if isinstance(value, list) else {name: items[0]}


def _dump_values(values: Mapping[str, Any], types: tuple[type, ...], payload: PayloadWriter) -> Any:
    return [(key, _dump_value(key, value, types, payload)) for key, value in values.items()]


def load_values(pairs: Any, payload: PayloadReader | None = None) -> dict[str, Any]:
    """Only bytes need a payload."""
    values = {}
    for key, tagged in pairs:
        ((tag, value),) = tagged.items()
        kind, is_list, _ = tag.partition("_list")
        items = value if is_list else [value]
        if kind == "float":
            items = _floats(items)
        elif kind == "bytes":
            assert payload is not None
            items = [payload.read(span) for span in items]
        values[key] = items if is_list else items[0]
    return values


def _dump_record(record: Any, payload: PayloadWriter) -> Any:
    if isinstance(record, flower.MetricRecord):
        return {"metrics": _dump_values(record, _METRIC_TYPES, payload)}
    if isinstance(record, flower.ConfigRecord):
        return {"config": _dump_values(record, _CONFIG_TYPES, payload)}
    arrays = []
    for key, each in record.items():
        form = {"dtype": str(each.dtype), "shape": [int(n) for n in each.shape]}
        arrays.append((key, {**form, "stype": str(each.stype), "data": [payload.add(each.data)]}))
    return {"arrays": arrays}


def _load_record(tagged: Any, payload: PayloadReader) -> Any:
    ((tag, pairs),) = tagged.items()
    if tag == "pickled":
        return pickle.loads(payload.read(pairs))
    if tag != "arrays":
        kind = flower.MetricRecord if tag == "metrics" else flower.ConfigRecord
        return kind(load_values(pairs, payload))
    record = flower.ArrayRecord()
    for key, each in pairs:
        data = payload.read(*each["data"])
        record[key] = flower.Array(each["dtype"], flower.Shape(each["shape"]), each["stype"], data)
    return record


def _dump_content(content: Any, payload: PayloadWriter) -> Any:
    return [(name, _dump_record(record, payload)) for name, record in content.items()]


def _load_content(pairs: Any, payload: PayloadReader) -> Any:
    return flower.RecordDict({name: _load_record(tagged, payload) for name, tagged in pairs})


def dump_batch(messages: list[Any], payload: PayloadWriter) -> Any:
    contents: list[Any] = []
    places: dict[int, int] = {}
    dumped = []
    for message in messages:
        body: dict[str, Any]
        if message.has_error():
            body = {"error": (int(message.error.code), str(message.error.reason or ""))}
        else:
            if id(message.content) not in places:
                places[id(message.content)] = len(contents)
                contents.append(_dump_content(message.content, payload))
            body = {"content": places[id(message.content)]}
        metadata = {name: getattr(message.metadata, name) for name in _PLAIN_METADATA}
        if not 0 <= metadata["dst_node_id"] < 2**64:
            raise ValueError(f"{metadata['dst_node_id']} is not a node id")
        times = _bits(getattr(message.metadata, name) for name in _FLOAT_METADATA)
        dumped.append({"metadata": {**metadata, **dict(zip(_FLOAT_METADATA, times))}, "body": body})
    return {"contents": contents, "messages": dumped}


def load_batch(batch: Any, payload: PayloadReader) -> list[Any]:
    """Each message gets content of its own, since an app may change what it is given."""
    messages = []
    for each in batch["messages"]:
        fields, body = each["metadata"], each["body"]
        times = dict(zip(_FLOAT_METADATA, _floats(fields[name] for name in _FLOAT_METADATA)))
        metadata = flower.Metadata(**{**fields, **times})
        if "error" in body:
            code, reason = body["error"]
            given = {"error": flower.Error(code, reason or None)}
        else:
            given = {"content": _load_content(batch["contents"][body["content"]], payload)}
        messages.append(flower.Message(**given, metadata=metadata))
    return messages


def _dump_any_record(record: Any, payload: PayloadWriter) -> Any:
    try:
        return _dump_record(record, payload)
    except (TypeError, ValueError):
        return {"pickled": payload.add(pickle.dumps(record))}


def dump_context(
    context: Any, state: Mapping[str, Any], payload: PayloadWriter, *, is_simulated: bool
) -> None:
    """Make a file that stands alone: the payload, then JSON, then the length of the JSON.

    Flower's Ray engine pickles a context, so a simulated node's may hold what a real one's cannot.
    """
    configs = (context.node_config, context.run_config)
    fields = [_dump_values(config, _CONFIG_TYPES, payload) for config in configs]
    dump = _dump_any_record if is_simulated else _dump_record
    fields.append([(name, dump(record, payload)) for name, record in state.items()])
    if is_simulated and (added := flower.added_attributes(context)):
        fields.append(payload.add(pickle.dumps(added)))
    text = json.dumps(fields).encode()
    payload.file.write(text + len(text).to_bytes(_LENGTH_BYTES, "little"))


def load_context(run_id: int, node_id: int, payload: PayloadReader) -> Any:
    end = payload.size - _LENGTH_BYTES
    length = int.from_bytes(payload.read((end, _LENGTH_BYTES)), "little")
    of_node, of_run, state, *added = json.loads(payload.read((end - length, length)))
    node_config, run_config = load_values(of_node, payload), load_values(of_run, payload)
    context = flower.context(
        run_id, node_id, node_config, _load_content(state, payload), run_config
    )
    for span in added:
        vars(context).update(pickle.loads(payload.read(span)))
    return context
