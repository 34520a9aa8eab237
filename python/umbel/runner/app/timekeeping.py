"""Makes the app's own calls into `time` follow a simulated clock. Libraries keep the real one."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import time
import timeit
from collections.abc import Callable
from typing import Any, Protocol

from ..channel.clock import EPOCH_SECONDS, NEVER
from .sources import Sources

# The microseconds that each function gives at the simulation's start.
_READINGS = {"time": EPOCH_SECONDS * 1_000_000, "monotonic": 0, "perf_counter": 0}


class Timekeeper(Protocol):
    def read(self) -> int: ...

    def can_wait(self) -> bool: ...

    def sleep(self, micros: int, /) -> None: ...


class DeviceClock:
    """Of one message. What the ClientApp sleeps is added to the time that its device takes."""

    def __init__(self, began: int) -> None:
        self._began, self.slept = began, 0
        self._readings = itertools.count()
        self._thread = threading.get_ident()

    def read(self) -> int:
        """No two readings are equal, since apps divide by their difference."""
        return self._began + self.slept + next(self._readings)

    def can_wait(self) -> bool:
        return threading.get_ident() == self._thread

    def sleep(self, micros: int) -> None:
        self.slept = min(self.slept + micros, NEVER)


# `None` leaves the time real.
keeper: Timekeeper | None = None


def install(sources: Sources) -> None:
    """Comes before the app is imported, which may take the functions out of their module."""
    if isinstance(time.sleep, _Function):
        return
    is_own = functools.cache(sources.is_own_file)

    def of_caller() -> Timekeeper | None:
        return keeper if keeper and is_own(sys._getframe(3).f_code.co_filename) else None

    def reading(name: str, start: int, unit: Callable[[int], Any]) -> None:
        real = getattr(time, name)
        call = lambda: unit(start + own.read()) if (own := of_caller()) else real()  # noqa: E731
        setattr(time, name, _Function(real, call))

    real_sleep = time.sleep

    def sleep(seconds: float) -> None:
        own = of_caller()
        if own and own.can_wait() and seconds >= 0:
            own.sleep(round(min(float(seconds) * 1e6, NEVER)))
        else:
            real_sleep(seconds)

    for name, start in _READINGS.items():
        reading(name, start, lambda micros: micros / 1e6)
        reading(f"{name}_ns", start, lambda micros: micros * 1000)
    vars(time)["sleep"] = _Function(real_sleep, sleep)
    vars(timeit)["default_timer"] = time.perf_counter


class _Function:
    """A class that holds it does not bind it, just as with the built-in function."""

    def __init__(self, real: Callable[..., Any], call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real)
        self._call = call

    def __call__(self, *args: object) -> Any:
        return self._call(*args)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])
