"""Keeps track of an app's trainings, and reports the figures of each round."""

from __future__ import annotations

import contextlib
import json
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Union

from ..channel.reports import Reports
from . import figures as found
from .figures import Figures

if TYPE_CHECKING:
    from .costs import Costs

Source = Literal["train", "evaluate", "server"]
# All that a resumed attempt must report again: the figures by source and round, and under
# `_CAVEATS` the warnings about them by topic. `_CONTINUES` marks a training that continues another.
Told = dict[tuple[Union[Source, Literal["caveats", "continues"]], int], Figures]

_CAVEATS: tuple[Literal["caveats"], int] = ("caveats", 0)
_CONTINUES: tuple[Literal["continues"], int] = ("continues", 0)
LOST = "not all of the app's figures were recorded"
_SIDE_BY_SIDE = "it had several trainings at once, and its results are of the one that began last"
_TRAINED_ON = (
    "it went on training by hand after its last strategy had returned, and its final model and"
    " the strategy's figures are from before that"
)
_NO_MESSAGES = (
    "its metrics.jsonl went back to an earlier round after the last message, so its results are"
    " only those lines; `umbel metrics` has the figures from before"
)
# So much of what has been read of the app's file is compared, to notice a rewrite.
_TAIL_BYTES = 4096
_UNCHANGING = (int, float, str)


@dataclass
class Training:
    """One call of `Strategy.start`, `Server.fit` or `DefaultWorkflow`.

    In a loop of the app's own, a training begins where the round number falls.
    """

    number: int
    first_message: int = 0
    # The arrays of the training before it, until its own first model is known.
    predecessor: list[bytes] = field(default_factory=list)
    # Its arrays by key, each in NumPy's file format.
    model: dict[str, bytes] = field(default_factory=dict)
    # The first `History` that it writes to. An app may keep others for its own purposes.
    history: Any = None
    last_rounds: dict[Source, int] = field(default_factory=dict)
    last_rounds_of_server_keys: dict[str, int] = field(default_factory=dict)
    told: Told = field(default_factory=dict)
    # The rounds that came from a checkpoint. Flower's loop goes through them again.
    restored: set[tuple[Source, int]] = field(default_factory=set)
    has_returned: bool = False
    is_followed_by_more: bool = False
    # Only a round number that fell in `metrics.jsonl` has begun it.
    is_from_own_file: bool = False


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
        # Only where the grid is Umbel's.
        self.costs: Costs | None = None
        self._own_rounds: dict[int, list[int]] = {}
        self._lock = threading.RLock()
        self._calls: dict[int, Call] = {}
        self._numeric_keys: dict[Source, set[str]] = {}
        self._messages = 0
        self._messages_at_last_figure = 0
        self._own_file = own_file
        self._own_offset = 0
        self._own_tail = b""
        self._own_lines = 0
        # The lines up to this one take the place of those that the file had before a rewrite.
        self._own_rewritten_lines = 0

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

    def begin(
        self, *, is_noticed_late: bool = False, model: dict[str, bytes] | None = None
    ) -> Training:
        """One that is noticed only by its first figure began after the figure before that.

        `model` is the one that it starts from, if that is known.
        """
        with self._lock:
            first_message = self._messages_at_last_figure if is_noticed_late else self._messages
            predecessor = [*self.latest.model.values()]
            continues = bool(model and [*model.values()] == predecessor)
            is_open = model is None and not is_noticed_late
            self.latest = Training(
                self.latest.number + 1, first_message, predecessor if is_open else []
            )
            self._tell_training(self.latest, continues=continues)
            if self.call:
                self.call.training = self.latest
                self.call.count += 1
            return self.latest

    def _tell_training(self, training: Training, *, continues: bool) -> None:
        fields = {"number": training.number, "first_message": training.first_message}
        self.reports.tell("training", **fields, continues=continues)

    def note_model(self, model: dict[str, bytes]) -> None:
        """In the older API, a training's first model is known only when its first round begins."""
        with self._lock:
            training = self.current
            predecessor, training.predecessor = training.predecessor, []
            if predecessor and predecessor == [*model.values()]:
                self._mark_continuation()

    def _mark_continuation(self) -> None:
        self.current.told[_CONTINUES] = {}
        self._tell_training(self.current, continues=True)

    @contextlib.contextmanager
    def training(self, model: dict[str, bytes] | None = None) -> Iterator[Call | None]:
        """Yield the call if it is its thread's outermost."""
        with self._lock:
            self.read_own_file()
            outermost = None
            if not self.call:
                if self._calls:
                    self.reports.warn_once("threads", _SIDE_BY_SIDE)
                outermost = self._calls[threading.get_ident()] = Call(self.begin(model=model))
            # A call of `super()` belongs to the outer call's training, unless that has trained.
            elif self.current.has_returned or "train" in self.current.last_rounds:
                self.begin(model=model)
        try:
            yield outermost
        finally:
            with self._lock:
                self.read_own_file()
                self.current.has_returned = True
                if self.costs:
                    self.costs.pass_over()
                if outermost:
                    del self._calls[threading.get_ident()]

    def record(self, source: Source, number: Any, metrics: object) -> None:
        """Record figures as the app computes them."""
        with self._lock, self.reports.guard(LOST):
            if metrics is not None:
                rounds = self.current.last_rounds
                # An extra evaluation after the last round must not hide that round's training.
                leads = source == "train" or ("train" not in rounds and not self.call)
                if leads and int(number) < rounds.get(source, 0):
                    self.begin(is_noticed_late=True)
                self._add(source, int(number), self._read(source, number, metrics))

    def correct_all(self, source: Source, rounds: dict[Any, list[Any]]) -> None:
        """An object that the app has reused for several rounds has only the last one's values."""
        records = [metrics for own in rounds.values() for metrics in own if metrics is not None]
        values = [value for metrics in records for value in metrics.values()]
        counts = Counter(id(it) for it in records + values if not isinstance(it, _UNCHANGING))
        for number, own in rounds.items():
            if (source, number) in self.current.told:
                kept = (it.items() for it in own if it is not None and counts[id(it)] < 2)
                own = [{key: it for key, it in items if counts[id(it)] < 2} for items in kept]
            self.correct(source, number, *own)

    def correct(self, source: Source, number: Any, *all_metrics: object) -> None:
        """Record what a training returns for a round, which is what the app goes on with."""
        with self._lock, self.reports.guard(LOST):
            values: dict[str, list[found.Figure]] = {}
            for metrics in all_metrics:
                for key, figure in self._read(source, number, metrics).items():
                    values.setdefault(key, []).append(figure)
            for own in values.values():
                if own.count(own[0]) == len(own):
                    del own[1:]
            self._tell_all(source, int(number), values)

    def caveat(self, topic: str, text: str) -> None:
        """Warn about the figures, in this attempt and in those that go on from it."""
        with self._lock:
            self.current.told.setdefault(_CAVEATS, {}).setdefault(topic, text)
            self.reports.warn_once(topic, text)

    def _begun(self) -> Training:
        return self.current if self.current.number else self.begin(is_noticed_late=True)

    def _read(self, source: Source, number: object, metrics: Any) -> Figures:
        figures, lost = found.read(metrics, numeric := self._numeric_keys.setdefault(source, set()))
        numeric.update(figures)
        if lost:
            self.caveat(
                "unreadable",
                f"{source}.{lost[0]} of round {number} was left out, as are others like it: a"
                " figure must be a number, or a list or dict of numbers, with a name of its own"
                f" of at most {found.LONGEST_KEY} bytes",
            )
        return figures

    def _add(self, source: Source, number: int, figures: Figures) -> None:
        """The round's earlier values stay beside the new ones, unless nothing differs."""
        training = self._begun()
        told = training.told.get((source, number), {})
        values = {key: found.values_of(key, told) for key in figures}
        is_restored = (source, number) in training.restored
        is_repeat = any(
            known and figures[key] not in (known if is_restored else [told[key]])
            for key, known in values.items()
        )
        new = {
            key: [*known, figures[key]] for key, known in values.items() if is_repeat or not known
        }
        self._tell_all(source, number, new)

    def _tell_all(self, source: Source, number: int, values: dict[str, list[found.Figure]]) -> None:
        figures: Figures = {}
        for key, own in values.items():
            figures.update(found.numbered(key, own))
        if repeated := [key for key, own in values.items() if len(own) > 1]:
            names = ", ".join(f"{source}.{key}" for key in repeated[:3])
            self.caveat(
                "repeated",
                f"round {number} has several values of {names}: the figure is the last, and"
                f" {source}.{repeated[0]}#1 and so on are each of them",
            )
        if crowded := [key for key in repeated if len(values[key]) > found.MOST_VALUES]:
            self.caveat(
                "too often",
                f"of the values of {source}.{crowded[0]} in round {number}, only the first"
                f" {found.MOST_VALUES} and the last were kept",
            )
        self._tell(source, number, figures)

    def _tell(self, source: Source, number: int, figures: Figures) -> None:
        if not 0 <= number < 2**32:
            raise ValueError(f"{number} is not a round")
        training = self._begun()
        training.last_rounds[source] = number
        if source == "server":
            training.last_rounds_of_server_keys.update(dict.fromkeys(figures, number))
        self._messages_at_last_figure = self._messages
        told = training.told.setdefault((source, number), {})
        news = {key: new for key, new in figures.items() if told.get(key) != new}
        kept = found.within_limits(news, told) if news else {}
        if lost := [key for key in news if key not in kept]:
            self.caveat(
                "too many",
                f"round {number} has more figures than Umbel keeps, so {len(lost)} were left out,"
                f" such as {source}.{lost[-1]}",
            )
        told.update(kept)
        for part in found.in_reports(kept):
            fields = {"training": training.number, "source": source, "round": number}
            self.reports.tell("figures", **fields, values=part)

    def restore(self, told: Told) -> None:
        """Report again what a checkpoint has of the current training."""
        with self._lock:
            training = self.current
            rounds, training.predecessor = dict(training.last_rounds), []
            for (source, number), figures in told.items():
                if source == "caveats":
                    for topic, text in figures.items():
                        self.caveat(topic, str(text))
                elif source == "continues":
                    self._mark_continuation()
                else:
                    self._tell(source, number, figures)
                    training.restored.add((source, number))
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
        if self.latest.is_from_own_file and 0 < self.latest.first_message == self._messages:
            self.reports.warn_once("no messages", _NO_MESSAGES)

    def read_own_file(self, *, to_the_end: bool = False) -> None:
        """Record the lines that the app has added to its `metrics.jsonl`."""
        with self._lock, self.reports.guard(LOST), contextlib.suppress(FileNotFoundError):
            with self._own_file.open("rb") as file:
                # The app may write the whole file anew.
                file.seek(self._own_offset - len(self._own_tail))
                if file.read(len(self._own_tail)) != self._own_tail:
                    self._own_rewritten_lines = self._own_lines
                    self._own_offset, self._own_lines, self._own_tail = file.seek(0), 0, b""
                lines = file.readlines()
            for line in lines:
                if to_the_end or line.endswith(b"\n"):
                    self._own_offset += len(line)
                    self._own_tail = (self._own_tail + line)[-_TAIL_BYTES:]
                    self._own_lines += 1
                    self._read_own_line(line)
            read, self._own_rounds = self._own_rounds, {}
            for training, rounds in read.items():
                if self.costs:
                    self.costs.note(training, rounds)

    def _record_own(self, number: int, figures: Figures) -> None:
        before, rounds = self.current, self.current.last_rounds_of_server_keys
        later = {key: rounds[key] for key in figures if 0 <= number < rounds.get(key, 0)}
        # Until a node has trained again, a line is about the strategy that has returned.
        is_about_strategy = before.has_returned and not before.is_followed_by_more
        if later and not self._calls and not is_about_strategy:
            # A line about the best round, written after the end, leaves the model as it is.
            has_trained = self._messages > self._messages_at_last_figure
            self.begin(is_noticed_late=True).model = {} if has_trained else before.model
            self.latest.is_from_own_file = True
        if self._own_lines <= self._own_rewritten_lines:
            self._tell("server", number, figures)
        else:
            self._add("server", number, figures)
        if not (self._calls or self.current.has_returned or self.current.history):
            self._own_rounds.setdefault(self.current.number, []).append(number)
        # A training by hand may still follow, and is known by a round before the strategy's last.
        if is_about_strategy:
            rounds.update(later)

    def _read_own_line(self, line: bytes) -> None:
        if not line.strip():
            return
        try:
            metrics = json.loads(line)
            # `default=str` makes text of a NumPy integer.
            number = float(metrics.pop("round"))
            if number != int(number):
                raise ValueError(number)
            self._record_own(int(number), self._read("server", int(number), metrics))
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
            self.caveat(
                "own file",
                f"line {self._own_lines} of {self._own_file.name} was left out, as are others like"
                ' it: each line must be an object such as {"round": 3, "accuracy": 0.9}',
            )
