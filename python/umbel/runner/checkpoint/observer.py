"""Follows what the grid exchanges, for the sake of checkpoints."""

from __future__ import annotations

from ..channel import fields
from ..compat import flower
from . import digests
from .files import later_names
from .journal import Journals

_OWN_LOOP = (
    "its ServerApp has a loop of its own, whose rounds Umbel cannot tell, and saves nothing in"
    " UMBEL_CHECKPOINT_DIR"
)


def round_named_by(message: flower.Message) -> int:
    """0 if it names none."""
    configs = message.content.config_records.values() if message.has_content() else []
    names = [message.metadata.group_id, *(config.get("server-round") for config in configs)]
    return next((int(str(name)) for name in names if str(name).isdecimal()), 0) % 2**32


class Exchanges:
    def __init__(self, journals: Journals) -> None:
        self._journals, self._attempt = journals, journals.attempt
        self._batches_by_hand = 0
        self._has_trained_by_hand = False
        self._said: set[str] = set()
        # What each open message is called in the trace, by its id.
        self._keys: dict[str, str] = {}

    def before_sending(
        self, messages: list[flower.Message], frames: list[fields.Message]
    ) -> list[int]:
        """Give each frame its note, and return tickets for `after_sending`."""
        attempt = self._attempt
        is_training = messages[0].metadata.message_type.startswith("train")
        with attempt.lock:
            later_names.show()
            attempt.tracking.watch()
            attempt.keep_app_files(round_named_by(messages[0]))
            if not (journal := self._journals.current):
                self._note_sending_by_hand(is_training=is_training)
            elif not is_training and attempt.repeats.awaits_aggregation:
                journal.aggregated()
            tickets, kept = [], attempt.folder.needed()
            for frame in frames:
                note, tick = attempt.nodes.note_for(frame["metadata"]["dst_node_id"], kept)
                note["has_no_checkpoints"] = attempt.is_obstructed
                note["needs_new_noise"] = attempt.repeats.needs_new_noise
                if attempt.repeats.compares_object_ids:
                    note["wants_object_ids"] = True
                frame["note"] = note
                tickets.append(tick)
            return tickets

    def _note_sending_by_hand(self, *, is_training: bool) -> None:
        attempt, self._batches_by_hand = self._attempt, self._batches_by_hand + 1
        cause = attempt.unknown_loop or _OWN_LOOP
        if attempt.app_files or attempt.plan or attempt.is_obstructed:
            return
        is_loop = is_training or (self._batches_by_hand > 2 and not self._journals.count)
        if self._has_trained_by_hand:
            attempt.obstruct(cause)
        # A few questions, or one round by hand, may only prepare a loop that takes checkpoints.
        elif is_loop and not attempt.around.kinds.sources.mention("UMBEL_CHECKPOINT_DIR"):
            attempt.obstruct_for_now(cause)

    def after_sending(
        self,
        messages: list[flower.Message],
        tickets: list[int],
        ids: list[str],
        arrays_ids: list[str],
    ) -> None:
        attempt = self._attempt
        with attempt.lock:
            entries, configs = {}, {}
            for message, tick, message_id, arrays in zip(messages, tickets, ids, arrays_ids):
                node = message.metadata.dst_node_id
                attempt.nodes.sent(message_id, node, tick)
                content = message.content if message.has_content() else {}
                if id(content) not in configs:
                    configs[id(content)] = digests.of_configs(content, attempt.around.circumstances)
                key = attempt.repeats.key_for(node, message.metadata.message_type)
                self._keys[message_id], entries[key] = key, [arrays, configs[id(content)]]
            attempt.repeats.sent(entries, len(attempt.grid.roster.ids))
            if self._journals.current:
                self._journals.current.sent()

    def received(self, replies: list[flower.Message], frames: list[fields.Message]) -> None:
        attempt, usable = self._attempt, {}
        with attempt.lock:
            for reply, frame in zip(replies, frames):
                self._note_state(frame)
                key = self._keys.pop(frame["metadata"]["reply_to_message_id"], None)
                if key and reply.has_error():
                    attempt.repeats.failed(key)
                elif key:
                    usable[key] = digests.of_reply(frame["arrays_id"], reply.content)
            if usable:
                attempt.repeats.replied(usable)

    def _note_state(self, frame: fields.Message) -> None:
        attempt, facts, note = self._attempt, frame["metadata"], frame["note"]
        is_error = "error" in frame["body"]
        news = attempt.nodes.replied(facts["reply_to_message_id"], note, is_error=is_error)
        if news and repr(news) not in self._said:
            self._said.add(repr(news))
            attempt.tell(**news)
        if note and note["has_state_in_globals"] and attempt.nodes.epoch:
            attempt.refuse(f"each node {note['trouble']}")
        is_training = facts["message_type"].startswith("train")
        self._has_trained_by_hand |= is_training and not self._journals.current
        attempt.repeats.has_warm_nodes |= bool(note and note["is_warm"])

    def passed_over(self, notes: list[tuple[str, fields.StateNote | None]]) -> None:
        """The devices have called for these losses, so every attempt has the same."""
        with self._attempt.lock:
            for message_id, note in notes:
                self._attempt.nodes.pass_over(message_id, note)
                self._keys.pop(message_id, None)

    def collected(self, missing: list[str], *, is_given_up: bool) -> None:
        """The app is about to get the replies. It has none to the messages in `missing`."""
        attempt = self._attempt
        with attempt.lock:
            if missing:
                attempt.repeats.depends_on_timing()
            for message_id in missing if is_given_up else []:
                attempt.nodes.give_up(message_id)
                attempt.has_given_up = True
                if key := self._keys.pop(message_id, None):
                    attempt.repeats.failed(key)
            attempt.repeats.before_aggregating()
