"""Decides an object's kind. One that nothing here knows is opaque, and is never skipped."""

from __future__ import annotations

import array
import collections
import collections.abc
import copyreg
import enum
import io
import sys
import types
from typing import Any

import numpy as np

from ...app.sources import Sources
from . import attributes, caches, streams
from .attributes import INSTANCE, NAMESPACE
from .by_class import MOST_ELEMENTS, kind_of_class
from .containers import ARRAY, DICT, LIST, LONG_DICT, LONG_LIST
from .kind import (
    HANDLE,
    Kind,
    attribute_dict,
    cached,
    names_of,
    package_of,
    referents,
)
from .standard import OPAQUE

_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
_HEAP_TYPE = 1 << 9


class _Plain:
    """An instance of this has nothing but its attributes."""


def _read_reduced(thing: object) -> Any:
    """An iterator that is used up has no state."""
    return next(iter(thing.__reduce_ex__(5)[2:]), None)


def _write_reduced(thing: Any, state: object) -> None:
    collections.deque(thing, 0) if state is None else thing.__setstate__(state)


def _is_rebuilt_from_state(thing: Any) -> bool:
    """Whether pickle would make an empty object of its class, and then give it its state."""
    try:
        maker, _, state, *rest = thing.__reduce_ex__(5)
    except Exception:
        return False
    is_empty = maker in (copyreg.__newobj__, copyreg._reconstructor, iter)  # type: ignore[attr-defined]
    return is_empty and state is not None and not any(rest) and hasattr(thing, "__setstate__")


_REDUCED = Kind(read=_read_reduced, write=_write_reduced, is_bulky=True)
_ITERATOR = Kind(read=_read_reduced, write=_write_reduced, is_bulky=True, hidden=referents)
# A function that a library has wrapped in an object.
_WRAPPER = Kind(hidden=lambda wrapper: [("", getattr(wrapper, "__wrapped__", None))])
# An object of the app's own class, which has added attributes to a library's handle.
_OWN_HANDLE = Kind(hidden=attribute_dict)
_ENUM = Kind(hidden=lambda members: [(f".{it.name}", vars(it)) for it in members])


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

    def _read_patches(self, thing: object) -> dict[str, Any]:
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
            return ARRAY if thing.flags.writeable else HANDLE if is_mapped else OPAQUE
        if issubclass(cls, dict):
            return DICT if len(thing) <= MOST_ELEMENTS else LONG_DICT
        if issubclass(cls, (list, collections.deque)):
            return LIST if len(thing) <= MOST_ELEMENTS else LONG_LIST
        if issubclass(cls, (set, bytearray, array.array)):
            return LONG_LIST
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

    def reduce(self, thing: object) -> object:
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
