"""What the rounds of a hand-written loop have cost.

Its messages need not name the rounds of its `metrics.jsonl`, so a round ends with its first line.
"""

from __future__ import annotations

import time
from typing import NamedTuple

from ..channel.grid import RunnerGrid, Spent
from ..channel.reports import Reports


class _Mark(NamedTuple):
    seconds: float = 0.0
    sent: int = 0
    received: int = 0
    batches: int = 0


# In plain data: the mark, what the grid has counted, and each round's costs.
Saved = tuple[tuple[float, int, int, int], tuple[int, int, int], dict[int, dict[str, str]]]


class Costs:
    def __init__(self, grid: RunnerGrid, reports: Reports) -> None:
        self._grid, self._reports = grid, reports
        self._mark, self._training, self._disowned = _Mark(), 0, 0
        self._told: dict[int, dict[str, str]] = {}
        self._restored: dict[int, dict[str, str]] = {}
        self._is_withdrawn = False

    def _now(self) -> _Mark:
        clock, spent = self._grid.clock, self._grid.spent
        real = time.monotonic() - spent.first_sent_at if spent.first_sent_at else 0.0
        return _Mark(clock.now / 1e6 if clock else real, spent.sent, spent.received, spent.batches)

    def pass_over(self) -> None:
        """A strategy has trained, whose messages say what its rounds have cost."""
        self._mark = self._now()

    def disown(self, training: int) -> None:
        """Neither its messages nor the time of its figures say when its rounds ended."""
        if training != self._disowned:
            self._disowned = training
            values = {"unknown": "1"}
            self._reports.tell("figures", training=training, source="round", round=1, values=values)

    def note(self, training: int, rounds: list[int]) -> None:
        """Lines of these rounds have just been read."""
        if training != self._training:
            self._training, self._told, self._is_withdrawn = training, {}, False
        new = [each for each in dict.fromkeys(rounds) if each and each not in self._told]
        for number in [each for each in new if each in self._restored]:
            self._tell(number, self._restored.pop(number))
            new.remove(number)
        if not new or self._is_withdrawn:
            return
        now = self._now()
        # Lines that come in a burst, or from an earlier attempt, do not say when a round ended.
        if not now.batches or (len(new) > 1 and now.batches > self._mark.batches + 1):
            self._is_withdrawn = True
            self._tell(new[0], {"withdrawn": "1"})
            return
        for number in new:
            costs = {
                "seconds": round(now.seconds - self._mark.seconds, 6),
                "bytes-sent": now.sent - self._mark.sent,
                "bytes-received": now.received - self._mark.received,
            }
            self._mark = now
            self._tell(number, {name: repr(float(it)) for name, it in costs.items()})

    def _tell(self, number: int, values: dict[str, str]) -> None:
        self._told[number] = values
        fields = {"training": self._training, "source": "round", "round": number}
        self._reports.tell("figures", **fields, values=values)

    def save(self) -> Saved:
        spent = self._grid.spent
        seconds, sent, received, batches = self._mark
        counted = spent.batches, spent.sent, spent.received
        return (seconds, sent, received, batches), counted, {**self._restored, **self._told}

    def restore(self, saved: Saved) -> None:
        """Comes after the messages that were on their way have been sent again."""
        mark, counted, self._restored = saved
        self._mark, self._grid.spent = _Mark(*mark), Spent(*counted)
