"""The kinds of dicts, lists, sets and NumPy's arrays."""

from __future__ import annotations

import array
import collections
import collections.abc
from typing import Any

import numpy as np

from . import attributes
from .by_class import MOST_ELEMENTS, without_values
from .kind import (
    Children,
    Kind,
    attribute_dict,
    by_key,
    referents,
)
from .pickling import Copy


def _refill(container: Any, state: Any) -> None:
    if isinstance(container, bytearray):
        # An array may be using its memory.
        container[:] = bytes(state)
        return
    if isinstance(container, array.array):
        del container[:]
    else:
        container.clear()
    if isinstance(container, dict):
        for key, value in state.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(state)


def _hidden_in_container(container: Any) -> Children:
    held = list(attribute_dict(container))
    if isinstance(container, collections.defaultdict):
        held.append((".default_factory", container.default_factory))
    if isinstance(container, dict) and len(container) <= MOST_ELEMENTS:
        held += [(f"<key {at}>", key) for at, key in enumerate(without_values(container))]
    if attributes.slots_of(type(container)):
        held += referents(container)
    return [*held, (".__class__", type(container))]


def _hidden_in_array(values: object) -> Children:
    return [] if isinstance(values, np.memmap) else attribute_dict(values)


def _write_array(values: Any, state: object) -> None:
    values[...] = state


DICT = Kind(
    lambda items: [*by_key(items.items()), *attribute_dict(items)],
    dict,
    _refill,
    hidden=_hidden_in_container,
)
LIST = Kind(
    lambda items: [*by_key(enumerate(items)), *attribute_dict(items)],
    list,
    _refill,
    hidden=_hidden_in_container,
)
LONG_DICT = Kind(read=dict, write=_refill, is_bulky=True, hidden=_hidden_in_container)
LONG_LIST = Kind(read=list, write=_refill, is_bulky=True, hidden=_hidden_in_container)
ARRAY = Kind(read=Copy, write=_write_array, is_bulky=True, hidden=_hidden_in_array)
