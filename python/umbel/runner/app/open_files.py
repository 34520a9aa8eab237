"""Writes out what the app's open files still have in their buffers."""

import gc
import io
from collections.abc import Iterable
from typing import Any

from ..channel.frames import LIBC


def find() -> list[Any]:
    """This sees only the objects that are newer than the fork."""
    kinds = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]


def flush(files: Iterable[Any]) -> bool:
    """Return whether all were open."""
    are_open = True
    for file in files:
        try:
            file.flush()
        except (AttributeError, OSError, RuntimeError, ValueError):
            are_open = False
    return are_open


def flush_all() -> None:
    flush(find())
    LIBC.fflush(None)
