"""The kinds of objects that Python's standard library and NumPy's generators make."""

from __future__ import annotations

import _thread
import collections
import collections.abc
import concurrent.futures
import contextlib
import contextvars
import csv
import datetime
import decimal
import enum
import fractions
import functools
import gc
import inspect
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
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np

from ...app import timekeeping
from ...channel import locks
from ...compat.wrapping import StandIn
from . import attributes, streams
from .attributes import CELL, FUNCTION, INSTANCE
from .call_stack import LOCALS, Locals
from .kind import (
    HANDLE,
    VALUE,
    Kind,
    UnsavableError,
    attribute_dict,
    by_key,
    referents,
)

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


def read_random(generator: random.Random | np.random.BitGenerator) -> Any:
    return generator.getstate() if isinstance(generator, random.Random) else generator.state


def write_random(generator: random.Random | np.random.BitGenerator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.state = state


def _read_generator(generator: types.GeneratorType[object, object, object]) -> str:
    """Only one that has not begun, or has ended, can be seen to stay the same."""
    if (state := inspect.getgeneratorstate(generator)) not in ("GEN_CREATED", "GEN_CLOSED"):
        raise UnsavableError("it is a generator that has begun, which Python cannot copy")
    return state


def _bind(function: Callable[..., object], owner: object) -> types.MethodType:
    return types.MethodType(function, owner)


def _reduce_method(bound: types.MethodType) -> object:
    """Pickle would look for it among the owner's attributes, which may not be there yet."""
    own = inspect.getattr_static(type(bound.__self__), getattr(bound, "__name__", ""), None)
    is_usual = own is bound.__func__ or isinstance(bound.__self__, type)
    return NotImplemented if is_usual else (_bind, (bound.__func__, bound.__self__))


def _count_arguments(count: itertools.count[float]) -> tuple[float, ...]:
    texts = re.findall(r"[^(, )]+", repr(count))[1:]
    return tuple(int(text) if text.lstrip("-").isdecimal() else float(text) for text in texts)


def _write_count(count: itertools.count[float], arguments: tuple[float, ...]) -> None:
    now, step, *_ = *_count_arguments(count), 1
    steps = round((arguments[0] - now) / step) if step else 0
    collections.deque(itertools.islice(count, max(steps, 0)), 0)
    if _count_arguments(count) != arguments:
        raise UnsavableError(f"{count} does not come to {arguments[0]}")


def _read_thread_local(local: threading.local) -> dict[str, object]:
    tables = [it for it in gc.get_referents(local) if type(it) is dict]
    of_threads = [it for table in tables for it in table.values() if type(it) is dict]
    if any(each for each in of_threads if each is not local.__dict__):
        raise UnsavableError("another thread has values in it")
    return dict(local.__dict__)


def _write_thread_local(local: threading.local, state: dict[str, object]) -> None:
    local.__dict__.clear()
    local.__dict__.update(state)


def _read_context_variable(variable: contextvars.ContextVar[object]) -> dict[str, object]:
    try:
        return {"value": variable.get()}
    except LookupError:
        return {}


def _write_lock(lock: _thread.LockType, is_locked: bool) -> None:
    if lock.locked() != is_locked:
        lock.acquire() if is_locked else lock.release()


def _new_lock(is_locked: bool) -> _thread.LockType:
    _write_lock(lock := threading.Lock(), is_locked)
    return lock


def _new_simulated_lock(is_locked: bool | None) -> Any:
    """`None` stands for a reentrant one."""
    clock: Any = timekeeping.keeper
    lock: Any = locks.reentrant(clock) if is_locked is None else locks.SimulatedLock(clock)
    if is_locked:
        lock.acquire()
    return lock


def _target_of(proxy: object) -> object:
    with contextlib.suppress(ReferenceError):
        return getattr(proxy.__sizeof__, "__self__", None)
    return None


def _read_queue(waiting: queue.SimpleQueue[object]) -> list[object]:
    items = [waiting.get() for _ in range(waiting.qsize())]
    _write_queue(waiting, items)
    return items


def _write_queue(waiting: queue.SimpleQueue[object], items: list[object]) -> None:
    while not waiting.empty():
        waiting.get()
    for item in items:
        waiting.put(item)


def _adopt_folder(name: str) -> tempfile.TemporaryDirectory[str]:
    """`scratch.py` has made the folder again."""
    folder = tempfile.TemporaryDirectory()
    folder.cleanup()
    folder.name = name
    folder._finalizer = weakref.finalize(folder, folder._rmtree, name, True)  # type: ignore[attr-defined]
    return folder


def _generator(read: Any, write: Any, children: Any = lambda _: ()) -> Kind:
    return Kind(children, read, write, hidden=attribute_dict)


OPAQUE = Kind(read=lambda thing: thing, is_bulky=True, hidden=referents)
BY_CLASS: dict[Any, Kind] = {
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
    random.Random: _generator(read_random, write_random),
    np.random.Generator: Kind(lambda generator: [(".bit_generator", generator.bit_generator)]),
    np.random.BitGenerator: _generator(
        read_random, write_random, lambda bits: [(".seed_seq", bits._seed_seq)]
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
    locks.SimulatedLock: Kind(
        read=lambda lock: lock.locked(),
        write=_write_lock,
        reduce=lambda lock: (_new_simulated_lock, (lock.locked(),)),
    ),
    locks.Reentrant: Kind(reduce=lambda _: (_new_simulated_lock, (None,))),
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
