"""Tells what a campaign's runs have done to the user's real files from what a person has.

The preloaded library keeps the records, so they cover C libraries and child processes too.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

from . import undo
from .scope import Located, Place, Scope, is_installed

_FOLDER = "written"
# It has a folder for each run that has ended, with its records of files that both have written.
_BESIDE = "written-beside"
_MOST_TOLD = 1000
# Of the new files, and again of the old ones. Each is looked at after every message.
_MOST_FOLLOWED = 200
SMALL_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 14


def sample_of(path: str, offset: int = 0) -> str:
    """A file's hash. That of a large one covers only its size and pieces from all over it."""
    with Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size - file.seek(offset)
        if size <= SMALL_BYTES:
            return hashlib.sha256(file.read()).hexdigest()
        digest = hashlib.sha256(str(size).encode())
        for number in range(_SAMPLES):
            file.seek(offset + (size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()


def _written_at(record: undo.Record) -> int:
    """When the run last began to write the file anew, or else when it first opened it to write."""
    return (record.mark() if record.mark().exists() else record.file).stat().st_mtime_ns


class RealWrites:
    def __init__(self, scope: Scope, add: Callable[..., None]) -> None:
        self._scope, self._add = scope, add
        # For each file that the run has written: its name, and its stamp when it was last hashed.
        self._followed: dict[str, tuple[str, object]] = {}
        self._room = {True: _MOST_FOLLOWED, False: _MOST_FOLLOWED}
        self._folder = Path(os.path.realpath(scope.run_folder / _FOLDER))
        # A shared path may be a link.
        self._shared = {Path(os.path.realpath(each)): Path(each) for each in scope.shared}
        self._told_until_ns = self._last_record_ns()
        self.watch({*map(os.path.realpath, scope.roots), *map(str, self._shared)})

    def watch(self, roots: set[str]) -> None:
        undo.watch_always(
            undo.order(str(self._folder), root, self._scope.foreign, watch=undo.Watch.SMALL_FILES)
            for root in sorted(roots - {"/"})
        )

    def follow(self, found: Located, path: str, *, is_new: bool) -> None:
        """The run writes this file, and the server is to know what it leaves there."""
        if path not in self._followed:
            self._room[is_new] -= 1
            if self._room[is_new] >= 0 or not is_new:
                self._add({"left": [found.name, None]})
            if self._room[is_new] < 0:
                return
        self._followed[path] = found.name, None

    def record_of(self, found: Located) -> undo.Record | None:
        """There is one if any process of this run has opened the real file to write it."""
        file = self._folder / undo.record_name(os.path.realpath(found.real))
        return undo.read(file) if found.place is not Place.MIRRORED and file.exists() else None

    def is_changed_by_run(self, found: Located) -> bool:
        """Whether any process of this run has written it. The server is told so."""
        if not (record := self.record_of(found)) or record.is_current():
            return False
        self.follow(found, str(record.path), is_new=record.kind == undo.ABSENT)
        return True

    def _of_other_runs(self, name: str) -> list[undo.Record]:
        going_on = self._folder.parents[1].glob(f"*/{_FOLDER}/{name}")
        records = []
        for file in (*going_on, *self._folder.with_name(_BESIDE).glob(f"*/{name}")):
            # That run may end at any time.
            with contextlib.suppress(FileNotFoundError):
                records += [undo.read(file)] * (file.parent != self._folder)
        return records

    def is_changed_by_other_run(self, found: Located) -> bool:
        records = self._of_other_runs(undo.record_name(os.path.realpath(found.real)))
        return not all(it.is_current() for it in records)

    def is_overwritten(self, own: undo.Record) -> bool:
        """Whether another run has put something else in the file since this one wrote it."""
        own_ns = _written_at(own)
        if own.path.stat().st_mtime_ns < own_ns:
            return False
        for other in self._of_other_runs(own.file.name):
            with contextlib.suppress(FileNotFoundError):
                # If its record is of what this run wrote, that shows whether anything is lost.
                can_tell = other.modified_ns >= own_ns or own.is_current()
                if _written_at(other) >= own_ns and not (can_tell and other.is_current()):
                    return True
        return False

    def finish(self) -> None:
        """Call this once for a run, whose records are removed when it has ended."""
        others = [it for it in self._folder.parents[1].glob(f"*/{_FOLDER}") if it != self._folder]
        for file in undo.files_in(self._folder):
            with contextlib.suppress(OSError):
                self._tell_whole(undo.read(file))
            for other in others:
                with contextlib.suppress(OSError):
                    self._hand_over(undo.read(file), other)

    def _tell_whole(self, record: undo.Record) -> None:
        """Samples would miss a change to one row of a table."""
        is_large = record.path.is_file() and record.path.stat().st_size > SMALL_BYTES
        is_due = is_large and not (undo.is_of_tracker(record.path) or record.is_current())
        if is_due and (found := self._locate(record.path)):
            self._add({"left-whole": [found.name, undo.hash_of(record.path)]})

    def _hand_over(self, record: undo.Record, other: Path) -> None:
        if (other / record.file.name).exists():
            folder = other.with_name(_BESIDE) / self._folder.parent.name
            for each in (folder.parent, folder):
                each.mkdir(exist_ok=True)
            for file in filter(Path.exists, (record.mark(), record.file)):
                Path(shutil.copy2(file, folder / "draft")).replace(folder / file.name)

    def is_changed_by_runs(self, found: Located) -> bool:
        return not all(it.is_current() for it in self._records_of(found))

    def _last_record_ns(self) -> int:
        return self._folder.stat().st_mtime_ns if self._folder.exists() else 0

    def _records_of(self, found: Located) -> list[undo.Record]:
        """Those of all runs that are going on."""
        name = undo.record_name(os.path.realpath(found.real))
        return list(map(undo.read, self._folder.parents[1].glob(f"*/{_FOLDER}/{name}")))

    def is_only_touched(self, found: Located) -> bool:
        records = self._records_of(found)
        return bool(records) and all(it.kind == undo.FILE and it.is_current() for it in records)

    def is_own(self, found: Located) -> bool:
        """Whether a run has made or removed it. The server is told so."""
        is_there = os.path.lexists(found.real)
        is_own = any((it.kind == undo.ABSENT) == is_there for it in self._records_of(found))
        if is_own:
            self._add({"wrote": [found.name, "created"]})
        return is_own

    def _locate(self, path: Path) -> Located | None:
        real = next(filter(path.is_relative_to, self._shared), None)
        found = self._scope.locate(
            str(self._shared[real] / path.relative_to(real) if real else path)
        )
        return found if found and self._scope.covers(found) else None

    def _follow_unannounced(self, path: Path, *, is_new: bool) -> None:
        is_due = str(path) not in self._followed and self._room[is_new] > 0
        is_own = not (undo.is_of_tracker(path) or is_installed(str(path)))
        if is_due and is_own and path.is_file() and (found := self._locate(path)):
            self.follow(found, str(path), is_new=is_new)

    def tell(self) -> None:
        """Of what has been written since the last call."""
        self._tell_records()
        for place in self._scope.unshared_places():
            for made in itertools.islice(Path(place).rglob("*"), _MOST_FOLLOWED):
                self._follow_unannounced(made, is_new=True)
        for path, (name, told) in list(self._followed.items()):
            with contextlib.suppress(OSError):
                meta = Path(path).stat()
                stamp = meta.st_ino, meta.st_size, meta.st_ctime_ns
                if stamp != told and stat.S_ISREG(meta.st_mode):
                    self._followed[path] = name, stamp
                    self._add({"left": [name, sample_of(path)]}, may_repeat=True)

    def _tell_records(self) -> None:
        since_ns, self._told_until_ns = self._told_until_ns, self._last_record_ns()
        if since_ns == self._told_until_ns:
            return
        files = [it for it in undo.files_in(self._folder) if it.stat().st_mtime_ns >= since_ns]
        records = sorted(map(undo.read, files))
        for record in records:
            if record.kind != undo.FOLDER and not record.is_current():
                self._follow_unannounced(record.path, is_new=record.kind == undo.ABSENT)
        # A folder that has been made or removed stands for its files.
        paths = {it.path for it in records if (it.kind == undo.ABSENT) == os.path.lexists(it.path)}
        for path in sorted(it for it in paths if it.parent not in paths)[:_MOST_TOLD]:
            if found := self._locate(path):
                self._add({"wrote": [found.name, "created"]})
