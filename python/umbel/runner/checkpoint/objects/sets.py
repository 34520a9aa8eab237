"""Gives a restored set the order that it had, and would have gone on to have.

A set iterates over its hash table, whose layout follows from all that was ever added and removed.
A copy has another layout, so `random.sample(list(ids), 4)` would pick other nodes. Python has no
way to ask for a layout, so this reads and writes the table itself.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from .kind import UnsavableError

_SMALL_SLOTS = 8
# The hash in a slot whose member was removed. No object has it.
_REMOVED = -1
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))


class _Fields(ctypes.Structure):
    """Of CPython's `PySetObject`. A slot has a member's address and its hash."""

    _fields_ = [
        ("fill", ctypes.c_ssize_t),
        ("used", ctypes.c_ssize_t),
        ("mask", ctypes.c_ssize_t),
        ("table", ctypes.c_void_p),
        ("hash", ctypes.c_ssize_t),
        ("finger", ctypes.c_ssize_t),
        ("small_table", ctypes.c_ssize_t * (2 * _SMALL_SLOTS)),
    ]


class Layout(NamedTuple):
    members: list[Any]
    # Of each slot: whether it was ever filled, and the hash in it.
    is_filled: Any
    hashes: Any
    # Where `pop` looks next.
    finger: int


def _fields_of(members: Any) -> _Fields:
    return _Fields.from_address(id(members) + object.__basicsize__)


def _slots(fields: _Fields) -> Any:
    size = 2 * (fields.mask + 1) * ctypes.sizeof(ctypes.c_ssize_t)
    return np.frombuffer(ctypes.string_at(fields.table, size), np.intp).reshape(-1, 2)


def _has_small_table(fields: _Fields) -> bool:
    return bool(fields.table == ctypes.addressof(fields) + _Fields.small_table.offset)


@functools.cache
def _removed_mark() -> int:
    """The address in a slot whose member was removed. This also checks that `_Fields` is right."""
    probe = {1, 2, 5}
    probe.pop()
    fields = _fields_of(probe)
    is_right = (fields.fill, fields.used, fields.mask, fields.finger) == (3, 2, 7, 2)
    if is_right and _has_small_table(fields):
        slots = _slots(fields).tolist()
        if slots[1][1] == _REMOVED and slots[5] == [id(5), 5]:
            return int(slots[1][0])
    raise UnsavableError("the order of a set cannot be read in this Python")


def layout_of(members: Any) -> Layout:
    _removed_mark()
    slots = _slots(fields := _fields_of(members))
    base: Any = set if isinstance(members, set) else frozenset
    return Layout(list(base.__iter__(members)), slots[:, 0] != 0, slots[:, 1].copy(), fields.finger)


def history_of(members: Any) -> object:
    """It changes also when a member is taken out and put back, which changes what `pop` gives."""
    layout = layout_of(members)
    return layout.finger, hash(layout.hashes.tobytes())


def arrange(members: Any, layout: Layout) -> None:
    """The set has the layout's members already. They are only moved."""
    now, fields = layout_of(members), _fields_of(members)
    taken = _slots(fields)[now.is_filled & (now.hashes != _REMOVED)]
    places = {member: place for place, member in enumerate(now.members)}
    order = [places.pop(member, None) for member in layout.members]
    is_taken = layout.is_filled & (layout.hashes != _REMOVED)
    # Members that are hashed by their addresses have another order in every process.
    if places or None in order or not np.array_equal(taken[order, 1], layout.hashes[is_taken]):
        return
    slots = np.zeros((len(is_taken), 2), np.intp)
    slots[layout.is_filled] = _removed_mark(), _REMOVED
    slots[is_taken] = taken[order]

    new = _Fields.from_buffer_copy(fields)
    new.fill, new.mask, new.finger = int(layout.is_filled.sum()), len(slots) - 1, layout.finger
    if len(slots) == _SMALL_SLOTS:
        new.table = ctypes.addressof(fields) + _Fields.small_table.offset
        new.small_table[:] = slots.ravel().tolist()
    elif table := _allocate(slots.nbytes):
        new.table = ctypes.memmove(table, slots.tobytes(), slots.nbytes)
    else:
        raise MemoryError
    old_table = None if _has_small_table(fields) else fields.table
    # In one step, so that neither a thread nor the collector sees half of it.
    ctypes.pointer(fields)[0] = new
    _free(old_table)
