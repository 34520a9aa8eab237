"""Notes what each round exchanges, as checksums, so that an attempt which repeats it can compare.

Each checkpoint has a file of JSON lines for the rounds that follow it, and `start` has those from
the run's beginning. Every attempt that passes that point appends to the file.

| A line with | Says |
|---|---|
| `at` | Facts of that training and round. Round 0 is all that comes before a training |
| `next` | The attempt's lines go on in that checkpoint's file |
| `left` | The attempt has left the course of the others. The text, if any, is a warning |
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

START = "start"
# Of one attempt in one file. Past that it notes only which rounds it has begun.
_MOST_BYTES = 16 << 20

# A training and a round.
Place = tuple[int, int]
Line = dict[str, Any]


@dataclass
class Round:
    # By node, type and count. `digests.py` makes the values.
    messages: dict[str, Any] = field(default_factory=dict)
    replies: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    model: int | None = None
    # How many nodes the ServerApp knew of.
    nodes: int | None = None
    # It has made something of its replies, so noise may have been drawn for them.
    is_aggregated: bool = False
    is_over: bool = False
    # A reply was an error, or came too late. Another attempt may well fare differently.
    is_irregular: bool = False

    def take(self, facts: Line) -> None:
        """What is known already stays."""
        for name, value in facts.items():
            own = getattr(self, name, ...)
            if isinstance(own, dict):
                own.update({key: it for key, it in value.items() if key not in own})
            elif own is None or own is False:
                setattr(self, name, value)


def _lines(path: Path) -> Iterator[Line]:
    with contextlib.suppress(FileNotFoundError):
        for text in path.read_bytes().splitlines():
            # A line is cut off where its attempt was killed.
            with contextlib.suppress(ValueError):
                yield json.loads(text)


def _of_format_5(line: Line, name: str) -> Line:
    """It has the arrays in the replies of the one round after the checkpoint."""
    training, number, _ = map(int, name.split("-"))
    replies = {key[8:]: [it] for key, it in line.items() if key.startswith("replies ")}
    return {"run": 0, "at": [training, number + 1], "replies": replies}


class Traces:
    def __init__(self, folder: Path, run: int) -> None:
        self._folder, self._run = folder, run
        self._file: int | None = None
        self._size = 0
        # What earlier attempts have noted from here on.
        self._earlier: list[Line] = []

    def survey(self) -> tuple[Place, list[str]]:
        """The furthest that an earlier attempt has got, and the warnings that it has left."""
        lines = [line for path in self._folder.iterdir() for line in _lines(path)]
        lines = [line for line in lines if line.get("run") != self._run]
        places = [tuple(line["at"]) for line in lines if "at" in line]
        return max(places, default=(0, 0)), [line["left"] for line in lines if line.get("left")]

    def go_on_from(self, name: str) -> dict[Place, Round]:
        """Write to that file from now on. Return the rounds that earlier attempts did after it."""
        self._earlier, names = [], [name]
        for each in names:
            gone = {self._run}
            for line in _lines(self._folder / each):
                line = line if "run" in line else _of_format_5(line, each)
                if line["run"] in gone:
                    continue
                if "left" in line:
                    gone.add(line["run"])
                elif "at" in line:
                    self._earlier.append(line)
                elif line["next"] not in names:
                    names.append(line["next"])
        self._open(name)
        rounds: dict[Place, Round] = {}
        for line in self._earlier:
            rounds.setdefault(tuple(line["at"]), Round()).take(line)
        return rounds

    def _open(self, name: str) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file, self._size = None, 0
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC
            self._file = os.open(self._folder / name, flags, 0o600)

    def _write(self, line: Line) -> None:
        """A disk that takes no writes takes no checkpoints either, and the run goes on."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._size += os.write(self._file, f"\n{json.dumps(line)}".encode())

    def note(self, place: Place, **facts: object) -> None:
        if self._size < _MOST_BYTES or not facts:
            self._write({"run": self._run, "at": place, **facts})

    def pass_checkpoint(self, name: str, place: Place) -> None:
        """Older checkpoints' files will go, so the new one gets what they say of later rounds."""
        self._write({"run": self._run, "next": name})
        self._open(name)
        self._earlier = [line for line in self._earlier if tuple(line["at"]) > place]
        for line in self._earlier:
            self._write(line)

    def leave(self, warning: str) -> None:
        self._earlier = []
        self._write({"run": self._run, "left": warning})
