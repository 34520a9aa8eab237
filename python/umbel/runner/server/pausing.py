"""Stops a run after a round, for its search, where no journal follows its rounds."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from ..channel.grid import RunnerGrid
from ..checkpoint import attempt as attempts
from ..checkpoint.journal import Journals
from ..checkpoint.observer import round_named_by
from ..compat import flower
from ..compat.wrapping import Method, wrap
from ..record.recorder import Recorder


def install(grid: RunnerGrid, recorder: Recorder, journals: Journals | None, goal: int) -> None:
    """A round is over when the next one's training is about to be sent."""
    trainings: collections.Counter[int] = collections.Counter()

    def is_past_goal(messages: list[flower.Message]) -> bool:
        if named := round_named_by(messages[0]):
            return named > goal
        recorder.read_own_file()
        if last_rounds := recorder.latest.last_rounds:
            return max(last_rounds.values()) >= goal
        trainings.update(message.metadata.dst_node_id for message in messages)
        return max(trainings.values()) > goal

    def push(method: Method, own: RunnerGrid, /, messages: Iterable[flower.Message]) -> object:
        messages = list(messages)
        is_training = messages and messages[0].metadata.message_type.startswith("train")
        if is_training and not (journals and journals.current) and is_past_goal(messages):
            recorder.read_own_file()
            if journals:
                journals.attempt.pause(has_checkpoint=False)
            attempts.pause(grid.server, goal)
        return method(own, messages)

    wrap(RunnerGrid, "push_messages", push, again=True)
