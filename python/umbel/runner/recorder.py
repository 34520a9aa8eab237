"""Keeps track of an app's trainings, and reports the figures of each round."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Union

from .reports import Reports

Source = Literal["train", "evaluate", "server"]
# A number travels as its `repr`, which is exact and can be NaN.
Figure = Union[str, list[str]]

MOST_KEYS = 1000
MOST_NUMBERS = 5000
LONGEST_KEY = 200
LOST = "not all of the app's figures were recorded"
_SIDE_BY_SIDE = "it had several trainings at once, and its results are of the one that began last"
_TRAINED_ON = (
    "it went on training by hand after its last strategy had returned, and its final model and"
    " the strategy's figures are from before that"
)
# So much of what has been read of the app's file is compared, to notice a rewrite.
_TAIL_BYTES = 4096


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


@dataclass
class Training:
    """One call of `Strategy.start`, `Server.fit` or `DefaultWorkflow`.

    In a loop of the app's own, a training begins where the round number falls.
    """

    number: int
    # Its arrays by key, each in NumPy's file format.
    model: dict[str, bytes] = field(default_factory=dict)
    # The first `History` that it writes to. An app may keep others for its own purposes.
    history: Any = None
    last_rounds: dict[Source, int] = field(default_factory=dict)
    last_rounds_of_server_keys: dict[str, int] = field(default_factory=dict)
    told: dict[tuple[Source, int], dict[str, Figure]] = field(default_factory=dict)
    has_returned: bool = False
    is_followed_by_more: bool = False


@dataclass
class Call:
    """The outermost call of a thread that is training."""

    training: Training
    # How many trainings it has held, as when a subclass calls `super().start` twice.
    count: int = 1


class Recorder:
    def __init__(self, reports: Reports, own_file: Path) -> None:
        self.reports = reports
        self.latest = Training(0)
        self._lock = threading.RLock()
        self._calls: dict[int, Call] = {}
        self._messages = 0
        self._messages_at_last_figure = 0
        self._own_file = own_file
        self._own_offset = 0
        self._own_tail = b""
        self._own_lines = 0

    @property
    def call(self) -> Call | None:
        return self._calls.get(threading.get_ident())

    @property
    def current(self) -> Training:
        return self.call.training if self.call else self.latest

    def count_messages(self, count: int) -> None:
        with self._lock:
            self._messages += count

    def note_train_reply(self) -> None:
        with self._lock:
            self.latest.is_followed_by_more |= self.latest.has_returned and not self._calls

    def begin(self, *, is_noticed_late: bool = False) -> Training:
        """One that is noticed only by its first figure began after the figure before that."""
        with self._lock:
            first_message = self._messages_at_last_figure if is_noticed_late else self._messages
            self.latest = Training(self.latest.number + 1)
            self.reports.tell("training", number=self.latest.number, first_message=first_message)
            if self.call:
                self.call.training = self.latest
                self.call.count += 1
            return self.latest

    @contextlib.contextmanager
    def training(self) -> Iterator[Call | None]:
        """Yield the call if it is its thread's outermost."""
        with self._lock:
            self.read_own_file()
            outermost = None
            if not self.call:
                if self._calls:
                    self.reports.warn_once("threads", _SIDE_BY_SIDE)
                outermost = self._calls[threading.get_ident()] = Call(self.begin())
            # A call of `super()` belongs to the outer call's training, unless that has trained.
            elif self.current.has_returned or "train" in self.current.last_rounds:
                self.begin()
        try:
            yield outermost
        finally:
            with self._lock:
                self.read_own_file()
                self.current.has_returned = True
                if outermost:
                    del self._calls[threading.get_ident()]

    def record(self, source: Source, number: Any, metrics: Any) -> None:
        """Record figures as the app computes them."""
        with self._lock, self.reports.guard(LOST):
            if metrics is not None:
                rounds = self.current.last_rounds
                # An extra evaluation after the last round must not hide that round's training.
                leads = source == "train" or ("train" not in rounds and not self.call)
                if leads and int(number) < rounds.get(source, 0):
                    self.begin(is_noticed_late=True)
                self._tell(source, int(number), _figures(metrics))

    def correct(self, source: Source, number: Any, metrics: Any) -> None:
        """Record what a training returns, which is what the app goes on with."""
        with self._lock, self.reports.guard(LOST):
            self._tell(source, int(number), _figures(metrics))

    def _tell(self, source: Source, number: int, figures: dict[str, Figure]) -> None:
        if not 0 <= number < 2**32:
            raise ValueError(f"{number} is not a round")
        training = self.current if self.current.number else self.begin(is_noticed_late=True)
        training.last_rounds[source] = number
        if source == "server":
            training.last_rounds_of_server_keys.update(dict.fromkeys(figures, number))
        self._messages_at_last_figure = self._messages
        told = training.told.setdefault((source, number), {})
        news = {key: new for key, new in figures.items() if told.get(key) != new}
        if news:
            told.update(news)
            fields = {"training": training.number, "source": source, "round": number}
            self.reports.tell("figures", **fields, values=news)

    def restore(self, told: dict[tuple[Source, int], dict[str, Figure]]) -> None:
        """Report again what a checkpoint has of the current training."""
        with self._lock:
            training = self.current
            rounds = dict(training.last_rounds)
            for (source, number), figures in told.items():
                self._tell(source, number, figures)
            # Flower's loop goes through these rounds again, and that begins no other training.
            training.last_rounds = rounds

    def skip_own_file(self) -> None:
        """What the app's `metrics.jsonl` holds now is from an earlier attempt."""
        with self._lock, contextlib.suppress(FileNotFoundError):
            text = self._own_file.read_bytes()
            self._own_offset, self._own_lines = len(text), text.count(b"\n")
            self._own_tail = text[-_TAIL_BYTES:]

    def finish(self) -> None:
        self.read_own_file(to_the_end=True)
        if self.latest.is_followed_by_more:
            self.reports.warn_once("more", _TRAINED_ON)

    def read_own_file(self, *, to_the_end: bool = False) -> None:
        """Record the lines that the app has added to its `metrics.jsonl`."""
        with self._lock, self.reports.guard(LOST), contextlib.suppress(FileNotFoundError):
            with self._own_file.open("rb") as file:
                # The app may write the whole file anew.
                file.seek(self._own_offset - len(self._own_tail))
                if file.read(len(self._own_tail)) != self._own_tail:
                    self._own_offset, self._own_lines, self._own_tail = file.seek(0), 0, b""
                lines = file.readlines()
            for line in lines:
                if to_the_end or line.endswith(b"\n"):
                    self._own_offset += len(line)
                    self._own_tail = (self._own_tail + line)[-_TAIL_BYTES:]
                    self._own_lines += 1
                    self._read_own_line(line)

    def _record_own(self, number: int, figures: dict[str, Figure]) -> None:
        before, rounds = self.current, self.current.last_rounds_of_server_keys
        if not self._calls and any(0 <= number < rounds.get(key, 0) for key in figures):
            # A line about the best round, written after the end, leaves the model as it is.
            has_trained = self._messages > self._messages_at_last_figure
            self.begin(is_noticed_late=True).model = {} if has_trained else before.model
        self._tell("server", number, figures)

    def _read_own_line(self, line: bytes) -> None:
        if not line.strip():
            return
        try:
            metrics = json.loads(line)
            number = metrics.pop("round")
            if number != int(number):
                raise ValueError(number)
            self._record_own(int(number), _figures(metrics))
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
            self.reports.warn_once(
                "own file",
                f"line {self._own_lines} of {self._own_file.name} was left out, as are others like"
                ' it: each line must be an object such as {"round": 3, "accuracy": 0.9}',
            )
