"""Recognises a loop that does nothing but ask for the nodes, and so can only end if more come.

A profile function sees the calls between two polls. Any call that is not known to be idle, such as
a look at a file or a queue, means that the app may be waiting for something else.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# For a loop whose every pass is the same.
PATIENCE_SECONDS = 10.0
# For one that counts, reads the clock or has threads beside it, and so may yet end by itself.
LONG_PATIENCE_SECONDS = 7200.0
_MOST_EVENTS = 10_000
_MOST_ITEMS = 100
_RUNNER = __name__.partition(".")[0]
_LOGGERS = (
    "logging.",
    "loguru.",
    "rich.",
    "tqdm.",
    "flwr.common.logger.",
    "flwr.supercore.logger.",
)
# Their threads end no loop of the app's.
_FRAMEWORK = {_RUNNER, "flwr", "grpc", "ray", "tqdm"}
_IDLE_FUNCTIONS = {"abs", "all", "any", "format", "isinstance", "len", "max", "min", "print"}
_IDLE_FUNCTIONS |= {"repr", "round", "sleep", "sorted", "sum"}
_CONTAINERS = (dict, frozenset, list, set, str, tuple)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _outline(value: Any, depth: int) -> object:
    """Enough of a value to notice that a loop counts. It runs none of the app's code."""
    if type(value) in (bool, float, int, str):
        return hash(value) if value == value else None
    if type(value) in _CONTAINERS:
        items = list(
            itertools.islice(value.values() if type(value) is dict else value, _MOST_ITEMS)
        )
        return len(value), [_outline(each, depth - 1) for each in items if depth]
    if not depth:
        return None
    with contextlib.suppress(AttributeError):
        # A class gives a new view of its attributes each time.
        if type(attributes := object.__getattribute__(value, "__dict__")) is dict:
            return id(value), _outline(attributes, depth)
    return id(value)


class PollWatch:
    """Watches the thread that creates it, which runs the ServerApp."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._thread = threading.get_ident()
        self._earlier_threads = set(sys._current_frames())
        # So many frames lie beneath the app's.
        self._depth = len([*_stack(sys._getframe(1))])
        self._is_asking = False
        self._count: int | None = None
        self._idle_since = clock()
        # For each place in the code that polls: the app's variables there, and since when.
        self._passes: dict[object, tuple[object, float]] = {}
        self._events = 0
        self._has_read_clock = False
        # The call of a logger that is under way.
        self._logging: FrameType | None = None

    def poll(self, ask: Callable[[], Any], on_stuck: Callable[[int], None]) -> Any:
        """Return the nodes from `ask`. A loop that is stuck makes it pass their number on."""
        was_idle = sys.getprofile() == self._see
        # A profiler of the app's own stays in its place.
        can_watch = was_idle or sys.getprofile() is None
        if threading.get_ident() != self._thread or self._is_asking or not can_watch:
            return ask()
        sys.setprofile(None)
        self._is_asking = True
        try:
            nodes = ask()
        finally:
            self._is_asking = False
        # A hook must never raise into the app.
        with contextlib.suppress(Exception):
            if self._is_stuck(len(nodes), was_idle=was_idle):
                on_stuck(len(nodes))
            self._events, self._has_read_clock, self._logging = 0, False, None
            sys.setprofile(self._see)
        return nodes

    def _is_stuck(self, count: int, *, was_idle: bool) -> bool:
        now = self._clock()
        if not was_idle or count != self._count:
            self._count, self._idle_since, self._passes = count, now, {}
            return False
        frames = [*_stack(sys._getframe())][: -self._depth]
        own = [it for it in frames if _package(it) not in _FRAMEWORK]
        place = tuple((id(it.f_code), it.f_lasti) for it in own)
        scopes = [scope for it in own for scope in (it.f_locals, it.f_globals)]
        variables = [[_outline(it, 1) for it in list(scope.values())] for scope in scopes]
        is_loop = place in self._passes
        before, since = self._passes.setdefault(place, (variables, now))
        if self._has_read_clock or variables != before or self._has_threads(own):
            since = now
            self._passes[place] = variables, now
        return is_loop and (
            now - since >= PATIENCE_SECONDS or now - self._idle_since >= LONG_PATIENCE_SECONDS
        )

    def _has_threads(self, own: list[FrameType]) -> bool:
        """Whether a thread of the app's is alive. It could set a flag that ends the loop."""
        app = {_package(it) for it in own[:1]}
        for thread, frame in sys._current_frames().items():
            packages = set(map(_package, _stack(frame)))
            is_foreign = thread in self._earlier_threads or packages & _FRAMEWORK
            if thread != self._thread and (packages & app or not is_foreign):
                return True
        return False

    def _see(self, frame: FrameType, event: str, called: object) -> None:
        if self._logging:
            if event == "return" and frame is self._logging:
                self._logging = None
            return
        self._events += 1
        if event == "call" and f"{_module(frame)}.".startswith(_LOGGERS):
            self._logging = frame
        elif self._events > _MOST_EVENTS or (
            event == "c_call" and not self._is_idle(frame, called)
        ):
            sys.setprofile(None)

    def _is_idle(self, frame: FrameType, function: Any) -> bool:
        owner, module = getattr(function, "__self__", None), getattr(function, "__module__", None)
        if frame.f_globals is globals() or type(owner) in _CONTAINERS:
            return True
        if module in ("builtins", "time") and function.__name__ in _IDLE_FUNCTIONS:
            return True
        name = getattr(function, "__qualname__", "")
        if module == "time" or name.startswith(("datetime.", "timedelta.")):
            self._has_read_clock = True
            return True
        return owner is sys.stdout or owner is sys.stderr
