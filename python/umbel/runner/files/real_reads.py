"""Tells what a campaign's run has found in real files, and in the large files of its mirror."""

# ruff: noqa: PTH116
from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from . import undo
from .real_writes import RealWrites, sample_of
from .scope import Located, Place, Scope

# Of the first that a process reads, and again of the newest among the rest.
_MOST_TOLD = 200
_OLD_FILES = (undo.FILE, undo.NOT_KEPT)


def _is_all_new(record: undo.Record | None) -> bool:
    if not record:
        return False
    return record.kind not in _OLD_FILES or record.mark().exists()


class RealReads:
    def __init__(self, scope: Scope, writes: RealWrites, add: Callable[[object], None]) -> None:
        self._scope, self._writes, self._add = scope, writes, add
        # Each file's inode, size and time of change at its last read.
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._first: set[str] = set()
        self._postponed: dict[str, Located] = {}

    def note(self, found: Located, path: str) -> bool:
        """The process reads the file. Return whether the run is known to have changed it."""
        meta = os.stat(path)
        stamp = meta.st_ino, meta.st_size, meta.st_ctime_ns
        if self._stamps.get(path) == stamp:
            return False
        self._stamps[path] = stamp
        if record := self._writes.record_of(found):
            if self._writes.is_overwritten(record):
                self._add({"overwritten": found.name})
        elif len(self._first) < _MOST_TOLD or path in self._first:
            self._first.add(path)
        else:
            self._postponed[path] = found
            return False
        if use := self.describe(found, path):
            self._add(use)
        return bool(record) and self._writes.is_changed_by_run(found)

    def describe(self, found: Located, path: str) -> object:
        """The use that a read of the file is. There is none if all in it is the run's own work."""
        if _is_all_new(self._writes.record_of(found)):
            return None
        return self._before_any_write(found, path)

    def _before_any_write(self, found: Located, path: str) -> object:
        if self._scope.is_unshared(found):
            return None
        digest, modified_ns = None, 0
        # The run may have removed it since.
        with contextlib.suppress(FileNotFoundError):
            digest, modified_ns = sample_of(path), os.stat(path).st_mtime_ns
        # This comes second, since another process of the run may begin to write at any time.
        if record := self._writes.record_of(found):
            if record.kind not in _OLD_FILES:
                return None
            if record.kind == undo.FILE:
                digest = sample_of(str(record.file), record.offset)
            elif not record.is_current():
                digest = None
            modified_ns = record.modified_ns
        is_recent = found.place is not Place.MIRRORED and modified_ns > self._scope.began
        is_recent = is_recent and self._writes.is_changed_by_other_run(found)
        return {"found": {"name": found.name, "hash": digest, "is_recent": is_recent}}

    def tell_postponed(self) -> None:
        """State and edits are newer than the data set beside them, so the newest files count."""
        postponed, self._postponed = self._postponed, {}
        paths = sorted(postponed, key=lambda path: self._stamps[path][2], reverse=True)
        if len(paths) > _MOST_TOLD:
            self._add("uncompared")
        for path in paths[:_MOST_TOLD]:
            if use := self._before_any_write(postponed[path], path):
                self._add(use)
