"""Checksums of messages and replies, without what may rightly differ between two attempts."""

from __future__ import annotations

import marshal
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..compat import flower
from ..compat.legacy_calls import PICKLED
from .circumstances import Circumstances, names_a_measurement

# Later versions of this format depend on how often an object is referred to.
_MARSHAL_VERSION = 2
# Secure aggregation makes new keys and masks each time. `loops.py` compares its sum instead.
_MASKED_RECORD = "secaggplus_configs"


def _checksum(value: Any) -> int:
    try:
        return zlib.crc32(marshal.dumps(value, _MARSHAL_VERSION))
    except ValueError:
        # A subclass of `float`, such as NumPy's.
        return zlib.crc32(repr(value).encode(errors="replace"))


def _values(content: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for record_name, record in content.items():
        if not isinstance(record, flower.ArrayRecord) and record_name not in (
            _MASKED_RECORD,
            PICKLED,
        ):
            yield from ((record_name, name, value) for name, value in record.items())


def of_model(model: Mapping[str, bytes]) -> int:
    return _checksum([(key, zlib.crc32(data)) for key, data in model.items()])


def of_configs(content: Mapping[str, Any], circumstances: Circumstances) -> dict[str, int]:
    return {
        f"{record}.{name}": _checksum(value)
        for record, name, value in _values(content)
        if not circumstances.cover_in_message(name, value)
    }


def of_reply(arrays_id: str, content: Mapping[str, Any]) -> list[Any]:
    """Its arrays, its other data, and what it has only measured or mentioned."""
    data: list[object] = []
    rest: list[object] = []
    for _, name, value in _values(content):
        sample = value[0] if isinstance(value, list) and value else value
        (rest if isinstance(sample, str) or names_a_measurement(name) else data).append(value)
    return [arrays_id, _checksum(data), _checksum(rest)]
