"""Locks on which a thread gives up its turn, and waits in simulated time."""

from __future__ import annotations

import _thread
import threading
from typing import Any

from .clock import NEVER, Clock
from .turns import Turn

# Python's own, which can be given another lock to build on.
Reentrant: Any = vars(threading)["_PyRLock"]


class SimulatedLock:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._real = clock, _thread.allocate_lock()
        self._waiting: list[Turn] = []

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        clock, turn = self._clock, self._clock.turns.mine()
        # Without other threads that take turns, only something real can release it.
        if not (blocking and turn and clock.turns.has_several):
            return self._real.acquire(blocking, timeout)
        until = None if timeout < 0 else min(clock.now + round(timeout * 1e6), NEVER)
        self._waiting.append(turn)
        try:
            while not self._real.acquire(False):
                if turn.has_left:
                    return self._real.acquire(True, timeout)
                if until is not None and clock.now >= until:
                    return False
                clock.prepare_to_wait()
                clock.turns.wait(turn, until)
        finally:
            self._waiting.remove(turn)
        return True

    def release(self) -> None:
        self._real.release()
        for turn in self._waiting.copy():
            self._clock.turns.wake(turn)

    def locked(self) -> bool:
        return self._real.locked()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _at_fork_reinit(self) -> None:
        self._real, self._waiting = _thread.allocate_lock(), []


def reentrant(clock: Clock) -> Any:
    lock = Reentrant()
    lock._block = SimulatedLock(clock)
    return lock
