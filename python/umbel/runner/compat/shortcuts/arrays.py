"""Turns arrays into bytes and back with one copy, and lets the bytes stay where they arrived.

`Array.data` and `Parameters.tensors` must be bytes, so only an app that reads them pays for those.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from .. import flower, on_demand
from . import npy
from .known import are_known, in_place_of, watch

NUMPY = "numpy.ndarray"
# flwr gives this key to the one array that stands for a list of no tensors.
_NO_TENSORS = "_empty"

# What else flwr's constructor sets in this release. `None` while the shortcut is not in force.
_further_fields: dict[str, Any] | None = None
_untouched: list[Callable[[], bool]] = []


def _as_bytes(data: Any) -> Any:
    return bytes(data) if type(data) is memoryview else data


def _all_as_bytes(tensors: Any) -> Any:
    """In place, since two objects may share the list."""
    if type(tensors) is list and memoryview in map(type, tensors):
        tensors[:] = map(_as_bytes, tensors)
    return tensors


class _CopiedOnFirstUse:
    """The views stand in the object's `__dict__` under the attribute's own name. So code that
    copies one object's `__dict__` over another's still replaces the data."""

    def __init__(self, name: str, copy: Callable[[Any], Any]) -> None:
        self._name, self._copy = name, copy

    def __get__(self, owner: Any, _class: object = None) -> Any:
        if owner is None or self._name not in (fields := vars(owner)):
            raise AttributeError(self._name)
        if (copy := self._copy(stored := fields[self._name])) is not stored:
            fields[self._name] = copy
        return copy

    def __set__(self, owner: Any, value: object) -> None:
        vars(owner)[self._name] = value

    def __delete__(self, owner: Any) -> None:
        del vars(owner)[self._name]

    def put_on(self, cls: Any) -> None:
        def state(owner: Any) -> dict[str, Any]:
            """For `pickle` and `copy`."""
            getattr(owner, self._name, None)
            return dict(vars(owner))

        setattr(cls, self._name, self)
        cls.__getstate__ = state


def data_of(array: flower.Array) -> npy.Buffer:
    data: npy.Buffer = vars(array)["data"] if type(array) is flower.Array else array.data
    return data


def tensors_of(parameters: on_demand.Parameters) -> list[npy.Buffer]:
    is_exact = type(parameters) is on_demand.Parameters
    return list(vars(parameters)["tensors"] if is_exact else parameters.tensors)


def make(dtype: str, shape: Any, stype: str, data: npy.Buffer) -> flower.Array:
    if _further_fields is None:
        return flower.Array(dtype, flower.Shape(shape), stype, bytes(data))
    array, shape = object.__new__(flower.Array), flower.Shape(shape)
    vars(array).update(_further_fields, dtype=dtype, shape=shape, stype=stype, data=data)
    return array


@functools.lru_cache
def name_of(dtype: Any) -> str:
    """NumPy takes microseconds for this."""
    return str(dtype)


def are_read_as_usual() -> bool:
    """Whether flwr would still get the same values from an array's bytes as `npy.view` does."""
    return bool(_untouched) and all(test() for test in _untouched)


def _install_array() -> None:
    global _further_fields
    cls: Any = flower.Array
    stock_numpy, stock_from = cls.numpy, cls.from_numpy_ndarray.__func__

    @functools.wraps(stock_numpy)
    def numpy(self: flower.Array) -> Any:
        values = npy.load(data_of(self)) if self.stype == NUMPY else None
        return stock_numpy(self) if values is None else values

    @functools.wraps(stock_from)
    def from_numpy_ndarray(own: Any, ndarray: Any) -> Any:
        if (data := npy.dump(ndarray)) is None or not is_made_as_usual():
            return stock_from(own, ndarray)
        return make(name_of(ndarray.dtype), ndarray.shape, NUMPY, data)

    _further_fields = {key: it for key, it in vars(cls(np.zeros(1))).items() if key[0] == "_"}
    _CopiedOnFirstUse("data", _as_bytes).put_on(cls)
    cls.numpy, cls.from_numpy_ndarray = numpy, classmethod(from_numpy_ndarray)
    is_made_as_usual = watch(cls, "__init__")
    _untouched.append(watch(cls, "__init__", "numpy", "from_numpy_ndarray"))


def _install_parameters(module: Any, stock_conversion: Any) -> None:
    stock_dump, stock_load = module.ndarray_to_bytes, module.bytes_to_ndarray
    stock_load_all = module.parameters_to_ndarrays

    @in_place_of(stock_dump)
    def ndarray_to_bytes(ndarray: Any) -> Any:
        return npy.dump(ndarray) or stock_dump(ndarray)

    @in_place_of(stock_load)
    def bytes_to_ndarray(tensor: Any) -> Any:
        values = npy.load(tensor) if type(tensor) is bytes else None
        return stock_load(tensor) if values is None else values

    @in_place_of(stock_load_all)
    def parameters_to_ndarrays(parameters: Any) -> Any:
        if module.bytes_to_ndarray is not bytes_to_ndarray:
            return stock_load_all(parameters)
        loaded = ((npy.load(data), data) for data in tensors_of(parameters))
        return [stock_load(data) if values is None else values for values, data in loaded]

    @in_place_of(stock_conversion)
    def arrayrecord_to_parameters(record: Any, keep_input: bool) -> Any:
        tensors = [data_of(array) for array in record.values()]
        if _NO_TENSORS in record or not any(isinstance(it, memoryview) for it in tensors):
            return stock_conversion(record, keep_input)
        kind = next(filter(None, (array.stype for array in record.values())), "")
        for key in [] if keep_input else list(record):
            del record[key]
        return on_demand.Parameters(cast(Any, tensors), kind)

    _CopiedOnFirstUse("tensors", _all_as_bytes).put_on(on_demand.Parameters)
    _untouched.append(watch(module, "bytes_to_ndarray"))


def install() -> None:
    cls, module = flower.Array, sys.modules[flower.ndarray_to_bytes.__module__]
    codec = ("ndarray_to_bytes", "bytes_to_ndarray", "parameters_to_ndarrays")
    try:
        conversion = on_demand.arrayrecord_to_parameters
        fields = list(vars(on_demand.Parameters([], "")))
        needed = [cls.__init__, cls.numpy, cls.from_numpy_ndarray, conversion]
        needed += [getattr(module, name) for name in codec]
    except (AttributeError, ImportError, TypeError):
        return
    if are_known(*needed) and fields == ["tensors", "tensor_type"]:
        _install_array()
        _install_parameters(module, conversion)
