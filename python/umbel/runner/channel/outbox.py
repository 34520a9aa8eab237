"""Keeps the files in which payloads are sent, since a new one costs ten times as much to fill.

A file is *lent*: it goes out as a descriptor with a shared lock, and is filled again only when that
lock is gone. The kernel keeps the lock while any process has the descriptor, or a mapping of it.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import mmap
import os
import stat
import threading
from collections.abc import Iterator

from .frames import PayloadWriter, memory_file
from .regions import Mapping, disk_file, reopen

# The mode of a file that stays as it is for as long as it is held.
LENT = stat.S_ISVTX | stat.S_IRUSR
# Less is copied sooner than it is mapped.
SMALL_BYTES = 256 << 10
_LARGEST_BYTES = 128 << 20
# Each takes a descriptor.
_MOST_FILES = 128
# A file that so many payloads in a row have had no use for is given up.
_MOST_IDLE = 2 * _MOST_FILES


def _capacity(size: int) -> int:
    """Payloads of about the same size get files of the same size."""
    step = max(1 << max(size.bit_length() - 5, 0), mmap.PAGESIZE)
    return -(-size // step) * step


class _File:
    def __init__(self, capacity: int) -> None:
        self.descriptor, self.capacity, self.last_use = memory_file(), capacity, 0
        self._view: memoryview | None = None
        self._is_new = True
        os.ftruncate(self.descriptor, capacity)
        os.fchmod(self.descriptor, LENT)

    def is_free(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return True

    def lend(self) -> int:
        lent = reopen(self.descriptor)
        fcntl.flock(lent, fcntl.LOCK_SH)
        return lent

    def fill(self, payload: PayloadWriter) -> None:
        # The kernel makes new pages sooner for a write than for a mapping.
        if self._is_new or self.capacity < SMALL_BYTES:
            self._is_new = False
            payload.write_to(self.descriptor)
            return
        if self._view is None:
            self._view = Mapping(self.descriptor, self.capacity, is_writable=True).view()
        for offset, data in payload.parts:
            self._view[offset : offset + len(data)] = data

    def close(self) -> None:
        """A receiver's idle mapping would keep the memory of a file that is not emptied."""
        self._view = None
        os.ftruncate(self.descriptor, 0)
        os.close(self.descriptor)


def _can_lend() -> bool:
    """A sandbox may have no locks, or let them go sooner than Linux does."""
    with contextlib.suppress(OSError), contextlib.closing(_File(mmap.PAGESIZE)) as file:
        lent = file.lend()
        held = [Mapping(lent, mmap.PAGESIZE)]
        os.close(lent)
        was_held = not file.is_free()
        held.clear()
        return was_held and file.is_free()
    return False


class Outbox:
    """Any number of threads may use one."""

    def __init__(self, simulation_memory: int | None, *, keeps_files: bool = True) -> None:
        """A simulation knows its host's memory, and may put a model on that host's disk."""
        # A larger payload gets a file of its own.
        self._largest = simulation_memory // 64 if simulation_memory else _LARGEST_BYTES
        self._may_use_disk = bool(simulation_memory)
        self._most_files = _MOST_FILES if keeps_files and _can_lend() else 0
        # The one that was lent first comes first.
        self._files: collections.deque[_File] = collections.deque()
        self._count = 0
        # By the ids of their parts.
        self._on_their_way: dict[tuple[int, ...], int] = {}
        self._lock = threading.RLock()

    @property
    def descriptors(self) -> int:
        return len(self._files)

    @contextlib.contextmanager
    def sending(self, payload: PayloadWriter) -> Iterator[int]:
        """The threads of a `server_fn` app each send the same model, and share one file of it."""
        parts = tuple(id(data) for _, data in payload.parts)
        with self._lock:
            shared = self._on_their_way.get(parts)
            descriptor = self.put(payload) if shared is None else os.dup(shared)
            self._on_their_way[parts] = descriptor
        try:
            yield descriptor
        finally:
            with self._lock:
                if self._on_their_way.get(parts) == descriptor:
                    del self._on_their_way[parts]
                os.close(descriptor)

    def put(self, payload: PayloadWriter) -> int:
        """Return a descriptor of the payload, which the caller closes."""
        if 0 < payload.size <= self._largest:
            with self._lock:
                if file := self._free_file(_capacity(payload.size)):
                    file.fill(payload)
                    return file.lend()
        # Keys of secure aggregation travel as values, and must stay off the disk.
        elif payload.size and self._may_use_disk and not payload.has_values:
            with contextlib.suppress(OSError):
                return payload.to_file(disk_file(), LENT)
        return payload.to_file(memory_file())

    def _free_file(self, capacity: int) -> _File | None:
        self._count += 1
        files = self._files
        file = next((it for it in files if it.capacity == capacity and it.is_free()), None)
        if file:
            files.remove(file)
        elif files:
            # Payloads of ever new sizes must not pile up files.
            spare = [it for it in files if it.is_free()]
            if sum(it.capacity for it in spare) > 2 * self._largest or len(files) == _MOST_FILES:
                self._close(spare[: len(spare) // 2 + 1])
        if files and files[0].last_use < self._count - _MOST_IDLE and files[0].is_free():
            self._close([files[0]])
        if not file and len(files) < self._most_files:
            file = _File(capacity)
        if file:
            file.last_use = self._count
            files.append(file)
        return file

    def _close(self, files: list[_File]) -> None:
        for file in files:
            self._files.remove(file)
            file.close()
