"""What a checkpoint needs to know of each kind of object.

An object is restored in place, because the app or a library may hold it under names that Umbel
cannot reach.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

# The objects that another one holds, each with the step that leads to it, such as `.lr` or `[0]`.
Children = Iterable[tuple[str, Any]]
_T = TypeVar("_T")


class UnsavableError(Exception):
    """Its text continues the sentence "no checkpoint is taken of this run, because"."""


@dataclass(frozen=True, eq=False)
class Kind:
    """An object of a kind without `read` has no state of its own."""

    children: Callable[[Any], Children] = lambda _: ()
    read: Callable[[Any], Any] | None = None
    # Without this, the state cannot be put back, and so it must not change.
    write: Callable[[Any, Any], object] | None = None
    # Its state may be as large as a data set.
    is_bulky: bool = False
    # Children that a reader would not recognise by their steps. They name an object only if nothing
    # else leads to it.
    hidden: Callable[[Any], Children] = lambda _: ()
    # Like `__reduce__`, for an object that a round has made and that pickle cannot copy by itself.
    reduce: Callable[[Any], Any] | None = None


# It never changes, and a copy is as good as the original.
VALUE = Kind()
# Every holder gets the same copy of it, in the place of the original.
COPIED = Kind()
# Code, or a connection to the world outside. The new process has made its own.
HANDLE = Kind()


def cached(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """`functools.cache`, whose own type does not take a class as the argument."""
    return functools.cache(function)


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


@cached
def names_of(cls: type) -> frozenset[str]:
    """Such as `flwr.Grid`, for the class and its bases. Their packages may not be installed."""
    return frozenset(f"{package_of(base)}.{base.__name__}" for base in cls.__mro__)


def by_key(pairs: Iterable[tuple[Any, Any]]) -> Children:
    for place, (key, value) in enumerate(pairs):
        yield (f"[{key!r}]" if isinstance(key, (str, int)) else f"[#{place}]"), value


def referents(thing: object) -> Children:
    """All that it holds, also in fields that only C code can see."""
    held = [each for each in gc.get_referents(thing) if each is not type(thing)]
    return [(f"<{place}>", each) for place, each in enumerate(held)]


def attribute_dict(thing: object) -> Children:
    return [(".__dict__", vars(thing))] if type(thing).__dictoffset__ else []
