"""Finds state that only a library holds, so that no path from the app leads to it."""

from __future__ import annotations

import collections
import gc
import itertools
import pickle
import random
import sys
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...app.sources import CONNECTION_PACKAGES, file_of, is_standard
from .attributes import NAMESPACE
from .kind import HANDLE, Children, UnsavableError
from .kinds import Kinds
from .standard import read_random, write_random

_GENERATORS = (random.Random, np.random.BitGenerator)
# How far below a library's module a generator is looked for.
_MOST_STEPS = 8
_MOST_HOLDERS = 200


def _of_classes(objects: list[Any], classes: set[type]) -> Iterator[Any]:
    """A process with PyTorch has a third of a million objects, so this loops in C."""
    return itertools.compress(objects, map(classes.__contains__, map(type, objects)))


def _with_subclasses(*classes: type) -> set[type]:
    return set(classes).union(*(_with_subclasses(*each.__subclasses__()) for each in classes))


def own_objects(kinds: Kinds, named: Container[int]) -> dict[str, Any]:
    """Such as a log handler of the app's, or a closure with which it has patched a library.

    Only one that is alone of its class or its code can be told again in another attempt.
    """
    objects, sources = gc.get_objects(), kinds.sources
    classes = {cls for cls in set(map(type, objects)) if sources.has_defined(cls)}
    files = set(map(file_of, sources.own_modules().values()))
    found = collections.defaultdict(list)
    for thing in _of_classes(objects, {*classes, types.FunctionType}):
        if (cls := type(thing)) is types.FunctionType:
            if thing.__closure__ and (code := thing.__code__).co_filename in files:
                found[f"the {code.co_name} of line {code.co_firstlineno}"].append(thing)
        else:
            found[f"the {cls.__qualname__}"].append(thing)
    unnamed = {name: [it for it in found[name] if id(it) not in named] for name in sorted(found)}
    return {name: things[0] for name, things in unnamed.items() if len(things) == 1}


class Route(NamedTuple):
    module: str
    steps: tuple[str, ...]

    def __str__(self) -> str:
        return self.module + "".join(self.steps)


class LibraryGenerators:
    """Made when a training begins."""

    def __init__(self, kinds: Kinds, named: Container[int]) -> None:
        self._kinds, self._named = kinds, named
        self._at_start = {id(it): (it, self._checksum(it)) for it in self._unnamed()}
        self._routes: dict[int, tuple[Any, Route | None]] = {}

    def _unnamed(self) -> list[Any]:
        classes = _with_subclasses(*_GENERATORS) - {random.SystemRandom}
        return [it for it in _of_classes(gc.get_objects(), classes) if id(it) not in self._named]

    def _checksum(self, generator: Any) -> int:
        return hash(pickle.dumps(read_random(generator)))

    def _children(self, thing: object) -> Children:
        if isinstance(thing, (type, types.ModuleType)):
            return [*NAMESPACE.children(thing), *NAMESPACE.hidden(thing)]
        kind = self._kinds.of(thing)
        return [] if kind is HANDLE else [*kind.children(thing), *kind.hidden(thing)]

    def save(self, saved: Container[int]) -> list[tuple[Route, Any]]:
        """Each that is new or has been drawn from, with the object that its library uses."""
        found = []
        for each in self._unnamed():
            before = self._at_start.get(id(each))
            if id(each) not in saved and not (before and before[1] == self._checksum(each)):
                found.append(each)
        self._routes = {id(it): self._routes[id(it)] for it in found if id(it) in self._routes}
        routes = []
        for each in found:
            route = self._routes.get(id(each), (None, None))[1]
            if id(each) not in self._routes or (route and self._follow(route) is not each):
                self._routes[id(each)] = each, (route := self._route_to(each))
            if route:
                routes.append((route, each))
        return routes

    def _holders(self, generator: Any) -> set[int]:
        """The ids of what leads to it. Searching forward alone would visit all of every library."""
        modules = {id(vars(it)) for it in list(sys.modules.values()) if file_of(it)}
        ids, level = {id(generator)}, [generator]
        for _ in range(_MOST_STEPS):
            holders = [
                it
                for it in gc.get_referrers(*level)
                if id(it) not in ids and it is not level and type(it) is not types.FrameType
            ]
            ids.update(map(id, holders))
            level = [it for it in holders if id(it) not in modules][:_MOST_HOLDERS]
            if not level:
                break
        return ids

    def _route_to(self, generator: Any) -> Route | None:
        holders = self._holders(generator)
        waiting = collections.deque(
            (Route(name, ()), module)
            for name, module in sorted(sys.modules.items())
            if file_of(module)
            and id(vars(module)) in holders
            and not is_standard(file_of(module))
            and name.partition(".")[0] not in CONNECTION_PACKAGES
        )
        while waiting:
            route, thing = waiting.popleft()
            if thing is generator:
                return route
            for step, child in self._children(thing):
                if id(child) in holders:
                    holders.remove(id(child))
                    waiting.append((Route(route.module, (*route.steps, step)), child))
        return None

    def _follow(self, route: Route) -> Any:
        thing = sys.modules.get(route.module)
        for step in route.steps:
            thing = dict(self._children(thing)).get(step)
        return thing

    def restore(self, routes: list[tuple[Route, Any]]) -> None:
        for route, saved in routes:
            __import__(route.module)
            own = self._follow(route)
            if type(own) is not type(saved):
                self._put(route, saved)
            else:
                write_random(own, read_random(saved))

    def _put(self, route: Route, saved: Any) -> None:
        """The library makes it when it first needs it, and has not done so yet."""
        *steps, last = route.steps
        if last in (".bit_generator", "._bit_generator"):
            is_modern = last == ".bit_generator"
            saved = (np.random.Generator if is_modern else np.random.RandomState)(saved)
            *steps, last = steps
        holder = self._follow(Route(route.module, tuple(steps)))
        if holder is None or not last.startswith("."):
            raise UnsavableError(f"the generator {route} has not been made again")
        setattr(holder, last[1:], saved)
