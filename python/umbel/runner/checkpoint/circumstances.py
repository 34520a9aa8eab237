"""Tells the values that describe one attempt, such as a path or a time, from the experiment's."""

from __future__ import annotations

import functools
import os
import platform
import re
import time
from pathlib import PurePath
from typing import Any

from ..app import timekeeping

# A path, a date or a time of day, seconds since 1970, or a device.
_TEXT = re.compile(
    r"/|20\d\d\D?[01]\d\D?[0-3]\d|\d\d:\d\d|(?<![\da-f])1[6-9]\d{8}(?![\da-f])|^(cpu|cuda|xpu)\b"
)
_MEASUREMENT = re.compile(
    r"time|sec|durat|elaps|laten|clock|stamp|date|speed|throughput|took|wall|mem|rss|cpu|gpu|energy"
    r"|delay|overhead|battery|power|co2|emission|host|(\b|_)(t\d?|dt|ts|ms|ns|pid|now)(\b|_)|_(s|at)$",
    re.IGNORECASE,
)
_MOST_TEXT = 4096
_EPOCH_SECONDS = 1.6e9, 2.2e9
_clock_at_start = time.perf_counter()


@functools.lru_cache(4096)
def names_a_measurement(name: str) -> bool:
    """Only for comparing two attempts, where a wrong guess costs a check and no result."""
    return bool(_MEASUREMENT.search(name.replace("update", "")))


def is_clock_reading(value: object) -> bool:
    """Of the clock behind `time.monotonic` and `perf_counter`, which each host starts anew."""
    is_real = not timekeeping.keeper
    return is_real and type(value) is float and _clock_at_start <= value <= time.perf_counter()


class Circumstances:
    def __init__(self, run_id: int) -> None:
        """Comes before the app is loaded, which may be long after this module was."""
        global _clock_at_start
        _clock_at_start = time.perf_counter()
        self._ids = {run_id, os.getpid()}
        self._words = [str(run_id), *filter(lambda name: len(name) > 3, [platform.node()])]
        self._attempt = os.environ.get("UMBEL_ATTEMPT")

    def cover_number(self, value: object) -> bool:
        is_int = type(value) is int and 0 < value < 2**64
        return is_int and (value in self._ids or str(value) == self._attempt)

    def cover_text(self, value: object) -> bool:
        if not isinstance(value, str) or len(value) > _MOST_TEXT:
            return isinstance(value, PurePath)
        return bool(_TEXT.search(value)) or any(word in value for word in self._words)

    def explain(self, text: Any) -> bool:
        """Whether a text that differs between two attempts is rightly each one's own."""
        is_given = text in os.environ.values() or str(os.getpid()) in re.split(r"[\W_]", str(text))
        # Digits alone are a seed rather than a date.
        is_covered = self.cover_text(text) and not str(text).isdecimal()
        return is_covered or str(text) in self._words or is_given or os.path.lexists(text)

    def cover_in_message(self, name: str, value: Any) -> bool:
        if type(value) in (int, float):
            least, most = _EPOCH_SECONDS
            is_time = value > least and any(least < value / it < most for it in (1, 1e3, 1e6, 1e9))
            is_id = value in self._ids or "attempt" in name
            return is_time or is_id or names_a_measurement(name)
        items = value if isinstance(value, list) and value and type(value[0]) is str else [value]
        return any(map(self.cover_text, items)) or names_a_measurement(name)
