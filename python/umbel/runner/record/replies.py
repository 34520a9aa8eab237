"""Watches the messages that go through the ServerApp's grid."""

from __future__ import annotations

import threading

from ..compat import on_demand
from ..compat.wrapping import Method, wrap
from .recorder import Recorder

_UNWATCHED = "not every reply could be checked"
_MOST_IDS = 100
_LONGEST_ERROR = 1000


def install(recorder: Recorder, grid: on_demand.Grid, *, is_simulation: bool) -> None:
    reports = recorder.reports
    # A `server_fn` app calls `send_and_receive` from one thread for each node.
    call = threading.local()
    usable_types: set[str] = set()

    def push(method: Method, /, *args: object, **kwargs: object) -> object:
        recorder.read_own_file()
        ids = list(method(*args, **kwargs))
        recorder.count_messages(sum(map(bool, ids)))
        call.ids = ids
        return ids

    def note_training(replies: list[on_demand.Message]) -> None:
        if any(reply.metadata.message_type.startswith("train") for reply in replies):
            recorder.note_train_reply()

    def pull(method: Method, /, *args: object, **kwargs: object) -> object:
        recorder.read_own_file()
        replies = list(method(*args, **kwargs))
        with reports.guard(_UNWATCHED):
            note_training(replies)
            # The server sees the replies of real nodes for itself.
            for reply in replies if is_simulation else []:
                kind = reply.metadata.message_type
                if reply.has_error():
                    error = str(reply.error.reason)[:_LONGEST_ERROR].encode(errors="replace")
                    reports.tell("reply", message_type=kind, error=error.decode())
                elif kind not in usable_types:
                    usable_types.add(kind)
                    reports.tell("reply", message_type=kind, error=None)
        return replies

    def send_and_receive(method: Method, /, *args: object, **kwargs: object) -> object:
        call.ids = []
        replies = list(method(*args, **kwargs))
        with reports.guard(_UNWATCHED):
            note_training(replies)
            answered = {reply.metadata.reply_to_message_id for reply in replies}
            missed = [str(each) for each in call.ids if each not in answered]
            if missed:
                reports.tell("gave-up", ids=missed[:_MOST_IDS], count=len(missed))
        return replies

    wrap(type(grid), "push_messages", push)
    wrap(type(grid), "pull_messages", pull)
    wrap(type(grid), "send_and_receive", send_and_receive)
