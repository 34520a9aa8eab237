"""Decides the kind of the objects whose class alone tells it."""

from __future__ import annotations

import collections
import collections.abc
import csv
import functools
import io
import types
from collections.abc import Collection

from ...app.sources import CONNECTION_PACKAGES, RUNNER_PACKAGE
from . import adapters
from .kind import (
    HANDLE,
    VALUE,
    Children,
    Kind,
    attribute_dict,
    by_key,
    cached,
    names_of,
    package_of,
    referents,
)
from .standard import BY_CLASS, OPAQUE

# The elements of a longer container are saved as copies, and not one by one in place.
MOST_ELEMENTS = 1000
# They have no state apart from what they refer to.
_VIEWS = (
    *(types.MappingProxyType, types.MethodWrapperType, property, functools.cached_property),
    *(collections.abc.MappingView, type(csv.writer(io.StringIO()))),
)
_HANDLE_PACKAGES = {*CONNECTION_PACKAGES, "typing", "typing_extensions", "__future__"}
_OWN_HANDLES = {f"{RUNNER_PACKAGE}.{it}" for it in ("Simulations", "_Pool")}
# Their objects look like plain ones, and stand for memory or processes that Python cannot see.
_OPAQUE_PACKAGES = {"ctypes", "multiprocessing", "subprocess"}


def without_values(things: Collection[object]) -> list[object]:
    """Quick for a long container of numbers."""
    if all(kind_of_class(cls) is VALUE for cls in set(map(type, things))):
        return []
    return [each for each in things if kind_of_class(type(each)) is not VALUE]


def _hidden_in_tuple(items: tuple[object, ...]) -> Children:
    later = [(f"<{at}>", each) for at, each in enumerate(without_values(items[MOST_ELEMENTS:]))]
    return [*later, *attribute_dict(items)]


TUPLE = Kind(lambda items: by_key(enumerate(items[:MOST_ELEMENTS])), hidden=_hidden_in_tuple)


@cached
def kind_of_class(cls: type) -> Kind | None:
    """`None` if the class alone does not tell."""
    for classes, kind in BY_CLASS.items():
        if issubclass(cls, classes):
            return kind
    if issubclass(cls, tuple):
        return TUPLE
    if adapted := adapters.kind_of_class(cls):
        return adapted
    names, package = names_of(cls), package_of(cls)
    # The app may keep its grid in a class of its own, and its state beside it.
    is_grid = "flwr.Grid" in names or f"{RUNNER_PACKAGE}.Grid" in names
    is_grid &= package in ("flwr", RUNNER_PACKAGE)
    # A class of the app's may derive from `typing.Generic`, or from a handle.
    is_handle = is_grid or not _OWN_HANDLES.isdisjoint(names)
    if is_handle or package in _HANDLE_PACKAGES or "logging.Logger" in names:
        return HANDLE
    if package in _OPAQUE_PACKAGES:
        return OPAQUE
    is_view = issubclass(cls, _VIEWS) and package in ("builtins", "functools", "_csv")
    return Kind(hidden=referents) if is_view else None
