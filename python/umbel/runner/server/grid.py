"""Umbel's own `Grid`. `crates/runner/src/exchange` is the other side.

It has no threads and never sleeps, so it draws nothing from the app's `random`.
"""

from __future__ import annotations

import contextlib
import copy
import math
import os
import socket
import threading
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, Protocol

from ..channel.frames import Channel, PayloadReader, PayloadWriter
from ..channel.records import dump_batch, load_batch, load_values
from ..compat import flower
from .seeds import NodeSeeds

_PROBES_AT_ONCE = 1000
# Of the messages that an app has pushed to one node and not fetched, so many can be sent again.
_MOST_KEPT_FOR_NODE = 4


class RunOver(BaseException):
    """The run has ended on the server. An app's `except Exception` must not keep it going."""


class Server:
    """Makes calls to the server, from any number of threads."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._open: set[Channel] = set()
        self._is_closed = False

    def call(self, kind: str, fields: object, *files: BinaryIO) -> Any:
        ((answer, _),) = self.answers(kind, fields, *files)
        return answer

    def answers(
        self, kind: str, fields: object, *files: BinaryIO
    ) -> Iterator[tuple[Any, list[int]]]:
        """Yield the fields and files of each answer. Only replies are followed by more."""
        own, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with contextlib.closing(Channel(own.detach())) as answers:
            self._open.add(answers)
            try:
                with other:
                    if self._is_closed:
                        raise RunOver("the ServerApp was told to end")
                    self._channel.send(kind, fields, other, *files)
                while True:
                    kind, fields, received = answers.receive()
                    if kind in ("over", "failed"):
                        raise RunOver(fields) if kind == "over" else RuntimeError(fields)
                    yield fields, received
                    if kind != "reply":
                        return
            finally:
                self._open.discard(answers)

    def hang_up(self) -> None:
        """End every call, so that no thread of the app waits on."""
        self._is_closed = True
        for answers in list(self._open):
            with contextlib.suppress(OSError):
                answers.socket.shutdown(socket.SHUT_RDWR)


class Observer(Protocol):
    """Sees the frame of each message and reply."""

    def before_sending(self, messages: list[Any], frames: list[Any]) -> list[int]: ...

    def after_sending(
        self, messages: list[Any], tickets: list[int], ids: list[str], arrays_ids: list[str]
    ) -> None: ...

    def received(self, reply: Any, frame: Any) -> None: ...

    def collected(self, missing: list[str], *, is_given_up: bool) -> None: ...


def describe_run(fields: dict[str, Any]) -> Any:
    """flwr's `Run` has other fields in each release."""
    run = flower.Run.create_empty(fields["run_id"])
    known = {**fields, "override_config": load_values(fields["overrides"])}
    known.update(
        federation_id=known["federation"], series_id=run.run_id, primary_task_id=run.run_id
    )
    vars(run).update({name: value for name, value in known.items() if name in vars(run)})
    return run


def _draft_of(message: Any) -> tuple[Any, ...]:
    """What it takes to make the message again. The app may go on to change its records."""
    records = {name: type(it)(dict(it)) for name, it in message.content.items()}
    facts = message.metadata
    return (
        flower.RecordDict(records),
        facts.message_type,
        facts.dst_node_id,
        facts.group_id,
        facts.ttl,
    )


class RunnerGrid(flower.Grid):  # type: ignore[misc]
    def __init__(self, server: Server, run: Any, seeds: NodeSeeds | None = None) -> None:
        """Only a simulation has `seeds`."""
        self.seeds = seeds
        self._server = server
        self._run = run
        self._unanswered: dict[str, None] = {}
        # The place of each node in the server's latest list.
        self.places: dict[int, int] = {}
        self.names: dict[int, str | None] = {}
        self.observer: Observer | None = None
        # The messages that the app has pushed to fetch their replies later, by node and by id.
        self._pushed: dict[int, dict[str, tuple[Any, ...]]] = {}
        # The ids that the app knows such messages by, if a resumed attempt has sent them again.
        self._known_as: dict[str, str] = {}
        self._waiting = threading.local()

    def set_run(self, run: Any) -> None:
        if getattr(run, "run_id", run) != self._run.run_id:
            raise ValueError(f"this grid is for run {self._run.run_id}")

    @property
    def run(self) -> Any:
        return copy.copy(self._run)

    def create_message(
        self,
        content: Any,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Any:
        return flower.Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return [node_id for node_id, _ in self._nodes()]

    def get_nodes(self) -> list[Any]:
        """Only releases from 1.39 call this, and only they have this form of `NodeInfo`."""
        from flwr.proto.node_pb2 import NodeInfo

        return [NodeInfo(node_id=id_, status="online", name=name) for id_, name in self._nodes()]

    def _nodes(self) -> list[tuple[int, str | None]]:
        # A simulation's nodes never change.
        if self.seeds and self.names:
            return list(self.names.items())
        nodes: list[tuple[int, str | None]] = self._server.call("nodes", {})
        self.places = {node_id: place for place, (node_id, _) in enumerate(nodes)}
        self.names = dict(nodes)
        return nodes

    def push_messages(self, messages: Iterable[Any]) -> list[str]:
        messages = list(messages)
        if not messages:
            return []
        for message in messages:
            flower.set_metadata(message, run_id=self._run.run_id, src_node_id=flower.SERVER_NODE_ID)
        with PayloadWriter() as payload:
            batch, observer = dump_batch(messages, payload), self.observer
            tickets = observer.before_sending(messages, batch["messages"]) if observer else []
            if self.seeds:
                for frame in batch["messages"]:
                    facts = frame["metadata"]
                    frame["seed"] = self.seeds.next_for(facts["dst_node_id"], facts["message_type"])
            ids, arrays_ids = self._server.call("send", batch, payload.file)
        if observer:
            observer.after_sending(messages, tickets, ids, arrays_ids)
            if not getattr(self._waiting, "is_set", False):
                self._keep_pushed(dict(zip(ids, messages)))
        for message, message_id in zip(messages, ids):
            flower.set_metadata(message, message_id=message_id)
        self._unanswered.update(dict.fromkeys(ids))
        return list(ids)

    def _keep_pushed(self, messages: dict[str, Any]) -> None:
        for message_id, message in messages.items():
            kept = self._pushed.setdefault(message.metadata.dst_node_id, {})
            if len(kept) < _MOST_KEPT_FOR_NODE and message.has_content():
                kept[message_id] = _draft_of(message)

    def unanswered_pushes(self) -> dict[str, tuple[Any, ...]]:
        """For each message's id, the id that the app knows it by and its draft."""
        drafts = [item for kept in self._pushed.values() for item in kept.items()]
        return {key: (self._known_as.get(key, key), draft) for key, draft in drafts}

    def send_again(self, pushes: dict[str, tuple[Any, ...]]) -> None:
        """The app goes on to ask for their replies by the ids of the interrupted attempt."""
        ids = self.push_messages(self.create_message(*draft) for _, draft in pushes.values())
        self._known_as.update(zip(ids, (known for known, _ in pushes.values())))

    def pull_messages(
        self,
        message_ids: Iterable[str] | None = None,
        *,
        reply_to_message_ids: Iterable[str] | None = None,
    ) -> list[Any]:
        """From 1.43 the argument has the second name, and leaving it out asks for all replies."""
        ids = reply_to_message_ids if message_ids is None else message_ids
        actual = {known: sent for sent, known in self._known_as.items()}
        asked = list(self._unanswered) if ids is None else [actual.get(it, it) for it in ids]
        replies = self._collect(asked, 0, is_given_up=False)
        for reply in replies if actual else []:
            sent = reply.metadata.reply_to_message_id
            flower.set_metadata(reply, reply_to_message_id=self._known_as.pop(sent, sent))
        return replies

    def send_and_receive(
        self, messages: Iterable[Any], *, timeout: float | None = None
    ) -> list[Any]:
        messages, self._waiting.is_set = list(messages), True
        try:
            ids = self.push_messages(messages)
        finally:
            self._waiting.is_set = False
        del messages
        seconds = None if timeout is None or math.isinf(timeout) else timeout
        return self._collect(ids, seconds, is_given_up=True)

    def probe(self, notes: dict[int, Any], number: int) -> list[tuple[int, Any, str | None]]:
        """Send each node its note, which no ClientApp sees. Return the nodes with their answers,
        and the error of one that has none."""
        answers = []
        nodes = list(notes)
        for start in range(0, len(nodes), _PROBES_AT_ONCE):
            part = nodes[start : start + _PROBES_AT_ONCE]
            messages = [flower.Message(flower.RecordDict(), node, "query") for node in part]
            for message in messages:
                sender = {"run_id": self._run.run_id, "src_node_id": flower.SERVER_NODE_ID}
                flower.set_metadata(message, **sender, message_type="resume", group_id=str(number))
            with PayloadWriter() as payload:
                batch = dump_batch(messages, payload)
                for frame, node in zip(batch["messages"], part):
                    frame["note"] = notes[node]
                ids, _ = self._server.call("send", batch, payload.file)
            asked = dict(zip(ids, part))
            for replies, files in self._server.answers("collect", {"ids": ids, "seconds": None}):
                for file in files:
                    os.close(file)
                    (frame,) = replies["messages"]
                    node = asked[frame["metadata"]["reply_to_message_id"]]
                    error = frame["body"].get("error", (0, None if frame["note"] else "no answer"))
                    answers.append((node, frame["note"], error[1]))
        return answers

    def _collect(self, ids: list[str], seconds: float | None, *, is_given_up: bool) -> list[Any]:
        """Replies are in the order of their messages and not of their arrival, so sums repeat."""
        replies = {}
        request = {"ids": [str(each) for each in ids], "seconds": seconds and float(seconds)}
        for batch, files in self._server.answers("collect", request):
            for file in files:
                with PayloadReader(file) as payload:
                    loaded = load_batch(batch, payload)
                for reply, frame in zip(loaded, batch["messages"]):
                    replies[reply.metadata.reply_to_message_id] = reply
                    if self.observer:
                        self.observer.received(reply, frame)
        for answered in replies:
            self._unanswered.pop(answered, None)
        for kept in self._pushed.values():
            for answered in kept.keys() & replies.keys():
                del kept[answered]
        if self.observer:
            missing = [each for each in ids if each in self._unanswered]
            self.observer.collected(missing, is_given_up=is_given_up)
        return [replies[each] for each in dict.fromkeys(ids) if each in replies]
