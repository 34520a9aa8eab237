"""Reads and writes NumPy's file format, in which flwr keeps each array.

Parsing or printing a header takes longer than copying a small array, so each is done once. Only
*plain* arrays are handled here: numbers in C order. None is once the app has replaced `np.save` or
`np.load`.
"""

from __future__ import annotations

import functools
import io
import math
from typing import Any, Union

import numpy as np

# A view leads to memory outside Python's heap. See `channel/regions.py`.
Buffer = Union[bytes, memoryview]

_START = b"\x93NUMPY\x01\x00"
_STOCK = np.save, np.load
_KINDS = "biufc"
# An app whose shapes keep changing gains nothing, and must not fill the memory.
_MOST_HEADERS = 4096


@functools.lru_cache(_MOST_HEADERS)
def _parsed(header: bytes) -> tuple[tuple[int, ...], Any, int] | None:
    """The shape, the type, and the size of the whole file."""
    if not header.startswith(_START):
        return None
    try:
        form = np.lib.format.read_array_header_1_0(io.BytesIO(header[len(_START) :]))
    except Exception:
        return None
    shape, is_fortran, dtype = form
    if is_fortran or dtype.kind not in _KINDS or min(shape, default=0) < 0:
        return None
    return shape, dtype, len(header) + math.prod(shape) * dtype.itemsize


@functools.lru_cache(_MOST_HEADERS)
def _header(descr: str, shape: tuple[int, ...]) -> bytes:
    form = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), form)
    return file.getvalue()


def view(data: Buffer) -> Any:
    """The values where they are, or `None` unless they are a whole plain array."""
    if type(data) not in (bytes, memoryview) or len(data) < 10 or (np.save, np.load) != _STOCK:
        return None
    start = 10 + data[8] + 256 * data[9]
    form = _parsed(bytes(data[:start]))
    return np.ndarray(form[0], form[1], data, start) if form and form[2] == len(data) else None


def load(data: Buffer) -> Any:
    """Like `view`, but a copy that the caller may change."""
    if (values := view(data)) is None:
        return None
    copy = values.copy()
    release(data, values)
    return copy


def release(data: Buffer, values: Any) -> None:
    """That part of the data has been read. If a disk has it, it need not stay in memory."""
    if isinstance(data, memoryview) and (
        drop := getattr(getattr(data.obj, "base", None), "drop_pages", None)
    ):
        drop(values)


def dump(values: Any) -> bytes | None:
    """`None` unless it is a plain array."""
    if type(values) is not np.ndarray or not (values.flags.c_contiguous and values.size):
        return None
    if values.dtype.kind not in _KINDS or values.dtype.metadata is not None:
        return None
    if (np.save, np.load) != _STOCK:
        return None
    return b"".join((_header(values.dtype.str, values.shape), values.data))


class Blank:
    """A file whose `values` are computed in place, so that a large model is not copied."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        header = _header(dtype.str, shape)
        self._file = io.BytesIO(bytes(len(header) + math.prod(shape) * dtype.itemsize))
        self._file.write(header)
        self.values = np.frombuffer(self._file.getbuffer(), dtype, -1, len(header)).reshape(shape)

    def finish(self) -> bytes:
        """Python copies nothing here, unless someone still has a view of the values."""
        del self.values
        return self._file.getvalue()
