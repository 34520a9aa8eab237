"""The files that C libraries have opened for reading, such as SQLite, HDF5 and Arrow.

`reads.c` in the preloaded library notes every read but those that Python has announced.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import NamedTuple

from ..channel.frames import LIBC


class Read(NamedTuple):
    path: str
    # The file's inode, size and time of modification when it was opened.
    stamp: tuple[int, int, int]
    changed_ns: int


def _parse(note: bytes) -> Read:
    *numbers, path = note.split(b" ", 4)
    inode, size, modified_ns, changed_ns = map(int, numbers)
    return Read(os.path.normpath(os.fsdecode(path)), (inode, size, modified_ns), changed_ns)


class LibraryReads:
    """Making one raises `ValueError` in a process that has not loaded the library."""

    def __init__(self) -> None:
        self._bytes = ctypes.c_int.in_dll(LIBC, "umbel_note_bytes")
        # These keep the GIL, so no Python thread can fork while the library's lock is held.
        self._library = ctypes.PyDLL(None)
        self._library.umbel_watch_reads()

    def announce(self, file: str | bytes | os.PathLike[str]) -> None:
        """This thread is about to open the file from Python, which may also give a descriptor."""
        with contextlib.suppress(TypeError, ValueError):
            self._library.umbel_announce(os.fsencode(file))

    def watch_appended(self) -> None:
        """From now on, a read from a file that is open for appending is noted too."""
        self._library.umbel_watch_appended()

    def are_due(self) -> bool:
        return self._bytes.value > 0

    def are_complete(self) -> bool:
        return not self._library.umbel_has_lost_notes()

    def take(self) -> list[Read]:
        size = 0
        # Another thread may add a note after the room has been measured.
        while not size and (room := self._bytes.value):
            notes = ctypes.create_string_buffer(2 * room)
            size = self._library.umbel_take_notes(notes, len(notes))
        return list(map(_parse, notes.raw[:size].split(b"\0")[:-1])) if size else []
