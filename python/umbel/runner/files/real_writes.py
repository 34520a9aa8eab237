"""Tells what a campaign's runs have done to the user's real files from what a person has.

The preloaded library keeps the records, so they cover C libraries and child processes too.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from . import undo
from .scope import Located, Scope

_FOLDER = "written"
_MOST_TOLD = 1000


class RealWrites:
    def __init__(self, scope: Scope, add: Callable[[object], None]) -> None:
        self._scope, self._add = scope, add
        self._folder = Path(os.path.realpath(scope.run_folder / _FOLDER))
        # A shared path may be a link.
        self._shared = {Path(os.path.realpath(each)): Path(each) for each in scope.shared}
        self._told_until_ns = self._last_record_ns()
        roots = {*map(os.path.realpath, scope.roots), *map(str, self._shared)}
        undo.watch_always(
            undo.order(str(self._folder), root, scope.foreign, watch=undo.Watch.SMALL_FILES)
            for root in sorted(roots - {"/"})
        )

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

    def tell(self) -> None:
        """Of what has been made or removed since the last call. A folder stands for its files."""
        since_ns, self._told_until_ns = self._told_until_ns, self._last_record_ns()
        if since_ns == self._told_until_ns:
            return
        files = [it for it in undo.files_in(self._folder) if it.stat().st_mtime_ns >= since_ns]
        records = map(undo.read, files)
        paths = {it.path for it in records if (it.kind == undo.ABSENT) == os.path.lexists(it.path)}
        for path in sorted(it for it in paths if it.parent not in paths)[:_MOST_TOLD]:
            real = next(filter(path.is_relative_to, self._shared), None)
            found = self._scope.locate(
                str(self._shared[real] / path.relative_to(real) if real else path)
            )
            if found and self._scope.covers(found):
                self._add({"wrote": [found.name, "created"]})
