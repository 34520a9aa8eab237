"""Knows which version of its `context.state` each node is at.

`crates/runner/src/workers/versions.rs` is the other side.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from ..channel.fields import News, StateNote
from .checkpoints import Checkpoint


@dataclass
class _Node:
    version: str = ""
    # The node's process and its count of messages, as of that version.
    reached: tuple[int, int] | None = None
    # Why no checkpoint can have its state. It continues a sentence that starts with the node.
    trouble: str | None = None
    # The ticks at which the messages were sent that have no reply yet.
    open: set[int] = field(default_factory=set)
    # The tick at which a message was given up, which the node may still answer.
    unsure_since: int | None = None
    # The tick of the latest message that it has answered.
    answered: int = -1
    has_overlaps: bool = False
    has_state: bool = False
    is_stock: bool = False


class NodeStates:
    """The caller holds a lock."""

    def __init__(self, lineage: int, *, is_stateless: bool) -> None:
        self._lineage = lineage
        self._is_stateless = is_stateless
        self._nodes: dict[int, _Node] = {}
        # How often the attempt has restored a checkpoint.
        self.epoch = 0
        self._ticks = itertools.count()
        # Each open message's node and tick, by its id.
        self._open: dict[str, tuple[int, int]] = {}

    def note_for(self, node_id: int, kept: Iterable[Checkpoint]) -> tuple[StateNote, int]:
        """For a message that is about to be sent. Also return its tick."""
        node, tick = self._nodes.setdefault(node_id, _Node()), next(self._ticks)
        node.has_overlaps |= bool(node.open)
        node.open.add(tick)
        versions = {each.versions.get(str(node_id), "") for each in kept}
        stored = [version for version in versions if "-" in version]
        note: StateNote = {"lineage": self._lineage, "epoch": self.epoch, "version": node.version}
        note["kept"] = stored
        return note, tick

    def probe_for(self, version: str) -> StateNote:
        return {"lineage": self._lineage, "version": version, "is_probe": True}

    def sent(self, message_id: str, node_id: int, tick: int) -> None:
        # The server takes a message that is sent twice for one.
        if earlier := self._open.get(message_id):
            self._nodes[node_id].open.discard(earlier[1])
        self._open[message_id] = node_id, tick

    def give_up(self, message_id: str) -> None:
        if closed := self._close(message_id):
            closed[0].unsure_since = next(self._ticks)

    def pass_over(self, message_id: str, note: StateNote | None) -> None:
        """The devices have kept the reply from the ServerApp. Without a note, no worker had it."""
        if note:
            self.replied(message_id, note, is_error=False)
        else:
            self._close(message_id)

    def forget(self) -> None:
        """A script's next simulation has nodes without any state."""
        self._open.clear()
        self._nodes.clear()

    def _close(self, message_id: str) -> tuple[_Node, int] | None:
        if message_id not in self._open:
            return None
        node_id, tick = self._open.pop(message_id)
        self._nodes[node_id].open.discard(tick)
        return self._nodes[node_id], tick

    def replied(self, message_id: str, note: StateNote | None, *, is_error: bool) -> News:
        """Return news for the server, if the node has restarted and that matters."""
        if not (closed := self._close(message_id)):
            return {}
        node, tick = closed
        node.answered = max(node.answered, tick)
        if not note:
            # The error may be the server's, for a node that works on.
            if is_error:
                node.unsure_since = next(self._ticks)
            node.is_stock |= not is_error
            return {}
        if node.unsure_since is not None and node.unsure_since < tick:
            node.unsure_since = None
        process, count = note["process"], note["count"]
        has_restarted = node.reached is not None and node.reached[0] != process
        if has_restarted or (process, count) >= (node.reached or (process, 0)):
            node.version, node.trouble = note["version"], note["trouble"]
            node.reached = process, count
        node.has_state |= "-" in note["version"]
        if has_restarted and node.has_overlaps and node.has_state:
            return {
                "loss": "a node restarted between overlapping messages, and may have lost state"
            }
        if has_restarted and note["is_warm"]:
            return {
                "warning": "a node restarted, and its warm worker lost its globals and generators"
            }
        return {}

    def obstacle(self) -> tuple[int, str] | None:
        """A node whose state no checkpoint can have, and why."""
        for node_id, node in self._nodes.items():
            if node.is_stock and not self._is_stateless:
                advice = "if the app keeps nothing there, set `stateless = true` in [tool.umbel]"
                return (
                    node_id,
                    f"is Flower's own SuperNode, whose context.state cannot be saved; {advice}",
                )
            if node.trouble:
                return node_id, node.trouble
        return None

    def versions(self, listed: list[int]) -> dict[str, str]:
        """As of each node's last reply."""
        nodes = {node_id: self._nodes[node_id] for node_id in listed if node_id in self._nodes}
        return {str(node_id): node.version for node_id, node in nodes.items() if node.version}

    def stragglers(self, listed: list[int]) -> list[int]:
        """Those that may have changed their state for a message which will not be sent again."""
        unsure = {node_id for node_id, it in self._nodes.items() if it.unsure_since is not None}
        return [each for each in listed if each in unsure] if self.any_has_state() else []

    def overtaken(self, resent: Container[str]) -> int | None:
        """A node with an open message that cannot be sent again after a resume.

        It is not among `resent`, or the node's state has moved on to a later message.
        """
        for message_id, (node_id, tick) in self._open.items():
            node = self._nodes[node_id]
            if message_id not in resent or (node.has_state and node.answered > tick):
                return node_id
        return None

    def any_has_state(self) -> bool:
        return any(node.has_state for node in self._nodes.values())

    def restore(self, versions: dict[str, str]) -> None:
        """Each node goes back to its version with its next message."""
        self.epoch += 1
        self._open.clear()
        self._nodes = {int(node_id): _Node(version) for node_id, version in versions.items()}
