"""Names the objects that exist when a training begins.

The app's code before that point runs again in each attempt, and makes the same objects again. So a
checkpoint can refer to each by the way that leads to it, such as `evaluate_fn.losses[0]`.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .kinds import NAMESPACE, TUPLE, VALUE, Kind, Kinds

_MOST_OBJECTS = 300_000


class UnsavableError(Exception):
    """Its text continues the sentence "no checkpoint is taken of this run, because"."""


@dataclass
class Anchor:
    path: str
    thing: Any
    kind: Kind
    # The strategy or a callback leads to it, and not only one of the app's modules.
    is_held: bool


class Anchors:
    def __init__(self, roots: dict[str, Any], kinds: Kinds) -> None:
        self.by_path: dict[str, Anchor] = {}
        self.by_id: dict[int, Anchor] = {}
        self._kinds = kinds
        self._walk(roots.items(), is_held=True)
        self.modules = self.own_modules()
        for name, module in self.modules.items():
            self.by_id.pop(id(module), None)
            self._add(Anchor(f"module {name}", module, NAMESPACE, is_held=False))
        for name, module in self.modules.items():
            children = NAMESPACE.children(module)
            self._walk(((name + way, child) for way, child in children), is_held=False)

    def own_modules(self) -> dict[str, Any]:
        modules = dict(sys.modules)
        return {
            name: modules[name] for name in sorted(modules) if self._kinds.is_own(modules[name])
        }

    def _add(self, anchor: Anchor) -> None:
        while anchor.path in self.by_path:
            anchor.path += "'"
        self.by_path[anchor.path] = self.by_id[id(anchor.thing)] = anchor

    def _walk(self, starts: Iterable[tuple[str, Any]], *, is_held: bool) -> None:
        """Breadth first, so that each object gets its shortest name."""
        waiting, count = collections.deque(starts), 0
        while waiting:
            path, thing = waiting.popleft()
            if id(thing) in self.by_id or (kind := self._kinds.of(thing)) is VALUE:
                continue
            if (count := count + 1) > _MOST_OBJECTS:
                raise UnsavableError(f"{path:.200} is one of too many objects to look through")
            if kind is not TUPLE:
                self._add(Anchor(path, thing, kind, is_held))
            waiting.extend((path + way, child) for way, child in kind.children(thing))
