"""Turns arrays into bytes and back with one copy, and lets the bytes stay where they arrived.

`Array.data` and `Parameters.tensors` must be bytes, so only an app that reads them pays for those.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import flower, on_demand
from . import npy
from .known import are_known, in_place_of, watch

NUMPY = "numpy.ndarray"
# An object has this attribute in the place of its bytes.
_STORED = "_umbel_stored"
# flwr gives this key to the one array that stands for a list of no tensors.
_NO_TENSORS = "_empty"

# What else flwr's constructor sets in this release. `None` while the shortcut is not in force.
_further_fields: dict[str, Any] | None = None
_untouched: list[Callable[[], bool]] = []


class _CopiedOnFirstUse:
    """Python asks this only for an object that has no such attribute of its own."""

    def __init__(self, name: str, copy: Callable[[Any], Any]) -> None:
        self._name, self._copy = name, copy

    def __get__(self, owner: Any, _class: object = None) -> Any:
        fields = {} if owner is None else vars(owner)
        if (stored := fields.get(_STORED)) is not None:
            fields.setdefault(self._name, self._copy(stored))
            fields.pop(_STORED, None)
        if self._name not in fields:
            raise AttributeError(self._name)
        return fields[self._name]

    def put_on(self, cls: Any) -> None:
        def state(owner: Any) -> dict[str, Any]:
            """For `pickle` and `copy`."""
            getattr(owner, self._name, None)
            return {name: it for name, it in vars(owner).items() if name != _STORED}

        setattr(cls, self._name, self)
        cls.__getstate__ = state


def _stored(owner: Any, name: str) -> Any:
    fields = vars(owner)
    stored = None if name in fields else fields.get(_STORED)
    return getattr(owner, name) if stored is None else stored


def data_of(array: flower.Array) -> npy.Buffer:
    data: npy.Buffer = _stored(array, "data") if type(array) is flower.Array else array.data
    return data


def tensors_of(parameters: on_demand.Parameters) -> list[npy.Buffer]:
    is_exact = type(parameters) is on_demand.Parameters
    return list(_stored(parameters, "tensors") if is_exact else parameters.tensors)


def make(dtype: str, shape: Any, stype: str, data: npy.Buffer) -> flower.Array:
    if _further_fields is None:
        return flower.Array(dtype, flower.Shape(shape), stype, bytes(data))
    array = object.__new__(flower.Array)
    fields = vars(array)
    fields.update(_further_fields, dtype=dtype, shape=flower.Shape(shape), stype=stype)
    fields["data" if type(data) is bytes else _STORED] = data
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
    _CopiedOnFirstUse("data", bytes).put_on(cls)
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
        parameters = object.__new__(on_demand.Parameters)
        kind = next(filter(None, (array.stype for array in record.values())), "")
        vars(parameters).update({_STORED: tensors, "tensor_type": kind})
        for key in [] if keep_input else list(record):
            del record[key]
        return parameters

    _CopiedOnFirstUse("tensors", lambda each: list(map(bytes, each))).put_on(on_demand.Parameters)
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
