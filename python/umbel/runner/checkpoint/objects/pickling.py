"""Pickles arrays and tensors so that those which share memory still do when they are loaded."""

from __future__ import annotations

import importlib
import pickle
import sys
import types
import zlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ...compat import flower


class Sink:
    """Takes a pickle, and keeps only its size, and its checksum if that is wanted."""

    def __init__(self, *, has_checksum: bool) -> None:
        self.size, self.checksum, self._has_checksum = 0, 0, has_checksum

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self.size += view.nbytes
        if self._has_checksum:
            self.checksum = zlib.crc32(view, self.checksum)


class Copy:
    """Is pickled as a copy of the array, which shares its memory with nothing."""

    def __init__(self, array: Any) -> None:
        self._view = np.asarray(array).view()
        self._view.flags.writeable = False

    def __reduce__(self) -> Any:
        return self._view.__reduce_ex__(5)


def bytes_of(tensor: Any) -> Any:
    """As a NumPy array, which is no copy if the tensor is contiguous and in the main memory."""
    torch = sys.modules["torch"]
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def tensor_of(raw: object, device: Any = "cpu") -> Any:
    return importlib.import_module("torch").tensor(raw, device=device)


def tensor_in(owner: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    """A tensor that uses the memory of another."""
    empty = sys.modules["torch"].empty(0, dtype=dtype, device=owner.device)
    return empty.set_(owner.untyped_storage(), offset, shape, strides)


def storage_key(tensor: Any) -> tuple[Any, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _whole(tensor: Any) -> Any:
    """All the memory that a tensor is a part of, as bytes."""
    size = tensor.untyped_storage().nbytes()
    return tensor_in(tensor, sys.modules["torch"].uint8, [size], [1], 0)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _view_in(
    owner: Any, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool
) -> Any:
    """An array that uses the memory of another, of a tensor or of a `bytearray`."""
    memory = owner if isinstance(owner, (np.ndarray, bytearray)) else bytes_of(_whole(owner))
    view = np.ndarray(shape, dtype, memory, offset, strides)
    view.flags.writeable &= is_writable
    return view


def _tensor_over(array: Any, offset: int, size: int) -> Any:
    memory = np.ndarray(size, np.uint8, array, offset)
    return importlib.import_module("torch").from_numpy(memory)


def _with_attributes(thing: object, attributes: dict[str, Any]) -> None:
    vars(thing).update(attributes)


class _Memory:
    """Stands for a tensor that is made from the given arguments of `__reduce__`."""

    def __init__(self, *reduced: object) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Pickler(pickle.Pickler):
    """`owners` are the tensors and arrays whose memory the new process makes by itself.

    `reduce` is asked like an object's own `__reduce__`, and before that. It is not asked about
    Python's plain types, which keeps long lists quick.
    """

    def __init__(self, file: Any, owners: Collection[Any], reduce: Callable[[Any], Any]) -> None:
        super().__init__(file, 5)
        self._reduce = reduce
        self._arrays = [each for each in owners if isinstance(each, np.ndarray)]
        self._tensors = {storage_key(it): it for it in owners if not isinstance(it, np.ndarray)}
        # The tensors that have been made from an array's memory, by its addresses.
        self._borrowed: list[tuple[range, Any]] = []

    def reducer_override(self, thing: Any) -> Any:
        if thing is not str and (reduced := self._reduce(thing)) is not NotImplemented:
            return reduced
        cls, torch = type(thing), sys.modules.get("torch")
        # One that has been sent has views of its data, which cannot be pickled.
        if cls is flower.Array:
            return flower.Array, (thing.dtype, thing.shape, thing.stype, thing.data)
        if issubclass(cls, types.ModuleType):
            return importlib.import_module, (thing.__name__,)
        if cls is np.ndarray:
            return self._reduce_array(thing)
        if issubclass(cls, np.ndarray) and cls.__reduce__ is np.ndarray.__reduce__:
            attributes = getattr(thing, "__dict__", {})
            return (
                np.ndarray.view,
                (np.asarray(thing), cls),
                attributes or None,
                None,
                None,
                _with_attributes,
            )
        is_dense = torch and cls is torch.Tensor and thing.layout is torch.strided
        if is_dense and thing.numel() and not (thing.requires_grad or thing.is_quantized):
            layout = tuple(thing.shape), thing.stride(), thing.storage_offset()
            arguments = self._owner_of(thing), thing.dtype, *layout
            return tensor_in, arguments, vars(thing) or None, None, None, _with_attributes
        return NotImplemented

    def _reduce_array(self, array: Any) -> Any:
        if not array.size or array.dtype.hasobject:
            return NotImplemented
        owner: Any
        base, start = array.base, _address(array)
        base = base.obj if isinstance(base, memoryview) else base
        if type(base) is np.ndarray and (base.flags.c_contiguous or base.flags.f_contiguous):
            owner, begin = base, _address(base)
        elif type(base) is bytearray:
            owner, begin = base, _address(np.frombuffer(base, np.uint8))
        elif hasattr(base, "untyped_storage"):
            owner, begin = self._owner_of(base), storage_key(base)[1]
        elif found := next((it for it in self._borrowed if start in it[0]), None):
            owner, begin = found[1], found[0].start
        else:
            self._arrays.append(array)
            return NotImplemented
        layout = array.shape, array.dtype, start - begin, array.strides, array.flags.writeable
        return _view_in, (owner, *layout)

    def _owner_of(self, tensor: Any) -> Any:
        """What the new process gets all of the tensor's memory from."""
        if (key := storage_key(tensor)) in self._tensors:
            return self._tensors[key]
        storage, start = tensor.untyped_storage(), key[1]
        # Before PyTorch 2.2, a storage does not say whether it has memory of its own.
        is_borrowed = tensor.device.type == "cpu" and not getattr(storage, "resizable", bool)()
        for array in self._arrays if is_borrowed else []:
            is_whole = array.flags.c_contiguous or array.flags.f_contiguous
            if (
                is_whole
                and 0 <= (offset := start - _address(array)) <= array.nbytes - storage.nbytes()
            ):
                owner = _Memory(_tensor_over, (array, offset, storage.nbytes()))
                break
        else:
            owner = _Memory(tensor_of, (Copy(bytes_of(_whole(tensor))), tensor.device))
            self._borrowed += [(range(start, start + storage.nbytes()), owner)] * is_borrowed
        return self._tensors.setdefault(key, owner)
