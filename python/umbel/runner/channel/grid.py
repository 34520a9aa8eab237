"""Umbel's own `Grid`. `crates/runner/src/exchange` is the other side.

It has no threads and never sleeps, so it draws nothing from the app's `random`.
"""

from __future__ import annotations

import copy
import math
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from ..compat import flower, on_demand
from . import fields
from .calls import Server
from .frames import PayloadWriter
from .inbox import Inbox
from .outbox import Outbox
from .records import dump_batch, load_values
from .roster import Roster

_PROBES_AT_ONCE = 1000
# Of the messages that an app has pushed to one node and not fetched, so many can be sent again.
_MOST_KEPT_FOR_NODE = 4
# Further replies of real nodes lie on the disk. A simulation's may take an eighth of the memory,
# since it would spend most of its time on writing them.
_REPLY_BYTES = 128 << 20
# The interval of a node that sends no heartbeats, as in Flower's own simulations.
_NO_HEARTBEATS = 1e300


class Seeds(Protocol):
    """Says what the generators of a simulation's nodes follow from. See `server/seeds.py`."""

    seed: str

    def next_for(self, node_id: int, message_type: str) -> fields.Seed: ...

    def counts(self, resent: Iterable[tuple[int, str]], /) -> dict[str, int]: ...

    def restore(self, seed: str, counts: dict[str, int], /) -> None: ...


class Draft(NamedTuple):
    """What it takes to make a message again, in the order of `create_message`'s parameters."""

    content: flower.RecordDict
    message_type: str
    dst_node_id: int
    group_id: str
    ttl: float


class Probed(NamedTuple):
    node_id: int
    # A node has either answered with a note, or there is an error.
    note: fields.StateNote | None
    error: str | None


class Observer(Protocol):
    """Sees the frame of each message and reply."""

    def before_sending(
        self, messages: list[flower.Message], frames: list[fields.Message]
    ) -> list[int]: ...

    def after_sending(
        self,
        messages: list[flower.Message],
        tickets: list[int],
        ids: list[str],
        arrays_ids: list[str],
    ) -> None: ...

    def received(self, replies: list[flower.Message], frames: list[fields.Message]) -> None: ...

    def collected(self, missing: list[str], *, is_given_up: bool) -> None: ...


def describe_run(given: fields.Run, facts: fields.RunFacts) -> flower.Run:
    """flwr's `Run` has other fields in each release."""
    run = flower.Run.create_empty(given["run_id"])
    run.status.status = facts["status"]
    known = {
        **given,
        **facts,
        "status": run.status,
        "override_config": load_values(given["overrides"]),
    }
    known.update(
        federation_id=known["federation"], series_id=run.run_id, primary_task_id=run.run_id
    )
    vars(run).update({name: value for name, value in known.items() if name in vars(run)})
    return run


def _draft_of(message: flower.Message) -> Draft:
    """The app may go on to change its records."""
    content: Mapping[str, Any] = message.content
    records = {name: type(it)(dict(it)) for name, it in content.items()}
    facts = message.metadata
    return Draft(
        flower.RecordDict(records),
        facts.message_type,
        facts.dst_node_id,
        facts.group_id,
        facts.ttl,
    )


class RunnerGrid(flower.Grid):
    def __init__(
        self,
        server: Server,
        run: flower.Run,
        simulation: fields.Simulation | None = None,
        seeds: Seeds | None = None,
    ) -> None:
        """Only a simulation has `seeds`."""
        self.seeds = seeds
        memory = simulation["memory"] if simulation else None
        self._outbox, self._inbox = Outbox(memory), Inbox(memory // 8 if memory else _REPLY_BYTES)
        self._server = server
        self._run = run
        self._unanswered: dict[str, None] = {}
        # As of the app's last question.
        self.roster = Roster.of_simulation(simulation) if simulation else Roster.of_server([])
        self.observer: Observer | None = None
        # The messages that the app has pushed to fetch their replies later, by node and by id.
        self._pushed: dict[int, dict[str, Draft]] = {}
        # The ids that the app knows such messages by, if a resumed attempt has sent them again.
        self._known_as: dict[str, str] = {}
        self._waiting = threading.local()

    def set_run(self, run: flower.Run | int) -> None:
        if getattr(run, "run_id", run) != self._run.run_id:
            raise ValueError(f"this grid is for run {self._run.run_id}")

    @property
    def run(self) -> flower.Run:
        return copy.copy(self._run)

    def create_message(
        self,
        content: flower.RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> flower.Message:
        return flower.Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return self._nodes().ids.copy()

    def get_nodes(self) -> list[on_demand.NodeInfo]:
        """Only releases from 1.39 call this, and only they have this form of `NodeInfo`."""
        from ..compat.on_demand import NodeInfo

        if not self.seeds:
            return [NodeInfo(**facts) for facts in self._server.call("node_facts", {})]
        run, nodes = self._run, self.roster
        alike: dict[str, Any] = {
            "status": "online",
            "owner_aid": run.flwr_aid,
            "owner_name": run.account_name,
            "registered_at": run.running_at,
            "last_activated_at": run.running_at,
            "heartbeat_interval": _NO_HEARTBEATS,
        }
        return [NodeInfo(node_id=it, name=nodes.name_of(it), **alike) for it in nodes.ids]

    def _nodes(self) -> Roster:
        # A simulation's nodes never change.
        if not self.seeds:
            self.roster = Roster.of_server(self._server.call("nodes", {}))
        return self.roster

    def push_messages(self, messages: Iterable[flower.Message]) -> list[str]:
        messages = list(messages)
        if not messages:
            return []
        for message in messages:
            flower.set_metadata(message, run_id=self._run.run_id, src_node_id=flower.SERVER_NODE_ID)
        self._inbox.tidy()
        batch, observer = dump_batch(messages, payload := PayloadWriter()), self.observer
        tickets = observer.before_sending(messages, batch["messages"]) if observer else []
        if self.seeds:
            for frame in batch["messages"]:
                facts = frame["metadata"]
                frame["seed"] = self.seeds.next_for(facts["dst_node_id"], facts["message_type"])
        ids, arrays_ids = self._send(batch, payload)
        if observer:
            observer.after_sending(messages, tickets, ids, arrays_ids)
            if not getattr(self._waiting, "is_set", False):
                self._keep_pushed(dict(zip(ids, messages)))
        for message, message_id in zip(messages, ids):
            flower.set_metadata(message, message_id=message_id)
        self._unanswered.update(dict.fromkeys(ids))
        return list(ids)

    def _send(self, batch: fields.Batch, payload: PayloadWriter) -> fields.Sent:
        with self._outbox.sending(payload) as file:
            return self._server.call("send", batch, file)

    def _keep_pushed(self, messages: dict[str, flower.Message]) -> None:
        for message_id, message in messages.items():
            kept = self._pushed.setdefault(message.metadata.dst_node_id, {})
            if len(kept) < _MOST_KEPT_FOR_NODE and message.has_content():
                kept[message_id] = _draft_of(message)

    def unanswered_pushes(self) -> dict[str, tuple[str, Draft]]:
        """For each message's id, the id that the app knows it by and its draft."""
        drafts = [item for kept in self._pushed.values() for item in kept.items()]
        return {key: (self._known_as.get(key, key), draft) for key, draft in drafts}

    def send_again(self, pushes: dict[str, tuple[str, Draft]]) -> None:
        """The app goes on to ask for their replies by the ids of the interrupted attempt."""
        ids = self.push_messages(self.create_message(*draft) for _, draft in pushes.values())
        self._known_as.update(zip(ids, (known for known, _ in pushes.values())))

    def pull_messages(
        self,
        message_ids: Iterable[str] | None = None,
        *,
        reply_to_message_ids: Iterable[str] | None = None,
    ) -> list[flower.Message]:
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
        self, messages: Iterable[flower.Message], *, timeout: float | None = None
    ) -> list[flower.Message]:
        messages, self._waiting.is_set = list(messages), True
        try:
            ids = self.push_messages(messages)
        finally:
            self._waiting.is_set = False
        del messages
        seconds = None if timeout is None or math.isinf(timeout) else timeout
        return self._collect(ids, seconds, is_given_up=True)

    def probe(self, notes: dict[int, fields.StateNote], number: int) -> list[Probed]:
        """Send each node its note, which no ClientApp sees."""
        answers = []
        nodes = list(notes)
        for start in range(0, len(nodes), _PROBES_AT_ONCE):
            part = nodes[start : start + _PROBES_AT_ONCE]
            messages = [flower.Message(flower.RecordDict(), node, "query") for node in part]
            for message in messages:
                sender = {"run_id": self._run.run_id, "src_node_id": flower.SERVER_NODE_ID}
                flower.set_metadata(message, **sender, message_type="resume", group_id=str(number))
            batch = dump_batch(messages, payload := PayloadWriter())
            for frame, node in zip(batch["messages"], part):
                frame["note"] = notes[node]
            ids, _ = self._send(batch, payload)
            asked = dict(zip(ids, part))
            for group in self._server.collect({"ids": ids, "seconds": None}):
                for replies, file in group:
                    os.close(file)
                    (frame,) = replies["messages"]
                    node = asked[frame["metadata"]["reply_to_message_id"]]
                    error = frame["body"].get("error", (0, None if frame["note"] else "no answer"))
                    answers.append(Probed(node, frame["note"], error[1]))
        return answers

    def _collect(
        self, ids: list[str], seconds: float | None, *, is_given_up: bool
    ) -> list[flower.Message]:
        """Replies are in the order of their messages and not of their arrival, so sums repeat."""
        replies = {}
        request: fields.Collect = {
            "ids": [str(each) for each in ids],
            "seconds": seconds and float(seconds),
        }
        for group in self._server.collect(request):
            loaded = [self._inbox.load(batch, file) for batch, file in group]
            replies.update({reply.metadata.reply_to_message_id: reply for reply in loaded})
            if self.observer:
                self.observer.received(loaded, [batch["messages"][0] for batch, _ in group])
        for answered in replies:
            self._unanswered.pop(answered, None)
        for kept in self._pushed.values():
            for answered in kept.keys() & replies.keys():
                del kept[answered]
        if self.observer:
            missing = [each for each in ids if each in self._unanswered]
            self.observer.collected(missing, is_given_up=is_given_up)
        return [replies[each] for each in dict.fromkeys(ids) if each in replies]
