"""A simulation's clock, as its ServerApp has it. `pool/book/schedule.rs` is the other side.

It moves only when the ServerApp waits. Times are microseconds since the simulation began.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TypedDict

from . import fields
from .calls import Server

# What `time.time` gives when a simulation begins: midnight of 1 January 2030, in UTC.
EPOCH_SECONDS = 1_893_456_000
NEVER = 1 << 58
# A loop that only asks, and never sleeps, would otherwise stand still for ever.
_STEP = 100_000
_MOST_IDLE_READINGS = 100_000
_STRAY_THREAD = (
    "a thread of its own exchanges messages, so its simulated time depends on this host's timing;"
    " use push_messages and pull_messages, or the tasks of a ThreadPoolExecutor"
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
        self._now = 0
        # A task of a thread pool has a time of its own, as if each had a machine.
        self._task = threading.local()
        self._main = threading.current_thread()
        self._lock = threading.RLock()
        self._has_started = False
        self._backlog: fields.Backlog = []
        self._sent: dict[str, int] = {}
        self._quiet_until: dict[str, int] = {}
        # The questions that have had no answer at this very time, and how often it has been read.
        self._asked: set[object] = set()
        self._readings = 0
        self._online: tuple[range, list[int]] = range(0), []
        self.before_moving: Callable[[], object] = lambda: None
        self.on_drawn: Callable[[str], object] = lambda _: None
        self.warn: Callable[[str], object] = lambda _: None

    @property
    def now(self) -> int:
        return getattr(self._task, "now", self._now)

    def can_wait(self) -> bool:
        """Any other thread, such as one that logs, reads the time and does not move it."""
        return threading.current_thread() is self._main or hasattr(self._task, "now")

    def move_to(self, time: int) -> None:
        if hasattr(self._task, "now"):
            self._task.now = max(self._task.now, time)
        elif time > self._now:
            self._now, self._readings = min(time, NEVER), 0
            self._asked.clear()

    def begin_task(self, time: int) -> None:
        self._task.now = time

    def end_task(self) -> int:
        end: int = vars(self._task).pop("now")
        return end

    def read(self) -> int:
        if threading.current_thread() is self._main:
            self._readings += 1
            if self._readings > _MOST_IDLE_READINGS:
                self.move_to(self._now + _STEP)
                self._readings = _MOST_IDLE_READINGS // 2
        return self.now

    def sleep(self, micros: int) -> None:
        self.before_moving()
        self.move_to(self.now + micros)

    def asked_in_vain(self, question: object) -> None:
        """The same question twice at one time is a loop that waits."""
        if hasattr(self._task, "now") or question in self._asked:
            self.move_to(self.now + _STEP)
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
        self.move_to(waited["now"])

    def save(self, server: Server) -> Saved:
        backlog = server.call("pool", {"backlog": {}}) if self._has_started else self._backlog
        return {"now": self.now, "backlog": backlog, "sent": dict(self._sent)}

    def restore(self, saved: Saved) -> None:
        self.begin_simulation()
        self._now, self._backlog = saved["now"], saved["backlog"]
