"""The variables of the functions that have called a training, such as the app's `main`.

No round changes them, and each attempt computes them again. One that comes out differently, such as
a seed that was taken from the clock, gets back the value that the training began with.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import types
from collections.abc import Callable, Container
from pathlib import PurePath
from typing import Any, NamedTuple

from ...app.sources import RUNNER_PACKAGE
from ..circumstances import Circumstances
from .anchors import Anchors
from .call_stack import Locals
from .kind import VALUE, package_of
from .kinds import Kinds
from .pickling import Pickler
from .references import References

_MOST_BYTES = 1 << 20
# Their objects are data. Those of other libraries may stand for something outside the process.
_DATA_PACKAGES = {
    *("builtins", "argparse", "collections", "datetime", "decimal", "flwr", "fractions", "random"),
    *("numpy", "pandas", "scipy", "sklearn", "torch", "pickle", "types", "uuid", RUNNER_PACKAGE),
}


def _is_scalar(thing: object) -> bool:
    is_text = type(thing) is str and len(thing) < _MOST_BYTES
    return is_text or type(thing) in (bool, int, float) or issubclass(type(thing), PurePath)


class _NotData(Exception):
    pass


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        if self.tell() + view.nbytes > _MOST_BYTES:
            raise _NotData
        return super().write(view)


class Saved(NamedTuple):
    """Of one call, by the variables' names."""

    function: str
    # Numbers, texts, paths and flags.
    values: dict[str, Any]
    # The objects of which the checkpoint has given a copy to their other holders.
    shared: dict[str, Any]
    pickles: dict[str, bytes]


class MainLocals:
    """Made when a training begins."""

    def __init__(
        self, calls: list[Locals], anchors: Anchors, kinds: Kinds, circumstances: Circumstances
    ) -> None:
        self._calls, self._anchors, self._kinds = calls, anchors, kinds
        self._circumstances = circumstances
        self._references = References(anchors, [], {}, {})
        self._pickles: list[dict[str, bytes]] | None = None

    def _is_restored_in_place(self, thing: object) -> bool:
        anchor = self._anchors.by_id.get(id(thing))
        return bool(anchor and not anchor.is_watched)

    def _refer(self, thing: object) -> bytes | None:
        cls = type(thing)
        if self._is_restored_in_place(thing):
            return self._references.refer(thing)
        is_code = isinstance(thing, (type, types.FunctionType, types.BuiltinFunctionType))
        is_data = package_of(cls) in _DATA_PACKAGES or self._kinds.sources.has_defined(cls)
        if self._circumstances.cover_text(thing) or not (is_code or is_data):
            raise _NotData
        return None

    def _pickled(self, thing: object) -> bytes | None:
        """`None` for what is large, is no data, or has a path or a time of this attempt's in it."""
        pickler = Pickler(file := _Bounded(), {}, lambda _: NotImplemented)
        pickler.persistent_id = self._refer  # type: ignore[method-assign]
        with contextlib.suppress(Exception):
            pickler.dump(thing)
            return file.getvalue()
        return None

    def save(self, copied: Container[int]) -> list[Saved]:
        """`copied` has the ids of the objects that are in the checkpoint."""
        if self._pickles is None:
            self._pickles = [self._pickle_all(call) for call in self._calls]
        saved = []
        for call, pickles in zip(self._calls, self._pickles):
            variables = call.read().items()
            values = {name: it for name, it in variables if _is_scalar(it)}
            shared = {
                name: it
                for name, it in variables
                if id(it) in copied and self._kinds.of(it) is not VALUE
            }
            saved.append(Saved(call.name, values, shared, pickles))
        return saved

    def _pickle_all(self, call: Locals) -> dict[str, bytes]:
        variables = call.read().items()
        pickles = {
            name: self._pickled(it)
            for name, it in variables
            if not (_is_scalar(it) or self._is_restored_in_place(it))
        }
        return {name: each for name, each in pickles.items() if each}

    def restore(self, saved: list[Saved], choose: Callable[[str, Any, Any], Any]) -> None:
        """`choose` is given a variable's name, and its old and its new value."""
        for call, (function, values, shared, pickles) in zip(self._calls, saved):
            now = call.read() if call.name == function else {}
            changes = {
                name: choose(f"{function}.{name}", old, now[name])
                for name, old in values.items()
                if name in now
            }
            for name in pickles.keys() & now.keys() - shared.keys():
                is_own = self._is_restored_in_place(now[name])
                if not is_own and self._pickled(now[name]) not in (None, pickles[name]):
                    changes[name] = self._references.unpickler(io.BytesIO(pickles[name])).load()
            call.write({**changes, **shared} if now else {})
