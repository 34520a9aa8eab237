"""What stands in a checkpoint's pickle for an object that is not copied into it."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Mapping
from pathlib import PurePath
from typing import IO, Any

import numpy as np

from ...app.sources import RUNNER_PACKAGE
from .anchors import Anchors
from .by_class import kind_of_class
from .kind import HANDLE, UnsavableError, names_of

_PLAIN = frozenset([float, bool, type(None)])
# Where a 64-bit process has its small objects. No ordinary number meets one there by chance.
_ADDRESSES = range(1 << 40, 1 << 48, 8)
# They refuse a position beyond their list's end, and the list may be restored after them.
_SEQUENCE_ITERATORS: frozenset[type] = frozenset([type(iter([])), type(reversed([]))])
# A pickle names the module of each class and function that it needs.
_MOVED_SINCE_FORMAT_5 = {
    f"{RUNNER_PACKAGE}.{name}": f"{__package__}.{name}" for name in ("pickling", "snapshot")
}


def is_client(thing: object) -> bool:
    return not {"flwr.GridClientProxy", f"{RUNNER_PACKAGE}.ScriptProxy"}.isdisjoint(
        names_of(type(thing))
    )


def _has_name(handle: object) -> bool:
    """Whether pickle finds it again by its name."""
    is_type = isinstance(handle, (type, types.GenericAlias)) or type(handle).__module__ == "typing"
    return is_type or "logging.Logger" in names_of(type(handle)) or isinstance(handle, np.ufunc)


class References:
    """`folders` are those that each attempt has anew. `model` is stored beside the pickle."""

    def __init__(
        self,
        anchors: Anchors,
        folders: list[str],
        clients: Mapping[str, Any],
        model: Mapping[str, bytes],
    ) -> None:
        self._anchors, self._folders, self._clients, self._model = anchors, folders, clients, model
        self._model_keys = {id(data): key for key, data in model.items()}
        # All that have been met. Their order and their positions are restored last.
        self.sets: dict[int, Any] = {}
        self.iterators: dict[int, Any] = {}
        # Numbers that may be the ids of objects which a round has made.
        self.addresses: set[int] = set()

    def refer(self, thing: Any) -> bytes | None:
        if (cls := type(thing)) in _PLAIN:
            return None
        if cls is int:
            return self._refer_to_address(thing) if thing in _ADDRESSES else None
        if cls is bytes:
            key = self._model_keys.get(id(thing))
            return None if key is None else pickle.dumps(("model", key))
        if issubclass(cls, (set, frozenset)):
            self.sets[id(thing)] = thing
        elif cls in _SEQUENCE_ITERATORS:
            self.iterators[id(thing)] = thing
        if anchor := self._anchors.by_id.get(id(thing)):
            return pickle.dumps(("anchor", anchor.path, anchor.first_class.__qualname__))
        if cls is str or isinstance(thing, PurePath):
            for place, folder in enumerate(self._folders):
                if folder in str(thing):
                    return pickle.dumps(("path", cls, place, str(thing).split(folder)))
        elif is_client(thing):
            return pickle.dumps(("client", thing.cid))
        elif kind_of_class(cls) is HANDLE and not _has_name(thing):
            raise UnsavableError(f"it holds a {cls.__name__} that a round has made")
        return None

    def _refer_to_address(self, number: int) -> bytes | None:
        """A dict may have `id(parameter)` as its keys."""
        if anchor := self._anchors.by_id.get(number):
            return pickle.dumps(("id", anchor.path, anchor.first_class.__qualname__))
        self.addresses.add(number)
        return None

    def unpickler(self, file: IO[bytes]) -> pickle.Unpickler:
        resolve = self._resolve

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: bytes) -> Any:
                return resolve(reference)

            def find_class(self, module: str, name: str) -> Any:
                return super().find_class(_MOVED_SINCE_FORMAT_5.get(module, module), name)

        return Unpickler(file)

    def _resolve(self, reference: bytes) -> Any:
        kind, *details = pickle.loads(reference)
        if kind == "anchor":
            return self._find(*details)
        if kind == "id":
            return id(self._find(*details))
        if kind == "path":
            cls, place, parts = details
            return cls(self._folders[place].join(parts))
        if kind == "model":
            return self._model[details[0]]
        if kind == "client":
            if details[0] not in self._clients:
                raise UnsavableError(f"the app holds node {details[0]}, which is not here")
            return self._clients[details[0]]
        (closed := io.StringIO()).close()
        return closed

    def _find(self, path: str, class_name: str) -> Any:
        anchor = self._anchors.find(path)
        if anchor and anchor.first_class.__qualname__ == class_name:
            return anchor.thing
        # A checkpoint of format 5 has the parts of some objects that are handles now.
        if self._anchors.is_inside_handle(path):
            return None
        raise UnsavableError(f"the app has not made the {class_name} {path} again")
