"""Decides where the arrays of a message lie until the app reads them.

| The payload | Its arrays |
|---|---|
| Is small | Are copied to the heap |
| Is lent by an `Outbox` | Stay in its file |
| Comes from the network | Are copied to one region of memory |
| Does not fit into the budget | Are copied to a file on the disk |
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import mmap
import stat
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from ..compat import flower
from ..compat.shortcuts import arrays
from ..compat.shortcuts.npy import Buffer
from . import fields, records
from .frames import ALIGNMENT, PayloadReader, memory_file
from .outbox import LENT, SMALL_BYTES
from .regions import DiskMapping, Mapping, Region, disk_file, reopen

# Linux gives a process 65,530 mappings, and the app needs some too.
_MOST_REGIONS = 20_000
# A mapping that so many batches in a row have had no use for is given up.
_MOST_IDLE = 8

# For each array, the spans that make it up.
_Arrays = Sequence[Sequence[fields.Span]]


@functools.cache
def _memory_device() -> int:
    with PayloadReader(memory_file()) as file:
        return file.facts.st_dev


def _laid_out(wanted: _Arrays) -> tuple[list[fields.Span], int]:
    """A span for each array in a new region, and that region's size."""
    spans: list[fields.Span] = []
    end = 0
    for parts in wanted:
        spans.append((end, size := sum(length for _, length in parts)))
        end += size + -size % ALIGNMENT
    return spans, end


def _cut(region: Region, spans: Sequence[fields.Span]) -> list[Buffer]:
    view = region.view()
    return [view[start : start + size] for start, size in spans]


class Inbox:
    """Any number of threads may use one."""

    def __init__(self, budget: int) -> None:
        """`budget` is how many bytes of large payloads may be in memory."""
        self._budget = budget
        # For each region in use, the arrays that were made of it.
        self._regions: weakref.WeakKeyDictionary[Region, list[weakref.ref[flower.Array]]]
        self._regions = weakref.WeakKeyDictionary()
        # Of the files that have been lent, by inode and size, each with the last batch it was in.
        # Mapping a file anew takes longer than reading it.
        self._mappings: collections.OrderedDict[tuple[int, int], tuple[Mapping, int]]
        self._mappings = collections.OrderedDict()
        self._batches = 0
        self._has_collected = False
        self._lock = threading.RLock()

    def load(self, batch: fields.Batch, descriptor: int) -> flower.Message:
        """The batch has one message. This closes the descriptor."""
        with PayloadReader(descriptor) as payload:
            if payload.size < SMALL_BYTES:
                return records.load_message(batch, payload)
            found = (it.get("arrays", ()) for content in batch["contents"] for _, it in content)
            wanted = [array["data"] for _, array in itertools.chain.from_iterable(found)]
            if _laid_out(wanted)[1] < SMALL_BYTES:
                return records.load_message(batch, payload)
            with self._lock:
                region, spans = self._place(payload, wanted)
                message = records.load_message(batch, payload, iter(_cut(region, spans)))
                own = (it for it in message.content.values() if isinstance(it, flower.ArrayRecord))
                self._regions[region] = [weakref.ref(it) for each in own for it in each.values()]
            return message

    def _place(self, payload: PayloadReader, wanted: _Arrays) -> tuple[Region, list[fields.Span]]:
        facts, (spans, size) = payload.facts, _laid_out(wanted)
        may_map = len(self._regions) < _MOST_REGIONS
        is_lent = may_map and stat.S_IMODE(facts.st_mode) == LENT
        if is_lent and facts.st_dev != _memory_device():
            return DiskMapping(payload.descriptor, payload.size), [it for (it,) in wanted]
        if may_map and not self._has_room(size):
            # With a full disk, the memory has to do.
            with contextlib.suppress(OSError), PayloadReader(disk_file()) as file:
                for (start, _), parts in zip(spans, wanted):
                    payload.copy(parts, file.descriptor, start)
                return DiskMapping(file.descriptor, size), spans
        if is_lent:
            mapping, lock = self._mapping_of(payload), Mapping(payload.descriptor, mmap.PAGESIZE)
            return Region(mapping.address, payload.size, mapping, lock), [it for (it,) in wanted]
        memory = np.empty(size, np.uint8)
        for (start, _), parts in zip(spans, wanted):
            payload.read_into(parts, memory.data[start:])
        return Region(memory.ctypes.data, size, memory), spans

    def _mapping_of(self, payload: PayloadReader) -> Mapping:
        key = payload.facts.st_ino, payload.size
        if known := self._mappings.pop(key, None):
            mapping = known[0]
        else:
            # It outlasts the loan, so it must not hold the lock.
            with PayloadReader(reopen(payload.descriptor)) as own:
                mapping = Mapping(own.descriptor, own.size)
        self._mappings[key] = mapping, self._batches
        return mapping

    def _has_room(self, size: int) -> bool:
        def fits() -> bool:
            held = sum(it.size for it in self._regions if not isinstance(it, DiskMapping))
            return held + size <= self._budget

        if size <= self._budget and not fits() and not self._has_collected:
            self._has_collected = True
            gc.collect()
        return fits()

    def tidy(self) -> None:
        """Comes before each batch. Frees what the app has finished with."""
        if not (self._regions or self._mappings):
            return
        # flwr's views of a record are reference cycles, which keep a reply after its last use.
        if self._regions and gc.isenabled():
            gc.collect(1)
        with self._lock:
            self._batches, self._has_collected = self._batches + 1, False
            for region, references in list(self._regions.items()):
                # An app that keeps one layer of a reply must not keep all of it.
                kept = [array for array in (each() for each in references) if array is not None]
                if sum(len(arrays.data_of(array)) for array in kept) < region.size // 2:
                    references.clear()
                    for array in kept:
                        _ = array.data
            for key, (_, last) in list(self._mappings.items()):
                if last < self._batches - _MOST_IDLE:
                    del self._mappings[key]
