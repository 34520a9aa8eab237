"""The local variables of the app's functions that are running, and its other threads."""

from __future__ import annotations

import ctypes
import sys
import threading
import types
from collections.abc import Collection, Iterator
from typing import Any

from ...app.sources import Sources
from .attributes import dotted, is_special
from .kind import Kind, UnsavableError


class Locals:
    """Of one call, without the variables in `left_out`."""

    def __init__(self, frame: types.FrameType, left_out: Collection[str] = ()) -> None:
        self.frame, self._left_out = frame, left_out
        self.name = frame.f_code.co_name

    def read(self) -> dict[str, Any]:
        variables = self.frame.f_locals.items()
        return {key: it for key, it in variables if not (is_special(key) or key in self._left_out)}

    def write(self, state: dict[str, Any]) -> None:
        variables = self.frame.f_locals
        for name, value in state.items():
            variables[name] = value
        # Before Python 3.13, that has changed only a copy.
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), ctypes.c_int(0))


LOCALS = Kind(dotted(Locals.read), Locals.read, Locals.write)


def _own_frames(frame: types.FrameType | None, sources: Sources) -> Iterator[types.FrameType]:
    while frame:
        if sources.is_own_file(frame.f_code.co_filename) and frame.f_code.co_name != "<module>":
            yield frame
        frame = frame.f_back


def callers(sources: Sources) -> list[Locals]:
    """Outermost first."""
    return [Locals(frame) for frame in reversed(list(_own_frames(sys._getframe(), sources)))]


def require_no_own_threads(sources: Sources) -> None:
    for number, top in sys._current_frames().items():
        if number != threading.get_ident() and (frame := next(_own_frames(top, sources), None)):
            raise UnsavableError(f"another thread is still running {frame.f_code.co_name}")
