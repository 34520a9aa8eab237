"""The paths of a mirror that all runs of a campaign share, such as `data/`."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from ...app import tree

# Beyond this, the shared files that a run has written only once are left out of its checkpoints.
_MOST_FILES, _MOST_BYTES = 1000, 16 << 20


class SharedPaths:
    """One that does not exist yet is the run's own for now. The others link to real paths."""

    def __init__(self, places: list[Path]) -> None:
        self._places = tuple(f"{place}/" for place in places)
        self._real = {place: real for place in places if (real := tree.target_of(place))}
        # Each file's time of change when it was first seen, or `None` once that has moved.
        self._first_seen: dict[str, int | None] = {}

    def real_paths(self) -> list[Path]:
        return list(dict.fromkeys(self._real.values()))

    def real_path_of(self, path: Path) -> Path:
        for place, real in self._real.items():
            if path.is_relative_to(place):
                return real / path.relative_to(place)
        return path

    def place_of(self, path: Path) -> Path:
        for place, real in self._real.items():
            if path.is_relative_to(real):
                return place / path.relative_to(real)
        return path

    def data_set(self, written: dict[str, os.stat_result | None]) -> list[str]:
        """The shared files that were written once, as by a download, if they are costly to save."""
        sizes = {}
        for path, facts in written.items():
            if facts and stat.S_ISREG(facts.st_mode) and f"{path}/".startswith(self._places):
                if self._first_seen.setdefault(path, facts.st_ctime_ns) == facts.st_ctime_ns:
                    sizes[path] = facts.st_size
                else:
                    self._first_seen[path] = None
        is_costly = len(sizes) > _MOST_FILES or sum(sizes.values()) > _MOST_BYTES
        return list(sizes) if is_costly else []
