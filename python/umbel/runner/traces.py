"""Notes what is exchanged in the round after a checkpoint, so that a resumed run can compare."""

from __future__ import annotations

import collections
import contextlib
import json
from pathlib import Path
from typing import Literal

Side = Literal["messages", "replies"]


class Trace:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_whole = True
        self._counts: collections.Counter[str] = collections.Counter()
        self._own: dict[str, str] = {}
        self._earlier: dict[str, str] = {}
        with contextlib.suppress(OSError):
            for line in path.read_bytes().splitlines():
                # A line is cut off where its attempt was killed.
                with contextlib.suppress(ValueError):
                    self._earlier = json.loads(line) | self._earlier

    def add(self, side: Side, entries: list[tuple[int, str, str]]) -> None:
        """Each entry has a node, a message type, and a hash."""
        new = {}
        for node, message_type, digest in entries:
            key = f"{side} {node} {message_type}"
            self._counts[key] += 1
            new[f"{key} {self._counts[key]}"] = digest
        self._own.update(new)
        if self._is_whole:
            with contextlib.suppress(OSError), self._path.open("a", encoding="ascii") as file:
                file.write(f"\n{json.dumps(new)}")

    def note_loss(self) -> None:
        """What follows a lost node or reply is nothing that a later attempt should repeat."""
        self._is_whole = False

    def matched(self, side: Side) -> bool | None:
        """Whether all that an earlier attempt has noted came again. `None` if it noted nothing."""
        earlier = {key: digest for key, digest in self._earlier.items() if key.startswith(side)}
        return earlier.items() <= self._own.items() if earlier else None
