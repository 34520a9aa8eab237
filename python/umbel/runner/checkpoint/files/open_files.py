"""The app's file objects that write to the run's files."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# Outermost first.
_PLAIN = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
# Their writers keep a part of the file in memory, such as a compressor's window or an index.
_ENCODERS = {"bz2", "compression", "gzip", "lz4", "lzma", "tarfile", "wave", "zipfile", "zstandard"}


class Writer(NamedTuple):
    """Of one descriptor. It has no objects if a C library has opened it."""

    # Weak, since an app may close a file by dropping it.
    objects: list[weakref.ref[Any]]
    # The class of the compressed stream or the archive that writes through it.
    encoder: str | None

    def files(self) -> list[Any]:
        return [file for each in self.objects if (file := each()) is not None and not file.closed]


def _descriptor(file: Any) -> int | None:
    try:
        return int(file.fileno())
    except (OSError, ValueError):
        return None


def _search(numbers: list[int]) -> list[Writer]:
    everything, writers = gc.get_objects(), []
    classes = set(map(type, everything))
    plain = {cls for cls in classes if issubclass(cls, _PLAIN)}
    encoding = {
        cls
        for cls in classes
        if any(str(base.__module__).partition(".")[0] in _ENCODERS for base in cls.__mro__)
    }
    files = [thing for thing in everything if type(thing) in plain]
    files.sort(key=lambda it: [isinstance(it, cls) for cls in _PLAIN].index(True))
    encoders = {
        id(held): type(thing).__name__
        for thing in everything
        if type(thing) in encoding
        for held in (*gc.get_referents(thing), *getattr(thing, "__dict__", {}).values())
    }
    for number in numbers:
        own = [file for file in files if _descriptor(file) == number]
        encoder = next((encoders[id(file)] for file in own if id(file) in encoders), None)
        writers.append(Writer(list(map(weakref.ref, own)), encoder))
    return writers


class OpenFiles:
    def __init__(self) -> None:
        self._writers: dict[tuple[int, str], Writer] = {}

    def flush(self, is_own: Callable[[str], bool]) -> None:
        """The other methods are about the files that this has found."""
        found = []
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if link.lstat().st_mode & 0o200 and is_own(target := str(link.readlink())):
                    found.append((int(link.name), target))
        known = {key: it for key, it in self._writers.items() if len(it.files()) == len(it.objects)}
        # Searching all objects takes long, so it is done only for a descriptor that is new.
        if any(key not in known for key in found):
            known = dict(zip(found, _search([number for number, _ in found])))
        self._writers = {key: known[key] for key in found}
        for writer in self._writers.values():
            for file in writer.files():
                file.flush()

    def opaque(self) -> dict[str, str | None]:
        """The files that cannot go on from other bytes than their own, each with its encoder."""
        writers = [(path, it) for (_, path), it in self._writers.items()]
        # A copy of a descriptor has no object of its own.
        plain = {path for path, it in writers if it.objects}
        return {path: it.encoder for path, it in writers if it.encoder or path not in plain}

    def seek_to_ends(self) -> None:
        for writer in self._writers.values():
            for file in writer.files()[:1]:
                if file.seekable():
                    file.seek(0, os.SEEK_END)
