"""Sees which of the user's files a process looks for or lists, and whether they are there.

`crates/server/run-state/src/campaign/sightings.rs` compares what runs have seen.
"""

# ruff: noqa: PTH100, PTH110, PTH112, PTH116, PTH119, PTH120, PTH208
from __future__ import annotations

import fnmatch
import functools
import hashlib
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from ..app.sources import RUNNER, is_standard
from .real_writes import RealWrites
from .scope import Located, Place, Scope, is_installed

_MOST_ENTRIES = 300
# What one process tells. Beyond that in a shared folder, the rest is taken for a data set.
_MOST_NAMES, _MOST_SHARED_NAMES = 4000, 1000
# These modules look around for ends of their own: to copy a tree, or to find code.
_INCIDENTAL = {"importlib", "inspect", "linecache", "shutil", "site", "tempfile", "zipimport"}
_FINDERS = ("importlib_metadata", "pkg_resources")


def _standard_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame and is_standard(frame.f_code.co_filename):
        yield frame
        frame = frame.f_back


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_incidental(caller: types.FrameType) -> bool:
    frame: types.FrameType | None = caller
    for each in _standard_frames(caller):
        if _package_of(each) in _INCIDENTAL or each.f_code.co_name.endswith("realpath"):
            return True
        frame = each.f_back
    return (
        not frame or frame.f_code.co_filename.startswith(RUNNER) or _package_of(frame) in _FINDERS
    )


def _pattern_of(caller: types.FrameType) -> Callable[[str], object] | None:
    """Tells which names match, if a glob lists the folder. No audit event has both of these."""
    found = None
    for frame in _standard_frames(caller):
        if _package_of(frame) in ("glob", "pathlib"):
            given = frame.f_locals.get("pathname") or frame.f_locals.get("pattern")
            if isinstance(given, (str, bytes, os.PathLike)):
                last = os.path.basename(os.fsdecode(given).rstrip("/"))
                found = functools.partial(fnmatch.fnmatchcase, pat=last)
            found = found or frame.f_locals.get("match")
    return found


def watch_looks(note: Callable[[Any, types.FrameType], None]) -> None:
    """`os.path.exists` and its like raise no audit event, and all end in one of these functions."""

    def watched(usual: Any) -> Any:
        def look(path: Any, *args: object, **kwargs: object) -> object:
            if kwargs.get("dir_fd") is None:
                note(path, sys._getframe(1))
            return usual(path, *args, **kwargs)

        # A pickle finds it by these.
        look.__module__, look.__name__, look.__qualname__ = "os", usual.__name__, usual.__name__
        return look

    for name in ("stat", "lstat", "access"):
        usual = getattr(os, name)
        setattr(os, name, look := watched(usual))
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            able.update([look] * (usual in able))
        # Before Python 3.11, pathlib has its own references.
        if hasattr(accessor := getattr(pathlib, "_NormalAccessor", None), name):
            setattr(accessor, name, staticmethod(look))


class Sightings:
    def __init__(self, scope: Scope, writes: RealWrites, add: Callable[[object], None]) -> None:
        self._scope, self._writes, self._add = scope, writes, add
        self._seen: set[str] = set()
        self._listed: set[str] = set()
        self._skimmed: set[str] = set()
        self._room = {False: _MOST_NAMES, True: _MOST_SHARED_NAMES}

    def _spend(self, found: Located, names: int = 1) -> bool:
        is_shared = found.place is Place.SHARED
        self._room[is_shared] -= names
        if self._room[is_shared] < 0 and not is_shared:
            self._add("too-many")
        return self._room[is_shared] >= 0

    def _locate(self, path: str) -> Located | None:
        found = None if is_installed(path) or "/__pycache__" in path else self._scope.locate(path)
        if not found and (meant := self._scope.beyond_mirror(path.removesuffix("/_"))):
            self._add({"missed": meant})
        is_watched = found and self._scope.covers(found) and not self._scope.is_unshared(found)
        return (
            found if is_watched and found and self._room[found.place is Place.SHARED] >= 0 else None
        )

    def _is_there(self, found: Located, path: str) -> bool | None:
        """`None` if the run's own work decides that."""
        began = self._scope.began
        try:
            is_recent = os.stat(path).st_ctime_ns > began
        except OSError:
            if found.place is not Place.MIRRORED:
                return None if self._writes.is_own(found) else False
            # The run has removed the one, and its mirror was made before the other came.
            is_old = os.path.exists(found.real) and os.stat(found.real).st_ctime_ns <= began
            return None if is_old or self._scope.is_packed(found) else False
        if is_recent and found.place is Place.MIRRORED:
            # A file that has come since is borrowed, unless the run has made one of that name.
            try:
                real = os.stat(found.real)
            except OSError:
                return None
            return real.st_ctime_ns <= began or os.path.samestat(real, os.stat(path)) or None
        return None if is_recent and self._writes.is_own(found) else True

    def note_look(self, given: object, caller: types.FrameType) -> None:
        if isinstance(given, (str, bytes, os.PathLike)):
            path = os.path.abspath(os.fsdecode(given))
            # The listing has told what matters.
            is_known = path in self._seen or os.path.dirname(path) in self._listed
            if not is_known and not _is_incidental(caller):
                self.note(path)

    def note(self, path: str) -> None:
        """A folder that is there says nothing, since apps make those that they write to."""
        if path not in self._seen and (found := self._locate(path)):
            self._seen.add(path)
            is_there = self._is_there(found, path)
            if is_there is not None and not os.path.isdir(path) and self._spend(found):
                self._add({"saw": {"present" if is_there else "absent": found.name}})

    def note_missing_module(self, paths: list[str], caller: types.FrameType) -> None:
        """Libraries try many optional imports, and none of those is meant for the user's files."""
        importer = [caller, *(each.f_back for each in _standard_frames(caller))][-1]
        if importer and not is_installed(importer.f_code.co_filename):
            for path in paths:
                self.note(path)

    def note_listing(self, given: Any, caller: types.FrameType) -> None:
        if isinstance(given, int) or _is_incidental(caller):
            return
        path = os.path.abspath(os.fsdecode(given or "."))
        # A folder is named as the start of its entries' names.
        if not (inner := self._locate(f"{path}/_")):
            return
        folder, real = inner.name[:-1], os.path.dirname(inner.real)
        if not (os.path.isdir(path) and os.path.isdir(real)):
            self.note(path)
            return
        matches = _pattern_of(caller)
        # An app may list a folder for each sample.
        key = f"{path}\0{os.stat(path).st_mtime_ns}{matches}"
        if key in self._seen:
            return
        self._seen.add(key)
        # People keep everything at the top of a project.
        is_below_skimmed = os.path.dirname(path) in self._skimmed
        is_walked = is_below_skimmed and caller.f_code.co_name.endswith("walk")
        is_skimmed = not matches and (real in (*self._scope.roots, *self._scope.above) or is_walked)
        self._listed.add(path)
        self._skimmed.update([path] * is_skimmed)

        names = sorted({*os.listdir(path), *os.listdir(real)} - {"__pycache__"})
        shown = [it for it in names if not it.startswith(".") and not it.endswith(".py")]
        wanted = set() if is_skimmed else set(filter(matches, shown))
        is_large = len(names) > (_MOST_NAMES // 2 if is_skimmed else _MOST_ENTRIES)
        kept = []
        for name in names:
            # What runs write to the real folder is told apart by the server.
            if is_large and (name not in wanted or inner.place is not Place.MIRRORED):
                kept += [name] * (name in wanted)
                continue
            found = Located(folder + name, inner.place, f"{real}/{name}")
            is_there = self._is_there(found, f"{path}/{name}")
            was_there = is_there is None and self._was_there(found)
            kept += [name] * bool((is_there or was_there) and not self._scope.is_commands(found))
        if is_large:
            self._note_digest(inner, kept, is_skimmed=is_skimmed)
        elif (key := f"{path}\0{kept}{wanted}") not in self._seen:
            self._seen.add(key)
            self._note_names(inner, kept, wanted, is_skimmed=is_skimmed)

    def _was_there(self, found: Located) -> bool:
        is_old = os.path.exists(found.real) and os.stat(found.real).st_ctime_ns <= self._scope.began
        return is_old or self._scope.is_packed(found)

    def _note_digest(self, inner: Located, names: list[str], *, is_skimmed: bool) -> None:
        if names and not is_skimmed and self._spend(inner, 10):
            digest = hashlib.sha256(os.fsencode("/".join(names))).hexdigest()
            self._add({"saw": {"digested": [inner.name[:-1], digest]}})

    def _note_names(
        self, inner: Located, names: list[str], wanted: set[str], *, is_skimmed: bool
    ) -> None:
        folder, real = inner.name[:-1], inner.real[:-1]
        if self._spend(inner, 1 + len(names)):
            self._add({"saw": {"listed": [folder, names]}})
            if is_skimmed:
                self._add({"saw": {"skimmed": folder}})
            for name in filter(wanted.__contains__, names):
                if self._scope.covers(Located(folder + name, inner.place, real + name)):
                    self._add({"saw": {"present": folder + name}})
