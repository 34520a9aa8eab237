"""Pickles all that a ServerApp has computed, and puts it back into a new process."""

from __future__ import annotations

import collections.abc
import importlib
import io
import os
import pickle
import random
import sys
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import numpy as np

from . import flower, kinds
from .anchors import Anchor, Anchors, UnsavableError
from .kinds import Kinds
from .pickling import Pickler, Sink, storage_key

# So much of the bulky objects is saved even if it has not changed, since an app that is not seeded
# makes it differently each time. The rest, such as a data set, is only compared.
_UNCHANGED_BYTES = 16 << 20

_PLAIN = frozenset([int, float, bool, bytes, type(None)])

# A size and a checksum.
Fingerprint = tuple[int, int]


class _AsAtStart(NamedTuple):
    """A text, a flag or the attempt's number that the app has not changed.

    The new process's own is kept. It may be a temporary folder, or say whether this is a first try.
    """

    value: object


class Loaded(NamedTuple):
    extra: Any
    # The names of unsaved objects that are not what they were.
    differing: list[str]
    # The names of texts and flags that this attempt has set otherwise.
    set_anew: list[str]


def _is_client(thing: Any) -> bool:
    return "flwr.ClientProxy" in kinds.names_of(type(thing))


def _generators() -> dict[str, Any]:
    states = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state_all()
    return states


def _set_generators(states: dict[str, Any]) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy"])
    if "torch" in states:
        torch = importlib.import_module("torch")
        torch.set_rng_state(states["torch"])
        for device, state in enumerate(states.get("cuda", [])[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(state, device)


class Snapshots:
    """Made when a training begins. `folders` are the run's own, which each attempt has anew."""

    def __init__(
        self,
        roots: dict[str, Any],
        app_kinds: Kinds,
        folders: list[str],
        find_client: Callable[[str], Any],
    ) -> None:
        self._anchors = Anchors(roots, app_kinds)
        self._folders = folders
        self._find_client = find_client
        self._settings: dict[str, dict[Any, Any]] = {}
        self._attempt = os.environ.get("UMBEL_ATTEMPT")
        # Of the objects that are not saved for as long as they stay the same.
        self._at_start: dict[str, Fingerprint] = {}
        self._saved: list[Anchor] = []
        self._room = _UNCHANGED_BYTES
        # Each tensor with its memory, which is held so that no other gets its address.
        self._storages: dict[Any, tuple[Any, Any]] = {}
        self._cache_misses = self._count_cache_misses()
        for anchor in self._anchors.by_path.values():
            if anchor.kind.read:
                self._look_at(anchor)

    def _look_at(self, anchor: Anchor) -> None:
        if not anchor.kind.is_bulky:
            self._saved.append(anchor)
            if type(state := self._read(anchor)) is dict:
                settings = {key: it for key, it in state.items() if self._is_setting(it)}
                self._settings[anchor.path] = settings
            return
        try:
            fingerprint = self._fingerprint(anchor)
        except Exception as error:
            if anchor.is_held or isinstance(anchor.thing, collections.abc.Iterator):
                raise self._refusal(anchor, error) from None
            return
        if anchor.kind is kinds.TENSOR:
            tensor = anchor.thing
            self._storages[storage_key(tensor)] = tensor, tensor.untyped_storage()
        if anchor.kind is kinds.OPAQUE or fingerprint[0] > self._room:
            self._at_start[anchor.path] = fingerprint
        else:
            self._saved.append(anchor)
            self._room -= fingerprint[0]

    def _count_cache_misses(self) -> dict[str, int]:
        caches = [it for it in self._anchors.by_path.values() if it.kind is kinds.CACHED_FUNCTION]
        return {it.path: it.thing.cache_info().misses for it in caches}

    def _filled_caches(self) -> list[str]:
        """Nothing can be put into an `lru_cache`, so the new process computes its objects anew."""
        now, anchors = self._count_cache_misses(), self._anchors
        filled = [path for path, misses in now.items() if misses != self._cache_misses[path]]
        return [
            f"the cache of {path}"
            for path in filled
            for _, value in kinds.CACHED_FUNCTION.children(anchors.by_path[path].thing)
            if id(value) not in anchors.by_id
            and kinds.kind_of_class(type(value)) is not kinds.VALUE
        ]

    def _is_setting(self, value: Any) -> bool:
        is_attempt = type(value) is int and 0 < value < 2**32 and str(value) == self._attempt
        return is_attempt or isinstance(value, (str, PurePath, bool))

    @staticmethod
    def _read(anchor: Anchor) -> Any:
        assert anchor.kind.read
        return anchor.kind.read(anchor.thing)

    @staticmethod
    def _refusal(anchor: Anchor, error: object) -> UnsavableError:
        return UnsavableError(f"{anchor.path:.200} cannot be saved: {error}")

    def _fingerprint(self, anchor: Anchor) -> Fingerprint:
        def stand_in(thing: Any) -> str | None:
            if thing is anchor.thing:
                return None
            if other := self._anchors.by_id.get(id(thing)):
                return other.path
            is_local = isinstance(thing, (types.FunctionType, type)) and "<" in thing.__qualname__
            is_handle = kinds.kind_of_class(type(thing)) is kinds.HANDLE
            return "handle" if is_local or is_handle or _is_client(thing) else None

        sink = Sink(has_checksum=True)
        Pickler(sink, {}, stand_in).dump(self._read(anchor))
        return sink.size, sink.checksum

    def _refer(self, thing: Any) -> Any:
        """What stands in the pickle for an object that is not copied into it."""
        if type(thing) in _PLAIN:
            return None
        if anchor := self._anchors.by_id.get(id(thing)):
            return pickle.dumps(("anchor", anchor.path, type(thing).__qualname__))
        if type(thing) is str or isinstance(thing, PurePath):
            for place, folder in enumerate(self._folders):
                if folder in str(thing):
                    return pickle.dumps(("path", type(thing), place, str(thing).split(folder)))
        elif _is_client(thing):
            return pickle.dumps(("client", thing.cid))
        elif isinstance(thing, io.IOBase) and thing.closed:
            return pickle.dumps(("closed",))
        elif kinds.kind_of_class(type(thing)) is kinds.HANDLE and not self._has_name(thing):
            raise pickle.PicklingError(f"it holds a {type(thing).__name__} that a round has made")
        return None

    @staticmethod
    def _has_name(handle: Any) -> bool:
        """Whether pickle finds it again by its name."""
        is_type = (
            isinstance(handle, (type, types.GenericAlias)) or type(handle).__module__ == "typing"
        )
        is_logger = "logging.Logger" in kinds.names_of(type(handle))
        return is_type or is_logger or isinstance(handle, np.ufunc)

    def _resolve(self, reference: bytes) -> Any:
        kind, *details = pickle.loads(reference)
        if kind == "anchor":
            anchor = self._anchors.by_path.get(details[0])
            if not anchor or type(anchor.thing).__qualname__ != details[1]:
                raise UnsavableError(f"the app has not made the {details[1]} {details[0]} again")
            return anchor.thing
        if kind == "path":
            cls, place, parts = details
            return cls(self._folders[place].join(parts))
        if kind == "client":
            return self._find_client(details[0])
        (closed := io.StringIO()).close()
        return closed

    def _state_of(self, anchor: Anchor) -> Any:
        state = self._read(anchor)
        for key, value in self._settings.get(anchor.path, {}).items():
            if state.get(key) is value:
                state[key] = _AsAtStart(value)
        return state

    def _note_changes(self) -> None:
        """An object that has changed is saved from then on."""
        for path, at_start in list(self._at_start.items()):
            anchor = self._anchors.by_path[path]
            if self._fingerprint(anchor) == at_start:
                continue
            del self._at_start[path]
            if anchor.kind is not kinds.OPAQUE:
                self._saved.append(anchor)
            elif type(anchor.thing).__module__ == "itertools":
                # Whatever holds it gets a copy.
                del self._anchors.by_id[id(anchor.thing)]
            else:
                kind = type(anchor.thing).__name__
                raise self._refusal(anchor, f"it changes, and a {kind} cannot be restored in place")

    def dump(self, file: Any, extra: Any) -> None:
        """`extra` is saved along with the app's own state."""
        self._note_changes()
        late = self._anchors.own_modules().keys() - self._anchors.modules.keys()
        late_modules = [Anchor(name, sys.modules[name], kinds.NAMESPACE, False) for name in late]
        # A tensor that has got other memory since the start does not have that in the new process.
        owners = {key: it for key, (it, _) in self._storages.items() if storage_key(it) == key}
        pickler = Pickler(file, owners)
        pickler.persistent_id = self._refer  # type: ignore[method-assign]
        # One by one, so that a failure can be named.
        for anchor in self._saved + late_modules:
            try:
                state = self._state_of(anchor)
                if anchor.path in late:
                    state = {name: it for name, it in state.items() if self._is_data(it)}
                pickler.dump((anchor.thing, state))
            except OSError:
                raise
            except Exception as error:
                raise self._refusal(anchor, error) from None
        pickler.dump(None)
        pickler.dump((extra, _generators(), self._at_start, self._filled_caches()))

    @staticmethod
    def _is_data(thing: Any) -> bool:
        is_code = isinstance(thing, (types.ModuleType, type, types.FunctionType, flower.ClientApp))
        return not is_code and kinds.kind_of_class(type(thing)) is not kinds.HANDLE

    def load(self, file: IO[bytes]) -> Loaded:
        resolve = self._resolve

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: bytes) -> Any:
                return resolve(reference)

        unpickler = Unpickler(file)
        states = list(iter(unpickler.load, None))
        extra, generators, unchanged, caches = unpickler.load()
        set_anew = []
        for thing, state in states:
            anchor = self._anchors.by_id.get(id(thing))
            if anchor and type(state) is dict:
                now = self._read(anchor)
                for key, old in [pair for pair in state.items() if type(pair[1]) is _AsAtStart]:
                    state[key] = now.get(key, old.value)
                    if type(state[key]) is not type(old.value) or state[key] != old.value:
                        set_anew.append(f"{anchor.path}.{key}".removesuffix(".cell_contents"))
            if anchor and self._at_start.pop(anchor.path, None):
                self._saved.append(anchor)
            (anchor.kind if anchor else kinds.NAMESPACE).write(thing, state)
        differing = [
            path
            for path, fingerprint in unchanged.items()
            if self._at_start.get(path, fingerprint) != fingerprint
            and self._anchors.by_path[path].is_held
        ]
        _set_generators(generators)
        return Loaded(extra, differing + sorted(set(caches)), set_anew)
