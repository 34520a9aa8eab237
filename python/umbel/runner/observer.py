"""Follows what the grid exchanges, for the sake of checkpoints."""

from __future__ import annotations

from typing import Any

from .attempt import Attempt

_OWN_LOOP = "its ServerApp has a loop of its own, and has saved nothing in UMBEL_CHECKPOINT_DIR"


def _round_named_by(message: Any) -> int:
    """0 if it names none."""
    configs = message.content.config_records.values() if message.has_content() else []
    names = [message.metadata.group_id, *(config.get("server-round") for config in configs)]
    return next((int(str(name)) for name in names if str(name).isdecimal()), 0) % 2**32


class Exchanges:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._has_trained_by_hand = False
        self._said: set[str] = set()

    def before_sending(self, messages: list[Any], frames: list[Any]) -> list[int]:
        """Give each frame its note, and return tickets for `after_sending`."""
        attempt = self._attempt
        with attempt.lock:
            attempt.tracking.watch()
            attempt.keep_app_files(_round_named_by(messages[0]))
            if self._has_trained_by_hand and not (
                attempt.app_files or attempt.is_in_loop or attempt.plan
            ):
                attempt.obstruct(_OWN_LOOP)
            tickets, kept = [], [*attempt.folder.kept, *filter(None, [attempt.held])]
            for frame in frames:
                frame["note"], tick = attempt.nodes.note_for(frame["metadata"]["dst_node_id"], kept)
                frame["note"]["has_no_checkpoints"] = attempt.is_obstructed
                tickets.append(tick)
            return tickets

    def after_sending(
        self, frames: list[Any], tickets: list[int], ids: list[str], contents: list[str]
    ) -> None:
        attempt = self._attempt
        with attempt.lock:
            entries = []
            for frame, tick, message_id, content in zip(frames, tickets, ids, contents):
                node, kind = frame["metadata"]["dst_node_id"], frame["metadata"]["message_type"]
                attempt.nodes.sent(message_id, node, tick)
                entries.append((node, kind, content))
            if attempt.trace:
                if len(attempt.grid.places) != len(attempt.nodes_at_checkpoint):
                    attempt.trace.note_loss()
                attempt.trace.add("messages", entries)

    def received(self, frame: Any) -> None:
        attempt = self._attempt
        with attempt.lock:
            metadata, is_error = frame["metadata"], "error" in frame["body"]
            node, kind = metadata["src_node_id"], metadata["message_type"]
            news = attempt.nodes.replied(
                metadata["reply_to_message_id"], frame["note"], is_error=is_error
            )
            if news and repr(news) not in self._said:
                self._said.add(repr(news))
                attempt.tell(**news)
            self._has_trained_by_hand |= kind.startswith("train") and not attempt.is_in_loop
            if attempt.trace and is_error:
                attempt.trace.note_loss()
            elif attempt.trace:
                attempt.trace.add("replies", [(node, kind, frame["arrays_id"])])

    def gave_up(self, ids: list[str]) -> None:
        attempt = self._attempt
        with attempt.lock:
            for message_id in ids:
                attempt.nodes.give_up(message_id)
            attempt.has_given_up = True
            if attempt.trace:
                attempt.trace.note_loss()
