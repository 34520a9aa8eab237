"""Lets a ServerApp's threads run one at a time, in the order of simulated time.

A thread keeps its turn until it waits. The turn then goes to the thread that is due first, and the
clock jumps to that time. So nothing depends on how this host schedules them.
"""

from __future__ import annotations

import _thread
import contextlib
import heapq
import itertools
import os
import threading
import time
from collections.abc import Iterator

# A background thread that has used no core for so long waits for something real, such as a socket.
_MOST_IDLE_SECONDS = 2.0


class Turn:
    """One thread's part."""

    def __init__(self, *, is_background: bool = False) -> None:
        self.gate = _thread.allocate_lock()
        self.gate.acquire()
        # Of its latest entry in the queue.
        self.ticket: int | None = None
        self.is_background, self.has_left = is_background, False
        self.cpu_clock: int | None = None
        # What it has spent in waits with a timeout, simulated or real.
        self.seconds_waited = 0.0


class Turns:
    def __init__(self) -> None:
        self.now = 0
        self._mutex, self._local = _thread.RLock(), threading.local()
        self._queue: list[tuple[int, int, Turn]] = []
        self._tickets = itertools.count()
        self._holder: Turn | None = Turn()
        self._local.turn, self._members = self._holder, {self._holder}
        os.register_at_fork(after_in_child=lambda: vars(self._local).clear())

    def mine(self) -> Turn | None:
        """`None` for a thread that takes no part, such as a library's."""
        turn: Turn | None = getattr(self._local, "turn", None)
        return None if not turn or turn.has_left else turn

    @property
    def has_several(self) -> bool:
        return len(self._members) > 1

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """The thread keeps its turn, and its waits are real."""
        turn, self._local.turn = getattr(self._local, "turn", None), None
        try:
            yield
        finally:
            self._local.turn = turn

    def add(self, *, is_background: bool) -> Turn:
        """For a thread that is about to start."""
        with self._mutex:
            self._members.add(turn := Turn(is_background=is_background))
            self._enqueue(turn, self.now)
        return turn

    def enter(self, turn: Turn) -> None:
        self._local.turn, turn.cpu_clock = turn, time.pthread_getcpuclockid(threading.get_ident())
        self._await(turn)

    def leave(self, turn: Turn) -> None:
        with self._mutex:
            self._members.discard(turn)
            turn.has_left, turn.ticket = True, None
            if self._holder is turn:
                self._hand_on()

    def wait(self, turn: Turn, until: int | None) -> None:
        """May return early, also without a call of `wake`."""
        with self._mutex:
            if turn.has_left:
                return
            if until is not None and turn.ticket is None:
                self._enqueue(turn, until)
            self._hand_on()
        self._await(turn)

    def wake(self, turn: Turn) -> None:
        with self._mutex:
            if not turn.has_left:
                self._enqueue(turn, self.now)
            if not self._holder:
                self._hand_on()

    def stop(self) -> None:
        """From here on, all threads run as they like."""
        with self._mutex:
            for turn in self._members:
                turn.has_left = True
                if turn.gate.locked():
                    turn.gate.release()
            self._members, self._queue, self._holder = set(), [], None

    def _enqueue(self, turn: Turn, time: int) -> None:
        turn.ticket = next(self._tickets)
        heapq.heappush(self._queue, (time, turn.ticket, turn))

    def _hand_on(self) -> None:
        self._holder = None
        while self._queue and not self._holder:
            time, ticket, turn = heapq.heappop(self._queue)
            if ticket == turn.ticket:
                self.now, self._holder, turn.ticket = max(self.now, time), turn, None
                turn.gate.release()

    def _await(self, turn: Turn) -> None:
        seen = None
        try:
            while not turn.gate.acquire(timeout=_MOST_IDLE_SECONDS):
                with self._mutex:
                    holder = self._holder
                    if holder and holder.is_background and holder.cpu_clock is not None:
                        last, seen = seen, (holder, time.clock_gettime(holder.cpu_clock))
                        if last and last[0] is holder and seen[1] - last[1] < 0.01:
                            self.leave(holder)
        except BaseException:
            # A signal is ending the run.
            self.stop()
            raise
