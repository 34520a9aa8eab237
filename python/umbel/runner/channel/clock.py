"""A simulation's clock, as its ServerApp has it. `pool/book/schedule.rs` is the other side.

It moves only when the ServerApp waits. Times are microseconds since the simulation began.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from . import fields
from .calls import Server
from .turns import Turns

# What `time.time` gives when a simulation begins: midnight of 1 January 2030, in UTC.
EPOCH_SECONDS = 1_893_456_000
NEVER = 1 << 58
# A loop that only asks, and never sleeps, would otherwise stand still for ever.
_STEP = 100_000
_MOST_IDLE_READINGS = 100_000
_STRAY_THREAD = (
    "a library's thread exchanges messages, or one that has waited for something real, so its"
    " simulated time depends on this host's timing"
)


class Saved(TypedDict):
    now: int
    backlog: fields.Backlog
    # When each message was sent whose reply the ServerApp has not fetched.
    sent: dict[str, int]


class Clock:
    def __init__(self, seed: Callable[[], str]) -> None:
        """`seed` gives what the devices are drawn from."""
        self._seed = seed
        self.turns = Turns()
        self._lock = threading.RLock()
        self._has_started = self.is_resumed = False
        self._backlog: fields.Backlog = []
        self._sent: dict[str, int] = {}
        self._quiet_until: dict[str, int] = {}
        # The questions that have had no answer at this very time, and how often it has been read.
        self._asked: set[object] = set()
        self._asked_at = self._readings = 0
        self._online: tuple[range, list[int]] = range(0), []
        self.before_moving: list[Callable[[], object]] = []
        self.on_drawn: Callable[[str], object] = lambda _: None
        self.on_reply: Callable[[Any], object] = lambda _: None
        self.warn: Callable[[str], object] = lambda _: None

    @property
    def now(self) -> int:
        return self.turns.now

    def can_wait(self) -> bool:
        """A library's thread reads the time, and does not move it."""
        return self.turns.mine() is not None

    def _move_to(self, time: int) -> None:
        time = min(time, NEVER)
        while self.now < time and (turn := self.turns.mine()):
            self.turns.wait(turn, time)
        self.turns.now = max(self.now, time)

    def _forget_the_past(self) -> None:
        if self._asked_at != self.now:
            self._asked_at, self._readings = self.now, 0
            self._asked.clear()

    def read(self) -> int:
        if self.can_wait():
            self._forget_the_past()
            self._readings += 1
            if self._readings > _MOST_IDLE_READINGS:
                self.sleep(_STEP)
                self._asked_at, self._readings = self.now, _MOST_IDLE_READINGS // 2
        return self.now

    def prepare_to_wait(self) -> None:
        for tell in self.before_moving:
            tell()

    def let_others_send(self) -> None:
        """So that the workers have the messages of all threads before one waits for its reply."""
        if self.turns.has_several and (turn := self.turns.mine()):
            self.turns.wait(turn, self.now)

    def sleep(self, micros: int) -> None:
        self.prepare_to_wait()
        self._move_to(self.now + micros)

    def asked_in_vain(self, question: object) -> None:
        """The same question twice at one time is a loop that waits."""
        self._forget_the_past()
        if (question := (threading.get_ident(), question)) in self._asked:
            self._move_to(self.now + _STEP)
            self._forget_the_past()
        self._asked.add(question)

    def begin_simulation(self) -> None:
        """A script's next one has devices that know nothing of the last."""
        self._has_started, self._backlog, self._online = False, [], (range(0), [])

    def start(self, server: Server) -> None:
        with self._lock:
            if not self._has_started:
                request = fields.StartClock(seed=self._seed(), backlog=self._backlog)
                if drawn := server.call("pool", {"start_clock": request}):
                    self.on_drawn(drawn)
                self._has_started = True

    def online(self, server: Server) -> tuple[list[int], int]:
        """The partitions that are online, and until when that stays so."""
        now, (span, partitions) = self.now, self._online
        if now not in span:
            self.start(server)
            partitions, until = server.call("pool", {"online": now})
            self._online = (span := range(now, until)), partitions
        return partitions, span.stop

    def sent(self, ids: list[str], times: list[int]) -> None:
        if not self.can_wait():
            self.warn(_STRAY_THREAD)
        self._sent.update(zip(ids, times))
        self._asked.clear()

    def may_have_come(self, ids: Iterable[str]) -> list[str]:
        now, quiet_until = self.now, self._quiet_until
        return [each for each in ids if quiet_until.get(each, 0) <= now]

    def waited(self, waited: fields.Waited, ended: Iterable[str]) -> None:
        """`ended` are the messages that the ServerApp no longer waits for."""
        self._quiet_until.update(waited["quiet_until"])
        for each in ended:
            self._quiet_until.pop(each, None)
            self._sent.pop(each, None)
            self._asked.clear()
        self._move_to(waited["now"])

    def save(self, server: Server) -> Saved:
        backlog = server.call("pool", {"backlog": {}}) if self._has_started else self._backlog
        return {"now": self.now, "backlog": backlog, "sent": dict(self._sent)}

    def restore(self, saved: Saved) -> None:
        self.begin_simulation()
        self.is_resumed = True
        self.turns.now, self._backlog = saved["now"], saved["backlog"]
