"""flwr's messages and contexts as frames. `crates/runner/src/frames.rs` is the other side."""

from __future__ import annotations

import json
import pickle
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Union

from ..compat import flower
from ..compat.shortcuts import arrays
from ..compat.shortcuts.npy import Buffer
from . import fields
from .frames import PayloadReader, PayloadWriter, memory_file

# In the order in which flwr tries them. A bool is an int too, and an empty list takes the first.
_CONFIG_TYPES = (bool, int, float, str, bytes)
_METRIC_TYPES = (float, int)
_LENGTH_BYTES = 8
Record = Union[flower.ArrayRecord, flower.ConfigRecord, flower.MetricRecord]
# The data of each array in turn, unless that is to be read from the payload.
Buffers = Union[Iterator[Buffer], None]


def _bits(numbers: Iterable[float]) -> list[int]:
    return array("Q", array("d", numbers).tobytes()).tolist()


def _floats(bits: Iterable[int]) -> list[float]:
    return array("d", array("Q", bits).tobytes()).tolist()


def _dump_value(
    key: str, value: object, types: tuple[type, ...], payload: PayloadWriter
) -> fields.Value:
    items: list[Any] = value if isinstance(value, list) else [value]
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


def _dump_values(
    values: Mapping[str, object], types: tuple[type, ...], payload: PayloadWriter
) -> fields.Values:
    return [(key, _dump_value(key, value, types, payload)) for key, value in values.items()]


def load_values(pairs: fields.Values, payload: PayloadReader | None = None) -> dict[str, Any]:
    """Only bytes need a payload."""
    values = {}
    for key, tagged in pairs:
        ((tag, value),) = tagged.items()
        kind, is_list, _ = tag.partition("_list")
        items: Any = value if is_list else [value]
        if kind == "float":
            items = _floats(items)
        elif kind == "bytes":
            assert payload is not None
            items = [payload.read(span) for span in items]
        values[key] = items if is_list else items[0]
    return values


def _dump_array(each: flower.Array, payload: PayloadWriter) -> fields.Array:
    return {
        "dtype": str(each.dtype),
        "shape": [int(n) for n in each.shape],
        "stype": str(each.stype),
        "data": [payload.add_array(arrays.data_of(each))],
    }


def _dump_record(record: Record, payload: PayloadWriter) -> fields.Record:
    if isinstance(record, flower.MetricRecord):
        return {"metrics": _dump_values(record, _METRIC_TYPES, payload)}
    if isinstance(record, flower.ConfigRecord):
        return {"config": _dump_values(record, _CONFIG_TYPES, payload)}
    return {"arrays": [(key, _dump_array(each, payload)) for key, each in record.items()]}


def _load_record(tagged: fields.Record, payload: PayloadReader, buffers: Buffers) -> Record:
    if "pickled" in tagged:
        unpickled: Record = pickle.loads(payload.read(tagged["pickled"]))
        return unpickled
    if "metrics" in tagged:
        return flower.MetricRecord(load_values(tagged["metrics"], payload))
    if "config" in tagged:
        return flower.ConfigRecord(load_values(tagged["config"], payload))
    record = flower.ArrayRecord()
    for key, each in tagged["arrays"]:
        data = next(buffers) if buffers else payload.read(*each["data"])
        record[key] = arrays.make(each["dtype"], each["shape"], each["stype"], data)
    return record


def _dump_content(content: flower.RecordDict, payload: PayloadWriter) -> fields.Content:
    return [(name, _dump_record(record, payload)) for name, record in content.items()]


def _load_content(
    pairs: fields.Content, payload: PayloadReader, buffers: Buffers = None
) -> flower.RecordDict:
    return flower.RecordDict({name: _load_record(it, payload, buffers) for name, it in pairs})


def _dump_metadata(metadata: flower.Metadata) -> fields.Metadata:
    if not 0 <= metadata.dst_node_id < 2**64:
        raise ValueError(f"{metadata.dst_node_id} is not a node id")
    created_at, ttl = _bits((metadata.created_at, metadata.ttl))
    return {
        "run_id": metadata.run_id,
        "message_id": metadata.message_id,
        "src_node_id": metadata.src_node_id,
        "dst_node_id": metadata.dst_node_id,
        "reply_to_message_id": metadata.reply_to_message_id,
        "group_id": metadata.group_id,
        "message_type": metadata.message_type,
        "created_at": created_at,
        "ttl": ttl,
    }


def _load_metadata(given: fields.Metadata) -> flower.Metadata:
    created_at, ttl = _floats((given["created_at"], given["ttl"]))
    arguments: dict[str, Any] = {**given, "created_at": created_at, "ttl": ttl}
    return flower.Metadata(**arguments)


def dump_batch(messages: list[flower.Message], payload: PayloadWriter) -> fields.Batch:
    contents: list[fields.Content] = []
    places: dict[int, int] = {}
    dumped: list[fields.Message] = []
    for message in messages:
        body: fields.Body
        if message.has_error():
            body = {"error": (int(message.error.code), str(message.error.reason or ""))}
        else:
            if id(message.content) not in places:
                places[id(message.content)] = len(contents)
                contents.append(_dump_content(message.content, payload))
            body = {"content": places[id(message.content)]}
        dumped.append({"metadata": _dump_metadata(message.metadata), "body": body})
    return {"contents": contents, "messages": dumped}


def load_message(
    batch: fields.Batch, payload: PayloadReader, buffers: Buffers = None
) -> flower.Message:
    """Umbel sends a batch of one."""
    (message,) = batch["messages"]
    # flwr's signatures hide that a message can be made of its metadata.
    given: dict[str, Any] = {"metadata": _load_metadata(message["metadata"])}
    if "error" in (body := message["body"]):
        code, reason = body["error"]
        given["error"] = flower.Error(code, reason or None)
    else:
        given["content"] = _load_content(batch["contents"][body["content"]], payload, buffers)
    return flower.Message(**given)


def _dump_any_record(record: Record, payload: PayloadWriter) -> fields.Record:
    try:
        return _dump_record(record, payload)
    except (TypeError, ValueError):
        return {"pickled": payload.add(pickle.dumps(record))}


def dump_context(
    context: flower.Context, state: Mapping[str, Record], *, is_simulated: bool
) -> int:
    """Make a file that stands alone: the payload, then JSON, then the length of the JSON.

    Flower's Ray engine pickles a context, so a simulated node's may hold what a real one's cannot.
    """
    payload, configs = PayloadWriter(alignment=1), (context.node_config, context.run_config)
    parts: list[object] = [_dump_values(config, _CONFIG_TYPES, payload) for config in configs]
    dump = _dump_any_record if is_simulated else _dump_record
    parts.append([(name, dump(record, payload)) for name, record in state.items()])
    if is_simulated and (added := flower.added_attributes(context)):
        parts.append(payload.add(pickle.dumps(added)))
    text = json.dumps(parts).encode()
    payload.add(text + len(text).to_bytes(_LENGTH_BYTES, "little"))
    return payload.to_file(memory_file())


def load_context(run_id: int, node_id: int, payload: PayloadReader) -> flower.Context:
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
