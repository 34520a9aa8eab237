"""Keeps the folders of later runs out of the listings that the code before a training makes.

An app may number its folder by counting those that are there. If another run has added one since, a
later attempt would arrive at that run's number.
`looks.c` in the preloaded library reads the variable.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from ...files import undo

# It bypasses `os.environ`, which a checkpoint holds.
_VARIABLE = "UMBEL_UNLISTED"
# Linux starts no program with a variable of over 128 KiB.
_MOST_BYTES = 100_000
_NUMBER = re.compile(r"\d+")


def _numbers(name: str) -> list[int]:
    return list(map(int, _NUMBER.findall(name)))


def hide(records: Collection[undo.Record]) -> None:
    """`records` are those of the interrupted attempt."""
    own = {record.path for record in records}
    # The first of each series of names that the attempt made, by its folder and its form.
    firsts: dict[tuple[Path, str], undo.Record] = {}
    for record in sorted(records, key=lambda it: _numbers(it.path.name)):
        if record.kind == undo.ABSENT and _NUMBER.search(record.path.name):
            firsts.setdefault((record.path.parent, _NUMBER.sub("0", record.path.name)), record)
    listed = "/"
    for folder in {folder for folder, _ in firsts}:
        with contextlib.suppress(OSError):
            for path in set(folder.iterdir()) - own:
                first = firsts.get((folder, _NUMBER.sub("0", path.name)))
                is_higher = first and _numbers(path.name) > _numbers(first.path.name)
                is_later = first and path.lstat().st_ctime_ns >= first.file.stat().st_mtime_ns
                if is_higher and is_later and len(listed) < _MOST_BYTES:
                    listed += f"{folder.stat().st_ino} {path.name}/"
    if listed != "/":
        os.putenv(_VARIABLE, listed)


def show() -> None:
    os.unsetenv(_VARIABLE)
