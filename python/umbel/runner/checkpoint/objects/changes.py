"""Decides which of the named objects a checkpoint saves, and notices those that it cannot."""

from __future__ import annotations

import collections.abc
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...app.sources import file_of, is_standard
from . import sets
from .adapters import TENSOR, read_moved_tensor
from .anchors import Anchor, Anchors
from .attributes import NAMESPACE
from .by_class import kind_of_class
from .kind import HANDLE, UnsavableError, package_of
from .kinds import Kinds
from .pickling import Pickler, Sink, storage_key
from .references import is_client

# So much of the bulky objects is saved even if it has not changed, since an app may make it
# differently each time. The rest, such as a data set, is only compared.
_UNCHANGED_BYTES = 16 << 20
# A long container takes far longer to save than an array of its size.
_UNCHANGED_CONTAINER_BYTES = 1 << 20
_MACHINERY_PACKAGES = {"builtins", "_abc", "ctypes", "_ctypes", "multiprocessing", "_ssl"}
# Nothing depends on which of two equal such objects it has.
_REPLACEABLE = (functools.partial, types.BuiltinMethodType, types.MethodWrapperType)

# A size and a checksum.
Fingerprint = tuple[int, int]


def refusal(anchor: Anchor, error: object) -> UnsavableError:
    name = anchor.path.replace("'s ", ".").rstrip("'")
    return UnsavableError(f"{name:.200} cannot be saved: {error}")


def read(anchor: Anchor) -> Any:
    assert anchor.kind.read
    try:
        return anchor.kind.read(anchor.thing)
    except Exception as error:
        raise refusal(anchor, error) from None


def _place_of(tensor: Any) -> Any:
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _is_machinery(thing: object) -> bool:
    """Whether an opaque object in a library is its link to compiled code, and no data.

    One of Python's own library, such as a compressor or a running hash, is data.
    """
    if isinstance(thing, collections.abc.Iterator):
        return False
    module = sys.modules.get(package := package_of(type(thing)))
    is_pythons = module is not None and (not file_of(module) or is_standard(file_of(module)))
    return package in _MACHINERY_PACKAGES or not is_pythons


def _is_replaceable(anchor: Anchor | None) -> bool:
    if not anchor:
        return False
    is_standard = type(anchor.thing).__module__ in ("builtins", "itertools")
    is_iterator = is_standard and isinstance(anchor.thing, collections.abc.Iterator)
    is_copyable = is_iterator or isinstance(anchor.thing, _REPLACEABLE)
    return is_copyable and all(map(_is_replaceable, anchor.pins))


class Changes:
    def __init__(self, anchors: Anchors, kinds: Kinds) -> None:
        self._anchors, self._kinds = anchors, kinds
        self._saved: list[Anchor] = []
        # Of the objects that are not saved for as long as they stay the same.
        self.unchanged: dict[str, Fingerprint] = {}
        self._watched: list[tuple[Anchor, Any]] = []
        self._replaced: set[int] = set()
        self._room = _UNCHANGED_BYTES
        # Each tensor's place at the start. Its memory is held so that no other gets its address.
        self._places: dict[Anchor, tuple[Any, Any]] = {}
        self._arrays: list[Any] = []
        self._set_histories: dict[Anchor, object] = {}

    def look_at(self, anchor: Anchor) -> None:
        """For each object with a state, before any round has used it."""
        if not anchor.kind.is_bulky:
            if anchor.is_watched:
                self._watched.append((anchor, read(anchor)))
            else:
                self._saved.append(anchor)
            return
        try:
            fingerprint = self._fingerprint(anchor)
        except UnsavableError:
            if anchor.is_watched and _is_machinery(anchor.thing):
                return
            raise
        if anchor.kind is TENSOR:
            self._places[anchor] = _place_of(anchor.thing), anchor.thing.untyped_storage()
        elif isinstance(anchor.thing, np.ndarray):
            self._arrays.append(anchor.thing)
        elif isinstance(anchor.thing, set):
            self._set_histories[anchor] = sets.history_of(anchor.thing)
        is_container = isinstance(anchor.thing, collections.abc.Container) and not hasattr(
            anchor.thing, "shape"
        )
        room = min(self._room, _UNCHANGED_CONTAINER_BYTES) if is_container else self._room
        if anchor.is_watched or not anchor.kind.write or fingerprint[0] > room:
            self.unchanged[anchor.path] = fingerprint
        else:
            self._saved.append(anchor)
            self._room -= fingerprint[0]

    def _fingerprint(self, anchor: Anchor) -> Fingerprint:
        def reduce(thing: object) -> object:
            if thing is anchor.thing:
                return NotImplemented
            if other := self._anchors.by_id.get(id(thing)):
                return str, (other.path,)
            is_local = isinstance(thing, type) and "<" in thing.__qualname__
            if is_local or kind_of_class(type(thing)) is HANDLE or is_client(thing):
                return str, ("handle",)
            return self._kinds.reduce(thing)

        sink, state = Sink(has_checksum=True), read(anchor)
        try:
            Pickler(sink, {}, reduce).dump(state)
        except Exception as error:
            raise refusal(anchor, error) from None
        return sink.size, sink.checksum

    def made_differently(self, earlier: dict[str, Fingerprint]) -> list[Anchor]:
        """Of the app's objects that an earlier attempt has not saved."""
        paths = [path for path, it in earlier.items() if self.unchanged.get(path, it) != it]
        return [it for path in paths if not (it := self._anchors.by_path[path]).is_watched]

    def save_from_now_on(self, anchor: Anchor) -> None:
        if self.unchanged.pop(anchor.path, None):
            self._saved.append(anchor)

    def _replace(self, anchor: Anchor | None) -> None:
        """Whatever holds it gets a copy."""
        if anchor and self._anchors.by_id.pop(id(anchor.thing), None):
            self._replaced.add(id(anchor.thing))
            self.unchanged.pop(anchor.path, None)
            self._saved = [each for each in self._saved if each is not anchor]
            for holder in anchor.pins:
                self._replace(holder)

    def _has_moved(self, anchor: Anchor) -> bool:
        return anchor in self._places and self._places[anchor][0] != _place_of(anchor.thing)

    def _has_changed(self, anchor: Anchor) -> bool:
        history = self._set_histories.get(anchor)
        if history and history != sets.history_of(anchor.thing):
            return True
        return self._has_moved(anchor) or self._fingerprint(anchor) != self.unchanged[anchor.path]

    def notice(self) -> None:
        """An object that has changed is saved from then on."""
        anchors = [self._anchors.by_path[path] for path in self.unchanged]
        for anchor in [it for it in anchors if self._has_changed(it)]:
            if anchor.kind.write:
                self.save_from_now_on(anchor)
            elif _is_replaceable(anchor):
                self._replace(anchor)
            else:
                kind = type(anchor.thing).__name__
                raise refusal(anchor, f"it changes, and a {kind} cannot be restored in place")

    def states(self) -> Iterator[tuple[Anchor, Any]]:
        for anchor in self._saved:
            yield (
                anchor,
                read_moved_tensor(anchor.thing) if self._has_moved(anchor) else read(anchor),
            )
        for anchor, before in self._watched:
            state = read(anchor)
            if anchor.kind is NAMESPACE:
                state = {
                    k: it for k, it in state.items() if not self._is(it, before.get(k, before))
                }
                before = {}
            if not self._has_same_objects(state, before):
                yield anchor, state

    def _is(self, thing: object, other: object) -> bool:
        """A holder of what has been replaced must get the copy."""
        parts = thing if type(thing) is tuple and self._replaced else [thing]
        return thing is other and self._replaced.isdisjoint(map(id, parts))

    def _has_same_objects(self, state: object, other: object) -> bool:
        if type(state) is dict and type(other) is dict:
            state, other = [*state, *state.values()], [*other, *other.values()]
        if type(state) is list and type(other) is list:
            return len(state) == len(other) and all(map(self._is, state, other))
        return state is other

    def owners(self) -> list[Any]:
        """The arrays and tensors whose memory the new process makes by itself."""
        return self._arrays + [it.thing for it in self._places if not self._has_moved(it)]
