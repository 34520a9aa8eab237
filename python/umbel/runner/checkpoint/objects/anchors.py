"""Names the objects that exist when a training begins.

The app's code before that point runs again in each attempt, and makes the same objects again. So a
checkpoint can refer to each by its attribute path, such as `evaluate_fn.losses[0]`.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .attributes import FUNCTION, NAMESPACE, has_global_name
from .by_class import TUPLE
from .kind import COPIED, VALUE, Children, Kind, UnsavableError
from .kinds import Kinds
from .standard import OPAQUE

_MOST_OBJECTS = 300_000


@dataclass(eq=False)
class Anchor:
    path: str
    thing: Any
    kind: Kind
    # It belongs to a library. It is saved only once it has changed, and may be opaque.
    is_watched: bool
    # Its holders that cannot be given another object in its place. `None` is Flower's loop.
    pins: list[Anchor | None] = field(default_factory=list)

    def __post_init__(self) -> None:
        # A round may give the object another.
        self.first_class = type(self.thing)


class _Step(NamedTuple):
    path: str
    thing: Any
    is_watched: bool
    pins: list[Anchor | None]


class Anchors:
    def __init__(self, kinds: Kinds) -> None:
        self.by_path: dict[str, Anchor] = {}
        self.by_id: dict[int, Anchor] = {}
        self.modules: set[str] = set()
        self._kinds = kinds
        # The paths that lead to an object which has its name from another.
        self._aliases: dict[str, Anchor] = {}
        self._hidden: list[_Step] = []
        kinds.sources.own_modules()

    def add_roots(self, roots: dict[str, Any], *, is_watched: bool = False) -> None:
        self._walk(_Step(path, thing, is_watched, [None]) for path, thing in roots.items())

    def add_modules(self, modules: dict[str, Any], *, is_watched: bool = False) -> None:
        new = {name: module for name, module in modules.items() if name not in self.modules}
        self.modules.update(new)
        for name, module in new.items():
            self._add(Anchor(f"module {name}", module, NAMESPACE, is_watched))
        for name, module in new.items():
            children = NAMESPACE.children(module)
            self._walk(_Step(name + way, child, is_watched, []) for way, child in children)

    def add_hidden(self) -> None:
        while self._hidden:
            steps, self._hidden = self._hidden, []
            self._walk(steps)

    def find(self, path: str) -> Anchor | None:
        """Another attempt may have come to the object, or to a holder of it, by another path."""
        if anchor := self.by_path.get(path) or self._aliases.get(path):
            return anchor
        for end in reversed(range(len(path))):
            if holder := self._aliases.get(path[:end]):
                renamed = holder.path.rstrip("'") + path[end:]
                if anchor := self.by_path.get(renamed) or self._aliases.get(renamed):
                    return anchor
        return None

    def is_inside_handle(self, path: str) -> bool:
        holders = (self.find(path[:end]) for end in range(len(path)) if path[end] in ".[")
        return any(holder and holder.kind is self._kinds.patched for holder in holders)

    def _add(self, anchor: Anchor) -> None:
        while anchor.path in self.by_path:
            anchor.path += "'"
        self.by_path[anchor.path] = self.by_id[id(anchor.thing)] = anchor

    def _walk(self, starts: Iterable[_Step]) -> None:
        """Breadth first, so that each object gets its shortest name."""
        waiting, count = collections.deque(starts), 0
        while waiting:
            path, thing, is_watched, pins = step = waiting.popleft()
            if known := self.by_id.get(id(thing)):
                known.pins += pins
                self._aliases.setdefault(path, known)
                continue
            kind = self._kinds.of(thing)
            if kind is VALUE or (kind is COPIED and not pins):
                continue
            if (count := count + 1) > _MOST_OBJECTS:
                raise UnsavableError(f"{path:.200} is one of too many objects to look through")
            if kind in (FUNCTION, NAMESPACE) and has_global_name(thing):
                is_watched = not self._kinds.sources.has_defined(thing)
            is_watched |= kind is self._kinds.patched
            anchor = Anchor(path, thing, OPAQUE if kind is COPIED else kind, is_watched, pins[:])
            if kind is not TUPLE:
                self._add(anchor)
            try:
                waiting.extend(self._steps(step, anchor, kind.children(thing)))
                self._hidden.extend(self._steps(step, anchor, kind.hidden(thing)))
            except Exception as error:
                raise UnsavableError(f"{path:.200} cannot be looked into: {error!r}") from None

    @staticmethod
    def _steps(step: _Step, holder: Anchor, children: Children) -> Iterable[_Step]:
        for way, child in children:
            # A function's other variables are in cells and dicts, which can be written to.
            is_fixed = way == ".__defaults__" if holder.kind is FUNCTION else not holder.kind.write
            own: list[Anchor | None] = [holder] if is_fixed else []
            pins = step.pins if holder.kind is TUPLE else own
            yield _Step(step.path + way, child, holder.is_watched, pins)
