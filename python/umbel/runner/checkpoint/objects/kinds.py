"""Decides an object's kind. One that nothing here knows is opaque, and is never skipped."""

from __future__ import annotations

import _thread
import array
import collections
import collections.abc
import concurrent.futures
import contextlib
import contextvars
import copyreg
import csv
import datetime
import decimal
import enum
import fractions
import functools
import gc
import inspect
import io
import itertools
import numbers
import os
import queue
import random
import re
import struct
import sys
import tempfile
import threading
import types
import uuid
import weakref
from pathlib import PurePath
from typing import Any

import numpy as np

from ...app.sources import CONNECTION_PACKAGES, RUNNER_PACKAGE, Sources
from ...compat.wrapping import StandIn
from . import adapters, attributes, caches, streams
from .attributes import CELL, FUNCTION, INSTANCE, NAMESPACE
from .call_stack import LOCALS, Locals
from .kind import (
    HANDLE,
    VALUE,
    Children,
    Kind,
    UnsavableError,
    attribute_dict,
    by_key,
    cached,
    names_of,
    package_of,
    referents,
)
from .pickling import Copy

# The elements of a longer container are saved as copies, and not one by one in place.
_MOST_ELEMENTS = 1000
_VALUES = (
    *(type(None), str, bytes, numbers.Number, range, slice, PurePath, enum.Enum, frozenset),
    *(np.generic, np.dtype, decimal.Decimal, fractions.Fraction, re.Pattern, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
)
_HANDLES = (
    *(np.ufunc, random.SystemRandom, struct.Struct, os._Environ, weakref.finalize),
    *(threading.Thread, concurrent.futures.ThreadPoolExecutor),
    *(types.CodeType, types.GenericAlias, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(
        type(int | str) if sys.version_info >= (3, 10) else types.GenericAlias,
        type(csv.get_dialect("excel")),
    ),
)
# They have no state apart from what they refer to.
_VIEWS = (
    *(types.MappingProxyType, types.MethodWrapperType, property, functools.cached_property),
    *(collections.abc.MappingView, type(csv.writer(io.StringIO()))),
)
_HANDLE_PACKAGES = {*CONNECTION_PACKAGES, "typing", "typing_extensions", "__future__"}
# Their objects look like plain ones, and stand for memory or processes that Python cannot see.
_OPAQUE_PACKAGES = {"ctypes", "multiprocessing", "subprocess"}
_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
_HEAP_TYPE = 1 << 9


class _Plain:
    """An instance of this has nothing but its attributes."""


def _refill(container: Any, state: Any) -> None:
    if isinstance(container, bytearray):
        # An array may be using its memory.
        container[:] = bytes(state)
        return
    if isinstance(container, array.array):
        del container[:]
    else:
        container.clear()
    if isinstance(container, dict):
        for key, value in state.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(state)


def _no_values(things: Any) -> list[Any]:
    """Quick for a long container of numbers."""
    if all(kind_of_class(cls) is VALUE for cls in set(map(type, things))):
        return []
    return [each for each in things if kind_of_class(type(each)) is not VALUE]


def _hidden_in_container(container: Any) -> Children:
    held = list(attribute_dict(container))
    if isinstance(container, collections.defaultdict):
        held.append((".default_factory", container.default_factory))
    if isinstance(container, dict) and len(container) <= _MOST_ELEMENTS:
        held += [(f"<key {at}>", key) for at, key in enumerate(_no_values(container))]
    if attributes.slots_of(type(container)):
        held += referents(container)
    return [*held, (".__class__", type(container))]


def _hidden_in_tuple(items: Any) -> Children:
    later = [(f"<{at}>", each) for at, each in enumerate(_no_values(items[_MOST_ELEMENTS:]))]
    return [*later, *attribute_dict(items)]


def _hidden_in_array(values: Any) -> Children:
    return [] if isinstance(values, np.memmap) else attribute_dict(values)


def _write_array(values: Any, state: Any) -> None:
    values[...] = state


def _read_reduced(thing: Any) -> Any:
    """An iterator that is used up has no state."""
    return next(iter(thing.__reduce_ex__(5)[2:]), None)


def _write_reduced(thing: Any, state: Any) -> None:
    collections.deque(thing, 0) if state is None else thing.__setstate__(state)


def _is_rebuilt_from_state(thing: Any) -> bool:
    """Whether pickle would make an empty object of its class, and then give it its state."""
    try:
        maker, _, state, *rest = thing.__reduce_ex__(5)
    except Exception:
        return False
    is_empty = maker in (copyreg.__newobj__, copyreg._reconstructor, iter)  # type: ignore[attr-defined]
    return is_empty and state is not None and not any(rest) and hasattr(thing, "__setstate__")


def _read_generator(generator: Any) -> str:
    """Only one that has not begun, or has ended, can be seen to stay the same."""
    if (state := inspect.getgeneratorstate(generator)) not in ("GEN_CREATED", "GEN_CLOSED"):
        raise UnsavableError("it is a generator that has begun, which Python cannot copy")
    return state


def _bind(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


def _reduce_method(bound: Any) -> Any:
    """Pickle would look for it among the owner's attributes, which may not be there yet."""
    own = inspect.getattr_static(type(bound.__self__), getattr(bound, "__name__", ""), None)
    is_usual = own is bound.__func__ or isinstance(bound.__self__, type)
    return NotImplemented if is_usual else (_bind, (bound.__func__, bound.__self__))


def _count_arguments(count: Any) -> tuple[Any, ...]:
    texts = re.findall(r"[^(, )]+", repr(count))[1:]
    return tuple(int(text) if text.lstrip("-").isdecimal() else float(text) for text in texts)


def _write_count(count: Any, arguments: tuple[Any, ...]) -> None:
    now, step, *_ = *_count_arguments(count), 1
    steps = round((arguments[0] - now) / step) if step else 0
    collections.deque(itertools.islice(count, max(steps, 0)), 0)
    if _count_arguments(count) != arguments:
        raise UnsavableError(f"{count} does not come to {arguments[0]}")


def _read_thread_local(local: Any) -> dict[str, Any]:
    tables = [it for it in gc.get_referents(local) if type(it) is dict]
    of_threads = [it for table in tables for it in table.values() if type(it) is dict]
    if any(each for each in of_threads if each is not local.__dict__):
        raise UnsavableError("another thread has values in it")
    return dict(local.__dict__)


def _write_thread_local(local: Any, state: dict[str, Any]) -> None:
    _refill(local.__dict__, state)


def _read_context_variable(variable: Any) -> dict[str, Any]:
    try:
        return {"value": variable.get()}
    except LookupError:
        return {}


def _write_lock(lock: Any, is_locked: bool) -> None:
    if lock.locked() != is_locked:
        lock.acquire() if is_locked else lock.release()


def _new_lock(is_locked: bool) -> Any:
    _write_lock(lock := threading.Lock(), is_locked)
    return lock


def _target_of(proxy: Any) -> Any:
    with contextlib.suppress(ReferenceError):
        return getattr(proxy.__sizeof__, "__self__", None)
    return None


def _read_queue(waiting: Any) -> list[Any]:
    items = [waiting.get() for _ in range(waiting.qsize())]
    _write_queue(waiting, items)
    return items


def _write_queue(waiting: Any, items: list[Any]) -> None:
    while not waiting.empty():
        waiting.get()
    for item in items:
        waiting.put(item)


def _adopt_folder(name: str) -> Any:
    """`scratch.py` has made the folder again."""
    folder = tempfile.TemporaryDirectory()
    folder.cleanup()
    folder.name = name
    folder._finalizer = weakref.finalize(folder, folder._rmtree, name, True)  # type: ignore[attr-defined]
    return folder


def _generator(read: Any, write: Any, children: Any = lambda _: ()) -> Kind:
    return Kind(children, read, write, hidden=attribute_dict)


OPAQUE = Kind(read=lambda thing: thing, is_bulky=True, hidden=referents)
TUPLE = Kind(lambda items: by_key(enumerate(items[:_MOST_ELEMENTS])), hidden=_hidden_in_tuple)
DICT = Kind(
    lambda items: [*by_key(items.items()), *attribute_dict(items)],
    dict,
    _refill,
    hidden=_hidden_in_container,
)
_LIST = Kind(
    lambda items: [*by_key(enumerate(items)), *attribute_dict(items)],
    list,
    _refill,
    hidden=_hidden_in_container,
)
_LONG_DICT = Kind(read=dict, write=_refill, is_bulky=True, hidden=_hidden_in_container)
_LONG_LIST = Kind(read=list, write=_refill, is_bulky=True, hidden=_hidden_in_container)
_ARRAY = Kind(read=Copy, write=_write_array, is_bulky=True, hidden=_hidden_in_array)
_REDUCED = Kind(read=_read_reduced, write=_write_reduced, is_bulky=True)
_ITERATOR = Kind(read=_read_reduced, write=_write_reduced, is_bulky=True, hidden=referents)
# A function that a library has wrapped in an object.
_WRAPPER = Kind(hidden=lambda wrapper: [("", getattr(wrapper, "__wrapped__", None))])
# An object of the app's own class, which has added attributes to a library's handle.
_OWN_HANDLE = Kind(hidden=attribute_dict)
_ENUM = Kind(hidden=lambda members: [(f".{it.name}", vars(it)) for it in members])
_BY_CLASS: dict[Any, Kind] = {
    types.FunctionType: FUNCTION,
    types.MethodType: Kind(
        lambda bound: [(".__self__", bound.__self__), ("", bound.__func__)], reduce=_reduce_method
    ),
    types.BuiltinMethodType: Kind(lambda bound: [(".__self__", bound.__self__)]),
    types.CellType: CELL,
    (staticmethod, classmethod): Kind(lambda wrapper: [("", wrapper.__func__)]),
    functools.partial: Kind(
        lambda it: [("", it.func), (".args", it.args), (".keywords", it.keywords)],
        hidden=attribute_dict,
    ),
    StandIn: Kind(lambda stand_in: [("", stand_in._original)]),
    Locals: LOCALS,
    types.GeneratorType: Kind(read=_read_generator, is_bulky=True),
    type(csv.reader([])): streams.CSV_READER,
    _HANDLES: HANDLE,
    _VALUES: VALUE,
    tuple: TUPLE,
    random.Random: _generator(lambda own: own.getstate(), lambda own, state: own.setstate(state)),
    np.random.Generator: Kind(lambda generator: [(".bit_generator", generator.bit_generator)]),
    np.random.BitGenerator: _generator(
        lambda bits: bits.state,
        lambda bits, state: setattr(bits, "state", state),
        lambda bits: [(".seed_seq", bits._seed_seq)],
    ),
    np.random.SeedSequence: _generator(
        lambda seeds: seeds.state, lambda seeds, state: seeds.__init__(**state)
    ),
    np.random.RandomState: Kind(
        read=lambda own: own.get_state(legacy=False),
        write=lambda own, state: own.set_state(state),
        hidden=lambda own: [("._bit_generator", own._bit_generator)],
    ),
    itertools.count: Kind(
        read=_count_arguments,
        write=_write_count,
        reduce=lambda count: (itertools.count, _count_arguments(count)),
    ),
    threading.local: Kind(
        attributes.dotted(lambda local: local.__dict__),
        _read_thread_local,
        _write_thread_local,
        reduce=lambda it: (type(it), (), _read_thread_local(it), None, None, _write_thread_local),
    ),
    contextvars.ContextVar: Kind(
        attributes.dotted(_read_context_variable),
        _read_context_variable,
        lambda variable, state: state and variable.set(state["value"]),
    ),
    _thread.LockType: Kind(
        read=lambda lock: lock.locked(),
        write=_write_lock,
        reduce=lambda lock: (_new_lock, (lock.locked(),)),
    ),
    type(threading.RLock()): Kind(reduce=lambda _: (threading.RLock, ())),
    threading.Condition: Kind(reduce=lambda condition: (threading.Condition, (condition._lock,))),
    weakref.ref: Kind(
        hidden=lambda ref: [("()", ref())],
        reduce=lambda ref: (weakref.ref, (ref(),)) if type(ref) is weakref.ref else NotImplemented,
    ),
    weakref.ProxyTypes: Kind(
        hidden=lambda proxy: [("", _target_of(proxy))],
        reduce=lambda proxy: (weakref.proxy, (_target_of(proxy),)),
    ),
    queue.SimpleQueue: Kind(
        lambda waiting: by_key(enumerate(_read_queue(waiting))),
        _read_queue,
        _write_queue,
        reduce=lambda it: (queue.SimpleQueue, (), _read_queue(it), None, None, _write_queue),
    ),
    tempfile.TemporaryDirectory: Kind(reduce=lambda folder: (_adopt_folder, (folder.name,))),
    tempfile._TemporaryFileWrapper: Kind(hidden=lambda wrapper: [(".file", wrapper.file)]),
    tempfile.SpooledTemporaryFile: INSTANCE,
    concurrent.futures.ProcessPoolExecutor: OPAQUE,
}


@cached
def kind_of_class(cls: Any) -> Kind | None:
    """`None` if the class alone does not tell."""
    for classes, kind in _BY_CLASS.items():
        if issubclass(cls, classes):
            return kind
    if adapted := adapters.kind_of_class(cls):
        return adapted
    names, package = names_of(cls), package_of(cls)
    # The app may keep its grid in a class of its own, and its state beside it.
    is_grid = "flwr.Grid" in names and package in ("flwr", RUNNER_PACKAGE)
    # A class of the app's may derive from `typing.Generic`, or from a handle.
    if is_grid or package in _HANDLE_PACKAGES or "logging.Logger" in names:
        return HANDLE
    if package in _OPAQUE_PACKAGES:
        return OPAQUE
    is_view = issubclass(cls, _VIEWS) and package in ("builtins", "functools", "_csv")
    return Kind(hidden=referents) if is_view else None


class Kinds:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._is_all_attributes = cached(self._has_only_attributes)
        # Of a library's module, class or handle, to which the app may have given attributes.
        self.patched = Kind(
            read=self._read_patches,
            write=NAMESPACE.write,
            hidden=attributes.dotted(self._read_patches),
        )

    def _read_patches(self, thing: Any) -> dict[str, Any]:
        own = vars(thing) if type(thing).__dictoffset__ else {}
        return {name: own[name] for name in self.sources.assigned if name in own}

    def _is_looked_into(self, code: Any) -> bool:
        return self.sources.has_defined(code) or self.sources.is_watched(code.__module__)

    def of(self, thing: Any) -> Kind:
        cls: Any = type(thing)
        if kind := kind_of_class(cls):
            if kind is not HANDLE:
                return kind
            return _OWN_HANDLE if self.sources.has_defined(cls) else self.patched
        if issubclass(cls, types.ModuleType):
            # The walk comes to the app's registered modules last, by their names.
            is_registered = sys.modules.get(vars(thing).get("__name__", "")) is thing
            return NAMESPACE if self.sources.is_own(thing) and not is_registered else self.patched
        if issubclass(cls, type):
            if issubclass(thing, enum.Enum) and self.sources.has_defined(thing):
                return _ENUM
            has_variables = not issubclass(thing, (enum.Enum, tuple))
            return NAMESPACE if has_variables and self._is_looked_into(thing) else self.patched
        if cls is caches.CACHE_WRAPPER:
            is_own = self._is_looked_into(thing) or not attributes.has_global_name(thing)
            return caches.kind_of(thing) if is_own else HANDLE
        if issubclass(cls, io.IOBase):
            return _OWN_HANDLE if self._is_own_stream(cls) else streams.kind_of(thing)
        if issubclass(cls, np.ndarray):
            is_mapped = isinstance(thing, np.memmap) and thing.mode == "r"
            return _ARRAY if thing.flags.writeable else HANDLE if is_mapped else OPAQUE
        if issubclass(cls, dict):
            return DICT if len(thing) <= _MOST_ELEMENTS else _LONG_DICT
        if issubclass(cls, (list, collections.deque)):
            return _LIST if len(thing) <= _MOST_ELEMENTS else _LONG_LIST
        if issubclass(cls, (set, bytearray, array.array)):
            return _LONG_LIST
        if self._is_all_attributes(cls):
            return INSTANCE
        if _is_rebuilt_from_state(thing):
            return _ITERATOR if package_of(cls) == "builtins" else _REDUCED
        return _WRAPPER if callable(thing) and hasattr(thing, "__name__") else OPAQUE

    def _is_own_stream(self, cls: type) -> bool:
        """Such as one that copies the app's output to a file."""
        return self.sources.has_defined(cls) and not issubclass(cls, (io.BytesIO, io.StringIO))

    def _has_only_attributes(self, cls: type) -> bool:
        bases = cls.__mro__[:-1]
        room = _Plain.__basicsize__ + 8 * len(attributes.slots_of(cls))
        if cls is types.SimpleNamespace:
            return True
        if cls.__basicsize__ > room or not all(base.__flags__ & _HEAP_TYPE for base in bases):
            return False
        hooking = [base for base in bases if any(hook in vars(base) for hook in _HOOKS)]
        is_known = names_of(cls) & {"torch.Module", "torch.Optimizer"}
        # A library that has its own way of pickling is taken at its word, where it can be undone.
        return (
            bool(is_known)
            or not hasattr(cls, "__setstate__")
            or all(map(self.sources.has_defined, hooking))
        )

    def reduce(self, thing: Any) -> Any:
        """For an object that is copied into a checkpoint."""
        cls = type(thing)
        kind = kind_of_class(cls) or (self.of(thing) if issubclass(cls, io.IOBase) else None)
        if kind and kind.reduce:
            return kind.reduce(thing)
        # The app's own `__getstate__` may leave something out, and its `__getattr__` may not work
        # on the empty object that pickle would ask for `__setstate__`.
        if not kind and self.sources.has_defined(cls) and self.of(thing) is INSTANCE:
            state = attributes.read_attributes(thing)
            return object.__new__, (cls,), state, None, None, attributes.write_attributes
        return NotImplemented
