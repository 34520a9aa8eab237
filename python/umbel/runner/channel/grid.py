"""Umbel's own `Grid`. `crates/runner/src/exchange` is the other side.

It has no threads and never sleeps, so it draws nothing from the app's `random`.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import os
import threading
import time as real_time
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple, Protocol

from ..compat import flower, on_demand
from . import fields
from .calls import Server
from .clock import EPOCH_SECONDS, Clock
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


_HAS_HAD_REPLY = (
    "after it was resumed, it asked for a reply that it has had; save its state only when it has"
    " dealt with all replies of a `pull_messages`"
)


class Seeds(Protocol):
    """Says what the generators of the nodes follow from. See `server/seeds.py`."""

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

    def passed_over(self, notes: list[tuple[str, fields.StateNote | None]]) -> None: ...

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


def _date(message: flower.Message, time: int) -> None:
    flower.set_metadata(message, created_at=EPOCH_SECONDS + time / 1e6)


@dataclasses.dataclass
class Spent:
    """What the messages have cost so far."""

    batches: int = 0
    sent: int = 0
    received: int = 0
    # By `time.monotonic`.
    first_sent_at: float | None = None

    def note_sending(self, size: int) -> None:
        self.batches, self.sent = self.batches + 1, self.sent + size
        self.first_sent_at = self.first_sent_at or real_time.monotonic()


class RunnerGrid(flower.Grid):
    def __init__(
        self,
        server: Server,
        run: flower.Run,
        simulation: fields.Simulation | None = None,
        seeds: Seeds | None = None,
    ) -> None:
        """A simulation has `seeds`, and so has a run with a seed on nodes of its own."""
        self.seeds, self.simulation = seeds, simulation
        # Set if the simulation has devices.
        self.clock: Clock | None = None
        # For a script: gives the file with its ClientApp as that is now.
        self.program: Callable[[], str] | None = None
        memory = simulation["memory"] if simulation else None
        self._outbox, self._inbox = Outbox(memory), Inbox(memory // 8 if memory else _REPLY_BYTES)
        self.server = server
        self.spent = Spent()
        # In simulated time, the ids that the latest replies have answered.
        self.last_pulled: list[str] = []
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
        # When the messages that are being sent again were sent by the interrupted attempt.
        self._first_sent: list[int] = []

    def begin_simulation(self, simulation: fields.Simulation) -> None:
        """For a script, whose nodes begin anew."""
        self.simulation, self.roster = simulation, Roster.of_simulation(simulation)
        for known in (self._unanswered, self._pushed, self._known_as):
            known.clear()
        if self.clock:
            self.clock.begin_simulation()

    @property
    def has_open_messages(self) -> bool:
        return bool(self._unanswered)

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
        ids = self.all_nodes().ids
        if self.clock and self.simulation and self.simulation["has_availability"]:
            ids = [ids[partition] for partition in self.clock.online(self.server)[0]]
        if self.clock and self.clock.can_wait():
            self.clock.read()
        return ids.copy()

    def get_nodes(self) -> list[on_demand.NodeInfo]:
        """Only releases from 1.39 call this, and only they have this form of `NodeInfo`."""
        from ..compat.on_demand import NodeInfo

        if not self.simulation:
            return [NodeInfo(**facts) for facts in self.server.call("node_facts", {})]
        run, nodes, online = self._run, self.roster, self.get_node_ids()
        alike: dict[str, Any] = {
            "status": "online",
            "owner_aid": run.flwr_aid,
            "owner_name": run.account_name,
            "registered_at": run.running_at,
            "last_activated_at": run.running_at,
            "heartbeat_interval": _NO_HEARTBEATS,
        }
        return [NodeInfo(node_id=it, name=nodes.name_of(it), **alike) for it in online]

    def all_nodes(self) -> Roster:
        """With the devices that are offline."""
        # A simulation's nodes never change.
        if not self.simulation:
            self.roster = Roster.of_server(self.server.call("nodes", {}))
        return self.roster

    def push_messages(self, messages: Iterable[flower.Message]) -> list[str]:
        messages = list(messages)
        if not messages:
            return []
        for message in messages:
            flower.set_metadata(message, run_id=self._run.run_id, src_node_id=flower.SERVER_NODE_ID)
            if self.clock:
                # The ids of messages follow from this, and one may be sent twice at one time.
                flower.set_metadata(message, created_at=real_time.time())
        self._inbox.tidy()
        batch, observer = dump_batch(messages, payload := PayloadWriter()), self.observer
        tickets = observer.before_sending(messages, batch["messages"]) if observer else []
        if self.seeds:
            for frame in batch["messages"]:
                facts = frame["metadata"]
                frame["seed"] = self.seeds.next_for(facts["dst_node_id"], facts["message_type"])
        if self.program:
            program = self.program()
            for frame in batch["messages"]:
                frame["program"] = program
        if self.clock:
            self.clock.start(self.server)
            times = self._first_sent or [self.clock.now] * len(messages)
            for frame, time in zip(batch["messages"], times):
                frame["clock"] = time
        ids, arrays_ids, size = self._send(batch, payload)
        self.spent.note_sending(size)
        if self.clock:
            self.clock.sent(ids, times)
            for message, time in zip(messages, times):
                _date(message, time)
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
            return self.server.call("send", batch, file)

    def _keep_pushed(self, messages: dict[str, flower.Message]) -> None:
        for message_id, message in messages.items():
            kept = self._pushed.setdefault(message.metadata.dst_node_id, {})
            if len(kept) < _MOST_KEPT_FOR_NODE and message.has_content():
                kept[message_id] = _draft_of(message)

    def unanswered_pushes(self) -> dict[str, tuple[str, Draft]]:
        """For each message's id, the id that the app knows it by and its draft."""
        drafts = [item for kept in self._pushed.values() for item in kept.items()]
        return {key: (self._known_as.get(key, key), draft) for key, draft in drafts}

    def send_again(
        self, pushes: dict[str, tuple[str, Draft]], times: Mapping[str, int] | None = None
    ) -> None:
        """The app goes on to ask for their replies by the ids of the interrupted attempt."""
        self._first_sent = [times[key] for key in pushes] if times else []
        ids = self.push_messages(self.create_message(*draft) for _, draft in pushes.values())
        self._first_sent = []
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
        if self.clock and replies:
            self.last_pulled = [reply.metadata.reply_to_message_id for reply in replies]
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
            ids, *_ = self._send(batch, payload)
            asked = dict(zip(ids, part))
            for group in self.server.collect({"ids": ids, "seconds": None, "now": None}):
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
            "now": None,
        }
        if self.clock:
            return self._collect_by(self.clock, request, is_given_up=is_given_up)
        for group in self.server.collect(request):
            loaded = [self._inbox.load(batch, file) for batch, file in group]
            replies.update({reply.metadata.reply_to_message_id: reply for reply in loaded})
            self.spent.received += sum(batch["messages"][0].get("bytes", 0) for batch, _ in group)
            if self.observer:
                self.observer.received(loaded, [batch["messages"][0] for batch, _ in group])
        self._forget(replies.keys())
        if self.observer:
            missing = [each for each in ids if each in self._unanswered]
            self.observer.collected(missing, is_given_up=is_given_up)
        return [replies[each] for each in dict.fromkeys(ids) if each in replies]

    def _forget(self, answered: Set[str]) -> None:
        for each in answered:
            self._unanswered.pop(each, None)
        for node, kept in list(self._pushed.items()) if answered else []:
            for each in kept.keys() & answered:
                del kept[each]
            if not kept:
                del self._pushed[node]

    def _collect_by(
        self, clock: Clock, request: fields.Collect, *, is_given_up: bool
    ) -> list[flower.Message]:
        """Replies that the app polls for are in the order of their arrival."""
        ids, endings = request["ids"], list[fields.Waited]()
        clock.prepare_to_wait()
        clock.let_others_send()
        if is_given_up:
            # No time at all would mean that the app only looks.
            request["seconds"] = (
                None if request["seconds"] is None else max(request["seconds"], 1e-9)
            )
        else:
            request["ids"] = clock.may_have_come(ids)
            if clock.is_resumed and any(it not in self._unanswered for it in request["ids"]):
                clock.warn(_HAS_HAD_REPLY)
        request["now"] = clock.now
        groups = self.server.collect(request, endings.append) if request["ids"] else ()
        loaded = [(self._inbox.load(b, file), b["messages"][0]) for it in groups for b, file in it]
        found = {frame["metadata"]["reply_to_message_id"]: (it, frame) for it, frame in loaded}
        for waited in endings:
            clock.waited(waited, ids if is_given_up else found)
            if self.observer:
                self.observer.passed_over(waited["unanswered"])
                self.observer.received([it for it, _ in loaded], [frame for _, frame in loaded])
                self.observer.collected([], is_given_up=is_given_up)
        self._forget(found.keys())
        if not (found or is_given_up):
            clock.asked_in_vain(tuple(ids))
            return []
        pairs = [found[each] for each in dict.fromkeys(ids) if each in found]
        for reply, frame in pairs:
            _date(reply, frame.get("clock") or clock.now)
            self.spent.received += frame.get("bytes", 0)
            clock.on_reply(reply)
        if not is_given_up:
            pairs.sort(key=lambda pair: pair[1].get("clock") or 0)
        return [reply for reply, _ in pairs]
