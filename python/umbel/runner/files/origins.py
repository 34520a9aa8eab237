"""Which of the user's files each copy came from. A copied file counts once its copy is read.

One process of a run may copy a file and another read it, so all append to one log.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple


class Origin(NamedTuple):
    name: str
    digest: str
    size: int
    is_shared: bool
    # It has changed since the run began, in a place where the run itself can write.
    is_recent: bool
    is_packed: bool
    # For a real file, the use that a read of it is. A large one has nothing else.
    finding: object = None


class Origins:
    def __init__(self, run_folder: Path) -> None:
        self._log, self._offset = run_folder / "origins", 0
        self._by_copy: dict[str, Origin] = {}

    def _catch_up(self) -> dict[str, Origin]:
        if self._log.exists() and self._log.stat().st_size > self._offset:
            with self._log.open("rb") as log:
                log.seek(self._offset)
                for line in filter(lambda line: line.endswith(b"\n"), log):
                    self._offset += len(line)
                    copy, *fields = json.loads(line)
                    self._by_copy[copy] = Origin(*fields)
        return self._by_copy

    def put(self, copy: str, origin: Origin) -> None:
        with self._log.open("ab", buffering=0) as log:
            log.write(json.dumps([copy, *origin]).encode() + b"\n")

    def get(self, copy: str) -> Origin | None:
        return self._catch_up().get(copy)

    def take(self, copy: str) -> Origin | None:
        return self._catch_up().pop(copy, None)

    def named_in(self, command: str) -> list[str]:
        """Nothing shows what another program reads, but for its command line."""
        return [copy for copy in self._catch_up() if copy.rpartition("/")[2] in command]
