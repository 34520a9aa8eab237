"""Says which files count for a run's fingerprint, and what they are called there.

`crates/server/server/src/launcher/used_files.rs` writes the file that this reads. Paths are plain
strings here, since every `open` of the app comes by.
"""

# ruff: noqa: PTH116, PTH118, PTH120, PTH123
from __future__ import annotations

import contextlib
import enum
import filecmp
import fnmatch
import functools
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..app.sources import RUNNER

_PYTHON_FOLDERS = tuple(
    f"{prefix}/{name}"
    for prefix in (sys.prefix, sys.base_prefix)
    for name in ("bin/flwr", "lib/python", "lib64/python", "pyvenv.cfg")
)


class Place(enum.Enum):
    """How a process reaches a file."""

    # In the unpacked FAB.
    INSTALLED = enum.auto()
    # In the run's mirror, where a write leaves the real file alone.
    MIRRORED = enum.auto()
    # Directly, so that the run may have written it.
    REAL = enum.auto()
    SHARED = enum.auto()


class Located(NamedTuple):
    # As the fingerprint has it: `a.py` in the app, `./a.py` in the project, or an absolute path.
    name: str
    place: Place
    # The path outside the mirror.
    real: str


def is_installed(path: str) -> bool:
    """Whether it is Python's own, an installed package's or the runner's."""
    is_package = "/site-packages/" in path or "/dist-packages/" in path
    return is_package or path.startswith((RUNNER, *_PYTHON_FOLDERS))


def _inside(path: str, folder: str | None) -> str | None:
    """The rest of the path. The root folder holds no project."""
    return path[len(folder) + 1 :] if folder and path.startswith(f"{folder}/") else None


def _is_in_any(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or _inside(path, folder) for folder in folders)


_real_folder = functools.lru_cache(maxsize=4096)(os.path.realpath)


class Scope:
    def __init__(self, file: str, installed: str | None = None) -> None:
        with open(file, encoding="utf-8") as text:
            told = json.load(text)
        self.run_folder = Path(file).parent
        self.began: int = told["began"]
        self.modules: dict[str, tuple[str, str]] = told["modules"]
        self._working_dir = told["working_dir"]
        # Where the app's folder is not at hand, the FAB is all that there is of it.
        self._app = told["app_folder"] or told["installed"]
        self._installed = {told["installed"], installed}
        self._packed = set(told["packed"])
        self._mirror, self._mirrored_working_dir, self._mirrored_app = (
            told[key] and _real_folder(told[key])
            for key in ("mirror", "mirrored_working_dir", "mirrored_app")
        )
        self.shared = [os.path.normpath(path) for path in told["shared"]]
        self._inputs = [os.path.normpath(pattern).split("/") for pattern in told["inputs"]]
        self.foreign = told["foreign"]
        self._command_files = set(told.get("command_files", ()))
        # The folders whose small files count. Those of the user's libraries join them.
        self.roots: set[str] = {self._working_dir, self._app, told["campaign_folder"]} - {None}
        # The folders above the working directory that the mirror shows, from the nearest.
        self.above: list[str] = []
        if self._mirrored_working_dir:
            levels = len(Path(self._mirrored_working_dir).relative_to(self._mirror).parts)
            self.above = list(map(str, Path(self._working_dir).parents))[:levels]

    def locate(self, path: str) -> Located | None:
        """`path` is absolute. Returns `None` for a file in Umbel's own folders."""
        found = self._locate(path)
        if found is None or found.name.startswith("/"):
            # The project may have been reached through a link, such as a cluster's /home.
            folder, name = os.path.split(path)
            resolved = self._locate(os.path.join(_real_folder(folder), name))
            if resolved and not resolved.name.startswith("/"):
                return resolved
        return found

    def _locate(self, path: str) -> Located | None:
        real, place = path, Place.REAL
        if name := _inside(path, self._mirrored_app):
            real, place = f"{self._app}/{name}", Place.MIRRORED
        elif self._mirrored_working_dir and _inside(path, self._mirror):
            inner = os.path.relpath(path, self._mirrored_working_dir)
            real, place = os.path.normpath(os.path.join(self._working_dir, inner)), Place.MIRRORED
        elif name := next(filter(None, (_inside(path, it) for it in self._installed)), None):
            return Located(name, Place.INSTALLED, path) if name in self._packed else None
        elif _is_in_any(path, self.foreign):
            return None
        if _is_in_any(real, self.shared):
            place = Place.SHARED
        if name := _inside(real, self._app):
            return Located(name, place, real)
        name = _inside(real, self._working_dir)
        return Located(f"./{name}" if name else real, place, real)

    def beyond_mirror(self, path: str) -> str | None:
        """The real file that was meant, if the path has left the mirror at its top."""
        if not self.above or _inside(path, self._mirror) or not _is_in_any(path, self.foreign):
            return None
        inner = os.path.relpath(path, self._mirrored_working_dir)
        real = os.path.normpath(os.path.join(self._working_dir, inner))
        return real if "/." not in real and os.path.lexists(real) > os.path.lexists(path) else None

    def unshared_places(self) -> list[str]:
        """Where the mirror has the shared folders that the run is the first to make."""
        missing = (it for it in self.shared if self.above and not os.path.lexists(it))
        names = (os.path.relpath(it, self._working_dir) for it in missing)
        return [os.path.normpath(os.path.join(self._mirrored_working_dir, it)) for it in names]

    def is_packed(self, found: Located) -> bool:
        return found.name in self._packed

    def is_commands(self, found: Located) -> bool:
        return found.real in self._command_files

    def is_unshared(self, found: Located) -> bool:
        """Whether it is in a shared folder that the run is the first to make."""
        roots = (each for each in self.shared if _is_in_any(found.real, [each]))
        return found.place is Place.SHARED and not any(map(os.path.exists, roots))

    def covers(self, found: Located) -> bool:
        """Whether a file that is not a module counts, if it is small."""
        # The server compares the app's `pyproject.toml` itself, and hashes the inputs.
        if found.name == "pyproject.toml":
            return False
        # Adding a seed is no change to the experiment, and neither is a line in its log.
        if self.is_commands(found):
            return False
        if self.is_packed(found):
            return True
        # An absolute path to what lies above may as well lead to a tool's files.
        above = self.above if found.place is not Place.REAL else []
        roots = (*self.roots, *above, *self.shared)
        paths = [*filter(None, (_inside(found.real, root) for root in roots))]
        paths += [found.real[1:]] * ("/" in above)
        # Tools keep their state in hidden folders. A tracker reads `.git`, for one.
        is_visible = any("/." not in f"/{os.path.dirname(path)}" for path in paths)
        return is_visible and not self._is_input(found.real.split("/"))

    def _is_input(self, parts: list[str]) -> bool:
        return any(
            len(parts) >= len(pattern) and all(map(fnmatch.fnmatchcase, parts, pattern))
            for pattern in self._inputs
        )

    def is_own_work(self, found: Located, path: str, meta: os.stat_result) -> bool:
        """Whether the run made the file in its mirror, which is complete when it begins."""
        if found.place is not Place.MIRRORED or meta.st_ctime_ns <= self.began:
            return False
        with contextlib.suppress(OSError):
            # The mirror shows the real file, which a person has edited.
            if os.path.samestat(meta, os.stat(found.real)):
                return False
            # A `touch` or a `chmod` gives the mirror a copy, which is still the user's file.
            return not filecmp.cmp(path, found.real, shallow=False)
        return True
