"""Gives rounds to the points of a `History` whose keys are not rounds, but times for example."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# No training has so many rounds, and `int(time.time())` is larger.
_LEAST_TIME = 10**9


def is_round(stamp: Any) -> bool:
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        return bool(stamp == int(stamp) and 0 <= stamp < _LEAST_TIME)
    return False


class Numbering:
    """A round lasts until one of its figures comes again, so a loss and the metrics that were
    added a moment after it stay together."""

    def __init__(self) -> None:
        self._round = 0
        self._columns: set[str] = set()
        self._has_clock = False
        self._seen: dict[str, int] = {}

    def news(
        self, series: Mapping[str, Sequence[tuple[Any, Any]]]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each point that has been added since the last call, with its round."""
        points = []
        for column, own in list(series.items()):
            added = own[self._seen.get(column, 0) :]
            self._seen[column] = self._seen.get(column, 0) + len(added)
            points += [(stamp, place, column, value) for place, (stamp, value) in enumerate(added)]
        for stamp, _, column, value in sorted(points, key=lambda point: point[:2]):
            metrics, before = {column: value}, self._round
            was_clock, self._has_clock = self._has_clock, self._has_clock or not is_round(stamp)
            if not self._has_clock:
                self._round = int(stamp)
            elif column in self._columns or not was_clock:
                self._round += 1
                name = "history_clock" if "clock" in series else "clock"
                metrics[name] = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp
            self._columns = (self._columns if self._round == before else set()) | {column}
            yield self._round, metrics
