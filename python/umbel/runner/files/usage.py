"""Sees which of the user's modules and files a process of a campaign's run uses, and hashes them.

Each *use* is a line of JSON. `crates/server/run-state/src/campaign/usage.rs` has their schema.
"""

# ruff: noqa: PTH100, PTH112, PTH113, PTH116, PTH120, PTH123
from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import json
import os
import platform
import shutil
import stat
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..app import platforms
from ..app.sources import RUNNER, file_of, is_standard
from ..channel.reports import Reports
from .library_reads import LibraryReads, Read
from .origins import Origin, Origins
from .real_reads import RealReads
from .real_writes import SMALL_BYTES, RealWrites
from .scope import Located, Place, Scope, is_installed
from .sightings import Sightings, watch_looks
from .stored_modules import StoredModules
from .undo import is_of_tracker

_LISTINGS, _PROGRAMS = {"os.listdir", "os.scandir"}, {"os.system", "subprocess.Popen"}
_EVENTS = frozenset(
    [
        "open",
        "ctypes.dlopen",
        "import",
        "os.remove",
        "os.rename",
        "os.utime",
        "shutil.copyfile",
        *_LISTINGS,
        *_PROGRAMS,
    ]
)
_REAL_PLACES = (Place.REAL, Place.SHARED)
_COPYFILE = shutil.copyfile.__code__
# The server takes a use that it does not know for code that could not be watched.
_UNSEEN = '"unseen"'
# With these, the app's own call fails in the same way.
_BAD_PATHS = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.EACCES, errno.EPERM),
}


class _Budget:
    """Bounds what one process hashes, since a data set may have any number of small files."""

    def __init__(self, files: int, size: int) -> None:
        self._files, self._bytes = files, size

    def spend(self, size: int) -> bool:
        self._files, self._bytes = self._files - 1, self._bytes - size
        return self._files >= 0 and self._bytes >= 0


def _stamp(meta: os.stat_result) -> tuple[int, int, int]:
    return meta.st_ino, meta.st_size, meta.st_mtime_ns


def _hash(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()


@functools.cache
def _early_modules() -> dict[str, str]:
    """The hashes of the user's modules that were there before the app, such as an editable flwr."""
    paths = {os.path.abspath(file) for file in map(file_of, list(sys.modules.values())) if file}
    return {path: _hash(path) for path in paths if not is_installed(path) and os.path.isfile(path)}


def _library_folders(module: str, file: str) -> set[str]:
    """A library keeps its configs in its package or beside it, and beside a `src` that holds it."""
    path = Path(file)
    is_package = path.name == "__init__.py"
    top, *inner = module.split(".")
    folders = list(path.parents)[max(len(inner) + is_package - 1, 0) :]
    if not folders or ((inner or is_package) and folders[0].name != top):
        return {str(path.parent)} if is_package else set()
    count = 2 if inner or is_package else 1
    count += folders[count - 1].name == "src"
    # These hold the files of everything else too.
    common = {"/", "/tmp", os.environ.get("HOME"), os.environ.get("TMPDIR")}
    return {it for it in map(str, folders[:count]) if it not in common}


def _is_runners_own(frame: types.FrameType | None) -> bool:
    """Whether the runner opens the file, for a checkpoint or to load a module, and not the app."""
    while frame and is_standard(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(RUNNER)


def _is_trackers(found: Located) -> bool:
    return found.place in _REAL_PLACES and is_of_tracker(found.name)


class Usage:
    """Lasts as long as the process, since an audit hook cannot be removed."""

    def __init__(self, scope: Scope, tell: Callable[[str], None]) -> None:
        self._scope, self._tell = scope, tell
        self._pid = os.getpid()
        self._thread = threading.local()
        self._told: set[str] = set()
        # By their paths.
        self._modules: set[str] = set()
        self._written: set[str] = set()
        self._origins = Origins(scope.run_folder)
        self._real_writes = RealWrites(scope, self._add)
        self._sightings = sightings = Sightings(scope, self._real_writes, self._add)
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._budget, self._shared_budget = _Budget(1000, 32 << 20), _Budget(100, 4 << 20)
        self._module_count = 0
        self._real_reads = RealReads(scope, self._real_writes, self._add)
        # The real files that were opened with `a+`, by their paths without links.
        self._appended: dict[str, str] = {}
        for path, digest in _early_modules().items():
            if found := scope.locate(path):
                self._add({"read": {"name": found.name, "hash": digest}})
        self._library_reads = reads = LibraryReads()
        miss = functools.partial(self._guarded, sightings.note_missing_module)
        StoredModules(scope, functools.partial(self._guarded, self._load), miss)
        watch_looks(functools.partial(self._guarded, sightings.note_look))
        audit = self._audit

        # Python calls this for every `id()` too, and a function is quicker than a method.
        def hook(event: str, args: Any) -> None:
            if event in _EVENTS:
                if reads.are_due():
                    self._note_library_reads()
                self._guarded(audit, event, args)
                if event == "open":
                    reads.announce(args[0])

        sys.addaudithook(hook)

    def _add(self, use: object, *, may_repeat: bool = False) -> None:
        line = json.dumps(use)
        # A forked process has no way to tell.
        if (may_repeat or line not in self._told) and os.getpid() == self._pid:
            self._told.add(line)
            self._tell(line)

    def _guarded(self, action: Callable[..., Any], *args: object) -> Any:
        """Never raises into the app, and does not watch its own reads."""
        if getattr(self._thread, "is_busy", False):
            return None
        self._thread.is_busy = True
        try:
            return action(*args)
        except Exception as error:
            is_bad_path = isinstance(error, OSError) and error.errno in _BAD_PATHS
            if not (is_bad_path or isinstance(error, ValueError)):
                self._tell(_UNSEEN)
            return None
        finally:
            self._thread.is_busy = False

    def _load(self, module: str, path: str) -> bytes | None:
        """Note a module. Return its stored source, if its file has something else by now."""
        if is_installed(path):
            return None
        path = os.path.abspath(path)
        self._read_origin(path)
        found = self._scope.locate(path)
        if not found or path in self._written:
            return None
        digest = None
        with contextlib.suppress(FileNotFoundError):
            if self._scope.is_own_work(found, path, os.stat(path)):
                return None
            digest = _hash(path)
        wanted, copy = self._scope.modules.get(found.name, (digest, ""))
        if not wanted:
            return None
        source = None if wanted == digest else Path(copy).read_bytes()
        self._modules.add(path)
        self._add({"read": {"name": found.name, "hash": wanted}})
        if found.name.startswith(("/", "./")):
            self._note_library(module, found)
        return source

    def _note_library(self, module: str, found: Located) -> None:
        if "." not in module:
            # Another checkout has other paths, so its files would never be compared with these.
            self._add({"imported": {"package": module, "version": os.path.dirname(found.name)}})
        if new := _library_folders(module, found.real) - self._scope.roots:
            self._scope.roots = self._scope.roots | new
            if found.place is Place.REAL:
                self._real_writes.watch(set(map(os.path.realpath, new)))

    def _audit(self, event: str, args: Any) -> None:
        # A forked process has no way to tell.
        if os.getpid() != self._pid:
            return
        if event == "import":
            # Only a compiled module is announced with its file.
            if args[1]:
                self._load(args[0], os.fsdecode(args[1]))
            return
        if event == "ctypes.dlopen":
            # A bare name is searched for among the system's libraries.
            if not (args[0] and "/" in os.fsdecode(args[0])):
                return
            event, args = "open", (args[0], None, os.O_RDONLY)
        caller = sys._getframe(3)
        if event in _LISTINGS:
            self._sightings.note_listing(args[0], caller)
            return
        if event in _PROGRAMS:
            for path in self._origins.named_in(str(args[:2])):
                self._read_origin(path)
            return
        if event == "shutil.copyfile":
            if not _is_runners_own(caller):
                self._note_origin(args[0], args[1])
            return
        file = args[1] if event == "os.rename" else args[0]
        # After a `touch`, a real file would pass for the run's own work. So it counts before that.
        flags = {"open": args[2:], "os.utime": [os.O_RDONLY]}.get(event, [os.O_WRONLY])[0]
        # A name that is relative to an open folder says nothing of where the file is.
        if event != "open" and args[-1] not in (None, -1):
            return
        if not isinstance(file, (str, bytes, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(file))
        if is_installed(path) or "/__pycache__/" in path or _is_runners_own(caller):
            return
        found = self._scope.locate(path)
        is_copying = caller.f_code is _COPYFILE
        if event == "os.utime" and (
            not found or found.place is Place.MIRRORED or path in self._written
        ):
            return
        # A real file that a run moves away is the runs' own state.
        if event == "os.rename" and found and found.place is Place.MIRRORED:
            self._note_origin(args[0], path)
        # An app that saves a snapshot of its folder does not depend on all that is in it.
        is_read = flags & os.O_ACCMODE != os.O_WRONLY and not (flags & os.O_TRUNC or is_copying)
        # Apps open logs and locks with `a+` and never read them, so the library tells of a read.
        if is_read and flags & os.O_APPEND and args[1] and found and found.place in _REAL_PLACES:
            is_read, self._appended[os.path.realpath(path)] = False, path
            self._library_reads.watch_appended()
        if is_read:
            self._read_origin(path)
        if found and not _is_trackers(found):
            if is_read:
                if not flags & os.O_CREAT:
                    self._sightings.note(path)
                self._find(found, path)
                self._read(found, path)
            # `tempfile` announces the folder in which it makes a file.
            if flags & os.O_ACCMODE != os.O_RDONLY and not os.path.isdir(path):
                self._write(found, path)

    def _note_origin(self, source: Any, target: Any) -> None:
        source, target = (os.path.abspath(os.fsdecode(each)) for each in (source, target))
        # The app's own call fails for a file that it cannot read, or moves one that no run can.
        if is_installed(source) or not os.access(source, os.R_OK):
            return
        found, origin = self._scope.locate(source), self._origins.get(source)
        if not origin and found:
            if meta := self._unread(found, source):
                origin = self._origin(found, source, meta)
            if self._is_compared(found, source):
                origin = origin or Origin(found.name, "", 0, False, False, False)
                origin = origin._replace(finding=self._real_reads.describe(found, source))
        if origin:
            try:
                self._origins.put(target, origin)
            except OSError:
                # No process would know what a read of the copy means, so the file counts now.
                self._use_origin(origin)

    def _note_library_reads(self) -> None:
        """These are hashed at the next chance, which may be long after they were opened."""
        if os.getpid() == self._pid:
            for read in self._guarded(self._library_reads.take) or []:
                self._guarded(self._note_library_read, read)
            if not self._library_reads.are_complete():
                self._guarded(self._add, "too-many")

    def _note_library_read(self, read: Read) -> None:
        path = self._appended.get(read.path, read.path)
        if is_installed(path):
            return
        self._read_origin(path)
        found = self._scope.locate(path)
        if not found or _is_trackers(found) or not self._scope.covers(found):
            return
        # The record shows what a real file was before the run's write.
        if path in self._written or self._real_writes.record_of(found):
            self._find(found, path)
            self._read(found, path)
            return
        # A library that opens a file for writing too has made the mirror copy it.
        for each in (found.real, path):
            if os.path.isfile(each) and _stamp(os.stat(each)) == read.stamp:
                self._find(found, each)
                self._read(found, each)
                return
        if read.changed_ns <= self._scope.began and self._is_replaced(found):
            # Two versions give the run a fingerprint of its own.
            for digest in ("0" * 64, "1" * 64):
                self._add({"read": {"name": found.name, "hash": digest}})

    def _is_replaced(self, found: Located) -> bool:
        """Whether someone other than the runs has changed the real file since this run began."""
        is_recent = os.stat(found.real).st_ctime_ns > self._scope.began
        return is_recent and not self._real_writes.is_changed_by_runs(found)

    def _read_origin(self, path: str) -> None:
        if origin := self._origins.take(path):
            self._use_origin(origin)

    def _use_origin(self, origin: Origin) -> None:
        if origin.finding:
            self._add(origin.finding)
        if origin.digest and self._admit(origin):
            self._count(origin)

    def _unread(self, found: Located, path: str) -> os.stat_result | None:
        """The file's status, if it counts and has not been hashed as it is now."""
        if path in self._modules or path in self._written or not self._scope.covers(found):
            return None
        meta, is_packed = os.stat(path), self._scope.is_packed(found)
        is_small = stat.S_ISREG(meta.st_mode) and (is_packed or meta.st_size <= SMALL_BYTES)
        if not is_small or self._stamps.get(path) == _stamp(meta):
            return None
        return None if self._scope.is_own_work(found, path, meta) else meta

    def _origin(self, found: Located, path: str | None, meta: os.stat_result) -> Origin:
        """It is hashed only with a `path`."""
        is_packed, is_real = self._scope.is_packed(found), found.place in _REAL_PLACES
        is_recent = is_real and meta.st_mtime_ns > self._scope.began
        is_recent = is_recent and not self._real_writes.is_only_touched(found)
        is_shared = found.place is Place.SHARED and not is_packed
        digest = _hash(path) if path else ""
        return Origin(found.name, digest, meta.st_size, is_shared, is_recent, is_packed)

    def _admit(self, origin: Origin) -> bool:
        if origin.is_shared:
            return self._shared_budget.spend(origin.size)
        fits = origin.is_packed or self._budget.spend(origin.size)
        if not fits:
            self._add("too-many")
        return fits

    def _is_compared(self, found: Located, path: str) -> bool:
        """Whether it is a real file, or a large one that the mirror shows."""
        if _is_trackers(found) or not self._scope.covers(found) or not os.path.isfile(path):
            return False
        if found.place in _REAL_PLACES:
            return path not in self._written or bool(self._real_writes.record_of(found))
        meta = os.stat(path)
        is_large = meta.st_size > SMALL_BYTES and not self._scope.is_packed(found)
        return is_large and not (
            path in self._written or self._scope.is_own_work(found, path, meta)
        )

    def _find(self, found: Located, path: str) -> None:
        if self._is_compared(found, path) and self._real_reads.note(found, path):
            self._written.add(path)

    def _read(self, found: Located, path: str) -> None:
        if (meta := self._unread(found, path)) and self._admit(
            it := self._origin(found, None, meta)
        ):
            self._stamps[path] = _stamp(meta)
            self._count(it._replace(digest=_hash(path)))

    def _count(self, origin: Origin) -> None:
        fields = {"name": origin.name, "is_shared": origin.is_shared, "is_recent": origin.is_recent}
        self._add({"read": {**fields, "hash": origin.digest}})

    def _write(self, found: Located, path: str) -> None:
        is_first = path not in self._written
        self._written.add(path)
        is_real = found.place in _REAL_PLACES
        if is_real and (self._scope.covers(found) or found.name in self._scope.modules):
            is_old = os.path.isfile(path) and os.stat(path).st_mtime_ns <= self._scope.began
            self._real_writes.follow(found, path, is_new=not is_old)
            if is_first:
                self._add({"wrote": [found.name, "replaced" if is_old else "created"]})

    def note_packages(self) -> None:
        """And all else that no event announces."""
        self._note_library_reads()
        self._guarded(self._real_reads.tell_postponed)
        self._guarded(self._real_writes.tell)
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        self._add({"imported": {"package": "Python", "version": platform.python_version()}})
        for package, version in platforms.versions_by_module().items():
            if package in sys.modules:
                self._add({"imported": {"package": package, "version": version}})

    def finish(self) -> None:
        self.note_packages()
        self._guarded(self._real_writes.finish)


class OfServerApp:
    """Tells each use at once, since the ServerApp may be killed. A plain run has no scope."""

    def __init__(self, scope_file: Path, reports: Reports) -> None:
        self._usage: Usage | None = None
        if scope_file.exists():
            with reports.guard("the files that it uses are not in its fingerprint"):
                scope = Scope(str(scope_file))
                self._usage = Usage(scope, lambda line: reports.tell("used", uses=[line]))

    def note_packages(self) -> None:
        if self._usage:
            self._usage.note_packages()

    def finish(self) -> None:
        if self._usage:
            self._usage.finish()


def prepare_workers() -> None:
    """Do once in the fork server what each of its workers would have to."""
    with contextlib.suppress(OSError):
        platforms.versions_by_module()
        _early_modules()


class OfWorker:
    """Gathers a worker's uses, which go with its replies."""

    def __init__(self, app_folder: Path) -> None:
        self._app_folder = app_folder
        self._usage: Usage | None = None
        self._lines: list[str] = []

    def begin(self, scope_file: str | None) -> None:
        """A worker serves one run, so its first message decides."""
        if scope_file and not self._usage:
            try:
                self._usage = Usage(Scope(scope_file, str(self._app_folder)), self._lines.append)
            except (OSError, ValueError):
                self._lines.append(_UNSEEN)

    def take(self) -> list[str]:
        if self._usage:
            self._usage.note_packages()
        # The app's threads may be adding more.
        lines = self._lines[:]
        del self._lines[: len(lines)]
        return lines
