"""Makes a process import the app from its run's own tree, whichever way leads to the code.

The tree is a mirror of the submitter's folder, or else a copy of the FAB. `own_copy.rs` and
`preload.rs` in `crates/common/host` are the other side.
"""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..channel.frames import LIBC
from .imports import ask_later_finders

FOLDER, SOURCE = "UMBEL_APP_DIR", "UMBEL_APP_SOURCE"
_WORKPLACE, _WORKPLACE_SOURCE = "UMBEL_MIRROR_DIR", "UMBEL_MIRROR_SOURCE"
VARIABLES = FOLDER, SOURCE, _WORKPLACE, _WORKPLACE_SOURCE, "UMBEL_PLACES"

_MOST_PATH_BYTES = 4096

_is_disguised = getattr(LIBC, "umbel_is_disguised", None)


def has_library() -> bool:
    return bool(_is_disguised)


def is_disguised(path: str | os.PathLike[str]) -> bool:
    """Whether it is a link to a real file or folder, which only looks like the run's own."""
    return bool(_is_disguised and _is_disguised(os.fsencode(path)))


def own_entries(folder: str) -> list[os.DirEntry[str]]:
    """A folder's entries without the disguised links, of which there may be any number."""
    list_only_own = getattr(LIBC, "umbel_list_only_own", lambda _: None)
    list_only_own(1)
    try:
        return list(os.scandir(folder))
    finally:
        list_only_own(0)


def target_of(path: Path) -> Path | None:
    """The real path behind a link, also behind one that is disguised."""
    target = ctypes.create_string_buffer(_MOST_PATH_BYTES)
    is_link = _is_disguised and LIBC.umbel_read_link(os.fsencode(path), target)
    return (path.parent / os.fsdecode(target.value)).resolve() if is_link else None


class _Mirror:
    def __init__(self, folder: Path, source: Path) -> None:
        self._folder, self._source = folder, source
        # A Python environment inside the folder is none of the user's code.
        prefixes = {Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)}
        self._environments = [each for each in prefixes if source in each.parents]

    def place_of(self, entry: str) -> str:
        """The mirror's path for one in the submitter's folder, and any other as it is."""
        if not isinstance(entry, str) or "-packages" in entry or not Path(entry).is_absolute():
            return entry
        real = Path(os.path.realpath(entry))
        is_foreign = any(map(real.is_relative_to, [self._folder, *self._environments]))
        if is_foreign or not real.is_relative_to(self._source):
            return entry
        place = self._folder / real.relative_to(self._source)
        return str(place) if place.exists() else entry

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Some editable installs have a finder of their own, which comes after Python's."""
        spec = ask_later_finders(self, name, path, target)
        if spec and spec.origin and (place := self.place_of(spec.origin)) != spec.origin:
            return importlib.util.spec_from_file_location(name, place)
        return spec

    def install(self) -> None:
        sys.path[:] = map(self.place_of, sys.path)
        # For the programs that the app starts.
        if entries := os.environ.get("PYTHONPATH"):
            os.environ["PYTHONPATH"] = os.pathsep.join(
                map(self.place_of, entries.split(os.pathsep))
            )
        standard: Any = importlib.machinery.PathFinder
        if standard in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(standard) + 1, self)


def enter() -> Path | None:
    """Return the app's folder, unless the run uses the installed app itself."""
    if not (folder := os.environ.get(FOLDER)):
        return None
    if not has_library():
        raise RuntimeError(
            "Python has not loaded the library in LD_PRELOAD, without which the run could write "
            "to files that are not its own. It must be linked dynamically, and see /proc"
        )
    LIBC.umbel_keep_places()
    if source := os.environ.get(SOURCE):
        _Mirror(Path(folder), Path(source)).install()
    # The user's libraries in the working directory write beside their code too. This comes second,
    # since only the app's tree has the stored code.
    if source := os.environ.get(_WORKPLACE_SOURCE):
        _Mirror(Path(os.environ[_WORKPLACE]), Path(source)).install()
    return Path(folder)


def explain_missing(chain: Sequence[BaseException]) -> str | None:
    """Why a file beside the code is missing, where the run has only the FAB."""
    folder = os.environ.get(FOLDER)
    missing = [str(each) for each in chain if isinstance(each, FileNotFoundError)]
    if not folder or os.environ.get(SOURCE) or not any(folder in text for text in missing):
        return None
    return (
        "the file was not packed into the app's FAB, and the folder that the app was submitted"
        " from is not at hand here"
    )
