"""Keeps track of an app's trainings, and reports the figures of each round."""

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from .reports import Reports

Source = Literal["train", "evaluate", "server"]
# A number travels as its `repr`, which is exact and can be NaN.
Figure = str | list[str]

MOST_KEYS = 1000
MOST_NUMBERS = 5000
LONGEST_KEY = 200
LOST = "not all of the app's figures were recorded"


def _number(value: Any) -> str:
    if isinstance(value, (str, bytes)):
        raise TypeError("text is not a figure")
    return repr(float(value))


def _figures(metrics: Mapping[Any, Any]) -> dict[str, Figure]:
    """The numbers and lists of numbers, within the limits. The longest lists are left out first."""
    found: list[tuple[int, str, Figure]] = []
    for key, value in metrics.items():
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            plain = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(plain, (list, tuple)):
                found.append((len(plain), str(key), [_number(each) for each in plain]))
            else:
                found.append((1, str(key), _number(plain)))
    figures: dict[str, Figure] = {}
    room = MOST_NUMBERS
    for size, key, figure in sorted(found, key=lambda entry: entry[0]):
        if size <= room and len(key.encode(errors="replace")) <= LONGEST_KEY:
            figures[key.encode(errors="replace").decode()] = figure
            room -= size
        if len(figures) == MOST_KEYS:
            break
    return figures


class Recorder:
    """A training is one call of `Strategy.start`, `Server.fit` or `DefaultWorkflow`.

    In a loop of the app's own, a training begins where the round number falls.
    """

    def __init__(self, reports: Reports, own_file: Path) -> None:
        self.reports = reports
        # The arrays of the last training, by key, each in NumPy's file format.
        self.model: dict[str, bytes] = {}
        self._lock = threading.RLock()
        self._training = 0
        self._depth = 0
        self._messages = 0
        self._messages_at_last_figure = 0
        self._last_rounds: dict[str, int] = {}
        self._told: dict[tuple[Source, int], dict[str, Figure]] = {}
        self._own_file = own_file
        self._own_offset = 0
        self._own_lines = 0

    @property
    def is_in_training(self) -> bool:
        return self._depth > 0

    def count_messages(self, count: int) -> None:
        with self._lock:
            self._messages += count

    def begin(self) -> None:
        """Begin a training that was noticed only by its first figure."""
        with self._lock:
            self._begin(self._messages_at_last_figure)

    def _begin(self, first_message: int) -> None:
        self._training += 1
        self.model, self._last_rounds, self._told = {}, {}, {}
        self.reports.tell("training", number=self._training, first_message=first_message)

    @contextlib.contextmanager
    def training(self) -> Iterator[bool]:
        """Yield whether this is the outermost call. One that it makes is part of its training."""
        with self._lock:
            is_outermost = self._depth == 0
            if is_outermost:
                self.read_own_file()
                self._begin(self._messages)
            self._depth += 1
        try:
            yield is_outermost
        finally:
            with self._lock:
                self.read_own_file()
                self._depth -= 1

    def record(self, source: Source, number: Any, metrics: Any) -> None:
        with self._lock, self.reports.guard(LOST):
            if metrics is not None:
                # An extra evaluation after the last round must not hide that round's training.
                leads = source == "train" or "train" not in self._last_rounds
                self._record(source, int(number), metrics, source if leads else None)

    def _record(self, source: Source, number: int, metrics: Any, counter: str | None) -> None:
        if not 0 <= number < 2**32:
            raise ValueError(f"{number} is not a round")
        has_fallen = counter is not None and number < self._last_rounds.get(counter, 0)
        if self._training == 0 or (has_fallen and not self.is_in_training):
            self.begin()
        self._last_rounds[counter or source] = number
        self._messages_at_last_figure = self._messages
        told = self._told.setdefault((source, number), {})
        news = {key: new for key, new in _figures(metrics).items() if told.get(key) != new}
        if news:
            told.update(news)
            fields = {"training": self._training, "source": source, "round": number}
            self.reports.tell("figures", **fields, values=news)

    def read_own_file(self, *, to_the_end: bool = False) -> None:
        """Record the lines that the app has added to its `metrics.jsonl`."""
        with self._lock, self.reports.guard(LOST), contextlib.suppress(FileNotFoundError):
            with self._own_file.open("rb") as file:
                # The app may write the whole file anew.
                if file.seek(0, 2) < self._own_offset:
                    self._own_offset = self._own_lines = 0
                file.seek(self._own_offset)
                lines = file.readlines()
            for line in lines:
                if to_the_end or line.endswith(b"\n"):
                    self._own_offset += len(line)
                    self._own_lines += 1
                    self._read_own_line(line)

    def _read_own_line(self, line: bytes) -> None:
        if not line.strip():
            return
        try:
            metrics = json.loads(line)
            number = metrics.pop("round")
            if number != int(number):
                raise ValueError(number)
            self._record("server", int(number), metrics, "own file")
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
            self.reports.warn_once(
                "own file",
                f"line {self._own_lines} of {self._own_file.name} was left out, as are others like"
                ' it: each line must be an object such as {"round": 3, "accuracy": 0.9}',
            )
