"""Spares flwr from printing and parsing the same `.npy` header for each array of each message.

That takes longer than copying a small array. NumPy itself handles the first array of each type and
shape, and any that is not plain, so the bytes are NumPy's own.
"""

from __future__ import annotations

import io
import sys
from typing import Any

import numpy as np

from . import flower

_START = b"\x93NUMPY\x01\x00"
_OPTIONS = {"allow_pickle": False}
# An app whose shapes keep changing gains nothing, and must not fill the memory.
_MOST_HEADERS = 4096


def _is_plain(array: Any) -> bool:
    is_exact = type(array) is np.ndarray and array.dtype.metadata is None
    return is_exact and array.dtype.kind in "biuf" and array.flags.c_contiguous and array.size > 0


class _NumPy:
    """Stands for NumPy in the modules of flwr that turn arrays into bytes and back."""

    def __init__(self) -> None:
        self._headers: dict[tuple[str, tuple[int, ...]], bytes] = {}
        # For each header: the array's type, shape and size.
        self._forms: dict[bytes, tuple[Any, tuple[int, ...], int]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def save(self, file: Any, array: Any, *args: Any, **options: Any) -> None:
        if args or options != _OPTIONS or type(file) is not io.BytesIO or not _is_plain(array):
            np.save(file, array, *args, **options)
        elif header := self._headers.get(form := (array.dtype.str, array.shape)):
            file.write(header)
            file.write(array.reshape(-1).view(np.uint8).data)
        else:
            start = file.tell()
            np.save(file, array, **options)
            if len(self._headers) < _MOST_HEADERS:
                self._headers[form] = file.getvalue()[start : file.tell() - array.nbytes]

    def load(self, file: Any, *args: Any, **options: Any) -> Any:
        is_usual = not args and options == _OPTIONS and type(file) is io.BytesIO and not file.tell()
        data = file.getvalue() if is_usual else b""
        if not data.startswith(_START):
            return np.load(file, *args, **options)
        header = data[: len(_START) + 2 + int.from_bytes(data[8:10], "little")]
        dtype, shape, size = self._forms.get(header, (None, (), 0))
        if size and len(data) == len(header) + size * dtype.itemsize:
            file.seek(len(data))
            return np.frombuffer(data, dtype, size, len(header)).reshape(shape).copy()
        array = np.load(file, **options)
        if (
            _is_plain(array)
            and b"'fortran_order': False" in header
            and len(self._forms) < _MOST_HEADERS
        ):
            self._forms[header] = array.dtype, array.shape, array.size
        return array


def install() -> None:
    stand_in = _NumPy()
    for user in (flower.Array, flower.ndarray_to_bytes):
        names = vars(sys.modules[user.__module__])
        if names.get("np") is np:
            names["np"] = stand_in
