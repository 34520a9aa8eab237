"""Pickles arrays and tensors so that those which share memory still do when they are loaded."""

from __future__ import annotations

import importlib
import pickle
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from . import flower


class Sink:
    """Takes a pickle, and keeps only its size, and its checksum if that is wanted."""

    def __init__(self, *, has_checksum: bool) -> None:
        self.size, self.checksum, self._has_checksum = 0, 0, has_checksum

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self.size += view.nbytes
        if self._has_checksum:
            self.checksum = zlib.crc32(view, self.checksum)


def read_only(array: Any) -> Any:
    """A view that cannot be written to is pickled as a copy."""
    view = array.view()
    view.flags.writeable = False
    return view


def bytes_of(tensor: Any) -> Any:
    """As a NumPy array, which is no copy if the tensor is contiguous and in the main memory."""
    torch = sys.modules["torch"]
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def tensor_of(raw: Any, device: Any = "cpu") -> Any:
    return importlib.import_module("torch").tensor(raw, device=device)


def tensor_in(owner: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    """A tensor that uses the memory of another."""
    empty = sys.modules["torch"].empty(0, dtype=dtype, device=owner.device)
    return empty.set_(owner.untyped_storage(), offset, shape, strides)


def storage_key(tensor: Any) -> tuple[Any, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


class _Storage:
    """All the memory that a tensor is a part of."""

    def __init__(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        self._whole = tensor_in(tensor, torch.uint8, [tensor.untyped_storage().nbytes()], [1], 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor_of, (bytes_of(self._whole), self._whole.device)


def _reduce_view(view: Any) -> Any:
    base = view.base
    is_shared = type(base) is np.ndarray and view.flags.writeable and not view.dtype.hasobject
    if not (is_shared and view.size and (base.flags.c_contiguous or base.flags.f_contiguous)):
        return NotImplemented
    offset = view.__array_interface__["data"][0] - base.__array_interface__["data"][0]
    return np.ndarray, (view.shape, view.dtype, base, offset, view.strides)


class Pickler(pickle.Pickler):
    """`owners` has, by `storage_key`, the tensors whose memory the new process makes by itself.

    `reduce` is asked like an object's own `__reduce__`, and before that. It is not asked about
    Python's plain types, which keeps long lists quick.
    """

    def __init__(self, file: Any, owners: dict[Any, Any], reduce: Callable[[Any], Any]) -> None:
        super().__init__(file, 5)
        self._owners, self._reduce = dict(owners), reduce

    def reducer_override(self, thing: Any) -> Any:
        if thing is not str and (reduced := self._reduce(thing)) is not NotImplemented:
            return reduced
        # One that has been sent has views of its data, which cannot be pickled.
        if type(thing) is flower.Array:
            return flower.Array, (thing.dtype, thing.shape, thing.stype, thing.data)
        if isinstance(thing, types.ModuleType):
            return importlib.import_module, (thing.__name__,)
        if type(thing) is np.ndarray:
            return _reduce_view(thing)
        torch = sys.modules.get("torch")
        is_dense = torch and type(thing) is torch.Tensor and thing.layout is torch.strided
        if is_dense and thing.numel() and not (thing.requires_grad or thing.is_quantized):
            if (key := storage_key(thing)) not in self._owners:
                self._owners[key] = _Storage(thing)
            layout = tuple(thing.shape), thing.stride(), thing.storage_offset()
            return tensor_in, (self._owners[key], thing.dtype, *layout)
        return NotImplemented
