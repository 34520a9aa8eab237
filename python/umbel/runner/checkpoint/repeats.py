"""Compares each round that an attempt repeats with what the interrupted attempt made of it.

| If | Then |
|---|---|
| The replies differ | Noise must not be used again, so the generators get new entropy |
| The same replies lead to something else | State was lost, and the attempt fails |
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol

from ..channel.fields import Comparison, News
from ..channel.frames import encodable
from . import digests, renewal
from .circumstances import names_a_measurement
from .entropy import Entropy
from .noise import FreshNoise
from .traces import START, Place, Round, Traces

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LOST = "so the app has state that no checkpoint holds"
_UNCHECKED = (
    "it was resumed with no replies to compare, and warm workers began anew: its result is the"
    " unbroken one only if its ClientApps are seeded for each message"
)


class Outlet(Protocol):
    def tell(self, **news: Unpack[News]) -> None: ...

    def refuse(self, cause: str) -> NoReturn: ...


def _is_training(key: str) -> bool:
    return key.split()[1].startswith("train")


def _name_rounds(first: Place, last: Place) -> str:
    if first[0] != last[0]:
        return f"round {first[1]} of training {first[0]} to round {last[1]} of training {last[0]}"
    if first[1] >= last[1]:
        return f"round {first[1]}" if first[1] else "the messages outside a known loop"
    return f"rounds {first[1]} to {last[1]}"


class Repeats:
    """The caller holds a lock."""

    def __init__(self, traces: Traces, entropy: Entropy, outlet: Outlet) -> None:
        self._traces, self._entropy, self._outlet = traces, entropy, outlet
        self._furthest, self._old_warnings = traces.survey()
        self._earlier = traces.go_on_from(START)
        # All has been as in the interrupted attempt, so what follows must be too.
        self._is_strict = False
        self._has_other_timings = False
        # The first round after the checkpoint, until the server has heard how it compared.
        self._first: Place | None = None
        self._matched: Comparison = {"messages": None, "replies": None}
        self.has_warm_nodes = False
        # This attempt's data is no longer what an earlier one has released.
        self._has_other_data = False
        self._noise = FreshNoise()
        self._is_renewed = False
        self._place: Place = (1, 0)
        self._own = Round()
        self._counts: collections.Counter[str] = collections.Counter()
        self._failed: set[str] = set()

    def warn_again(self) -> None:
        """What an attempt has released counts also if it took no checkpoint afterwards."""
        for warning in dict.fromkeys(self._old_warnings):
            self._outlet.tell(warning=warning)

    def forget(self) -> None:
        """For an app that goes on by its own code, so that its rounds cannot be told."""
        self._earlier = {}

    def resume(self, name: str, place: Place, *, has_other_nodes: bool) -> None:
        """The app's state has been restored from the checkpoint of that name and place."""
        self._earlier, self._is_strict = self._traces.go_on_from(name), True
        self._entropy.is_drawn = self._has_other_timings = False
        self._has_other_data = bool(self._old_warnings) and not self._earlier
        self._place = self._first = place[0], place[1] + 1
        self._matched = {"messages": None, "replies": None}
        if has_other_nodes:
            self._first = None
            self._renew("other nodes took part" if self._earlier else "")

    def pass_checkpoint(self, name: str) -> None:
        self._traces.pass_checkpoint(name, self._place)

    def begin_round(self, place: Place) -> None:
        # The code between two trainings may ask the clock, or draw entropy.
        self._is_strict &= place[0] == self._place[0]
        self._place, self._own, self._failed = place, Round(), set()
        self._counts.clear()
        self._is_renewed = False
        self._noise.switch(is_on=self.needs_new_noise)
        if place[1]:
            self._traces.note(place)

    @property
    def _then(self) -> Round:
        return self._earlier.get(self._place) or Round()

    @property
    def needs_new_noise(self) -> bool:
        """Whether an earlier attempt has begun this round, on other data."""
        return self._has_other_data and self._place <= self._furthest

    @property
    def compares_object_ids(self) -> bool:
        """Format 5 knows a simulated reply's arrays by the ids that they have on real nodes."""
        then = self._earlier.get(self._place)
        return bool(then and len(next(iter(then.replies.values()), ())) == 1)

    @property
    def has_only_failed(self) -> bool:
        """Whether the round has trained nothing, since every client failed."""
        usable = self._own.replies
        has_trained = any(map(_is_training, usable)) or not any(map(_is_training, self._failed))
        return bool(self._failed) and not (usable and has_trained)

    @property
    def awaits_aggregation(self) -> bool:
        return not self._own.is_aggregated and any(map(_is_training, self._own.replies))

    def _note(self, **facts: object) -> None:
        self._own.take(facts)
        self._traces.note(self._place, **facts)

    def _is_complete(self, key: str) -> bool:
        """Whether the interrupted attempt has noted all of this kind that it exchanged."""
        return self._then.is_over or (self._then.is_aggregated and _is_training(key))

    def key_for(self, node: int, message_type: str) -> str:
        key = f"{node} {message_type}"
        self._counts[key] += 1
        return f"{key} {self._counts[key]}"

    def sent(self, messages: dict[str, list[Any]], nodes: int) -> None:
        """Each message has the id of its arrays, and the checksums of its configs."""
        self._note(messages=messages, nodes=nodes)
        then = self._then
        self._is_strict &= then.nodes in (None, nodes)
        for key, (arrays, configs) in messages.items() if then.messages else []:
            if key not in then.messages:
                difference = "went to other nodes" if self._is_complete(key) else ""
            elif then.messages[key][0] != arrays:
                difference = "had other arrays"
            else:
                old = then.messages[key][1]
                names = [name for name, it in configs.items() if old.get(name, it) != it]
                difference = f"had another {names[0]}" if names else ""
            self._record("messages", not difference)
            if difference:
                self._find_loss(f"the messages of round {self._place[1]} {difference}")

    def replied(self, replies: dict[str, list[Any]]) -> None:
        self._note(replies=replies)
        for key, digest in replies.items() if self._place in self._earlier else []:
            self._compare_reply(key, digest)

    def _compare_reply(self, key: str, digest: list[Any]) -> None:
        then = self._then
        if (old := then.replies.get(key)) is None:
            if then.is_irregular or self._is_complete(key):
                self._differ_in_number()
            return
        is_same = all(own == other for own, other in zip(digest[:2], old))
        self._has_other_timings |= digest[2:] != old[2:]
        self._record("replies", is_same)
        if not is_same:
            cause = "the ClientApps are not seeded for each message"
            if self.has_warm_nodes:
                cause += ", and warm workers begin anew"
            self._renew(f"their replies differed from the interrupted attempt's: {cause}")

    def failed(self, key: str) -> None:
        """The reply is an error, or the app has stopped waiting for it."""
        self._note(is_irregular=True)
        self._is_strict = False
        self._failed.add(key)

    def depends_on_timing(self) -> None:
        self._is_strict = False

    def _differ_in_number(self) -> None:
        self._is_strict = False
        if any(it.is_aggregated for place, it in self._earlier.items() if place >= self._place):
            self._record("replies", False)
            self._renew("other nodes answered than in the interrupted attempt")

    def before_aggregating(self) -> None:
        """The app is about to get its replies. One that it had then may be missing now."""
        if self._failed & self._then.replies.keys():
            self._differ_in_number()
        # The app may have seeded them again for this round.
        if self.needs_new_noise and not self._is_renewed:
            self._renew_generators()

    def aggregated(self, model: Callable[[], Mapping[str, bytes]], *, is_noted: bool) -> None:
        """A model's checksum takes time, so it is noted only in the round after a checkpoint."""
        if self._own.is_aggregated or not any(map(_is_training, self._own.replies)):
            return
        old = self._then.model
        checksum = digests.of_model(model()) if is_noted or old is not None else None
        self._note(is_aggregated=True, model=checksum)
        self._is_strict &= not self._then.is_irregular
        if old not in (None, checksum):
            self._has_other_data = True
            # Timings that differ may be weights, and then the noise is on other data.
            self._has_other_timings = False
            self._find_loss(f"the same replies led to other arrays in round {self._place[1]}")

    def end_round(self, figures: dict[str, Any]) -> None:
        """`figures` are those that the ServerApp has computed by itself."""
        then, number = self._then, self._place[1]
        figures = {name: it for name, it in figures.items() if not names_a_measurement(name)}
        self._note(is_over=True, figures=figures)
        self._is_strict &= not then.is_irregular
        if then.messages.keys() - self._own.messages.keys():
            self._record("messages", False)
            self._find_loss(f"the messages of round {number} went to other nodes")
        names = [name for name, it in figures.items() if then.figures.get(name, it) != it]
        if names and self._is_strict:
            self._is_strict = False
            self._warn_of(f"round {number} gave another {names[0]}")
        self._report()

    def _record(self, side: Literal["messages", "replies"], is_same: bool) -> None:
        if self._first == self._place:
            self._matched[side] = is_same and self._matched[side] is not False

    def _report(self) -> None:
        if self._first:
            self._first = None
            self._outlet.tell(compared=self._matched)
            if self.has_warm_nodes and self._matched["replies"] is None:
                self._outlet.tell(warning=_UNCHECKED)

    def _warn_of(self, difference: str) -> None:
        causes = "it draws entropy in each round, follows the clock, or has state that was lost"
        warning = f"it was resumed, and {difference} than in the interrupted attempt: {causes}"
        self._outlet.tell(warning=encodable(warning))

    def _find_loss(self, difference: str) -> None:
        if not self._is_strict:
            return
        self._is_strict = False
        if self._entropy.is_drawn or self._has_other_timings:
            self._warn_of(difference)
            return
        self._traces.leave("")
        self._report()
        self._outlet.refuse(f"{difference} than in the interrupted attempt, {_LOST}")

    def _renew_generators(self) -> None:
        renewal.renew(renewal.all_objects())
        self._has_other_data = self._is_renewed = True
        self._noise.switch(is_on=self.needs_new_noise)

    def _renew(self, cause: str) -> None:
        self._renew_generators()
        self._earlier, self._is_strict = {}, False
        self._entropy.stop_repeating()
        warning = cause and (
            f"{_name_rounds(self._place, max(self._place, self._furthest))} had to be done again,"
            f" and {cause}. The ServerApp's generators got new entropy, and a privacy accountant"
            " has not counted what was released the first time"
        )
        self._traces.leave(warning)
        if warning:
            self._outlet.tell(warning=warning)
