"""Says what the generators of a simulation's nodes follow from. `client/seeding.py` seeds them."""

from __future__ import annotations

import collections
import hashlib
import secrets
import sys
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.random

from ..client.generators import HAND_MADE_SEEDS, watch_seeds

# Among the counts: where all of them start.
_FIRST = ""


class NodeSeeds:
    def __init__(self) -> None:
        # It follows from the seeds that the ServerApp has given before its first message. If there
        # are none, it is new in each run.
        self.seed = ""
        self._given: list[object] = []
        # By node and message type.
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def watch(self) -> None:
        """Comes right before the app is loaded."""
        watch_seeds(self._note)

    def _note(self, given: Any) -> None:
        if not self.seed:
            self._given.append(np.asarray(given).tolist())

    def next_for(self, node_id: int, message_type: str) -> tuple[str, int]:
        """The run's seed, and a number that no other such message to the node has."""
        with self._lock:
            self.seed = self.seed or self._settle()
            key = f"{node_id} {message_type}"
            self._counts[key] += 1
            return self.seed, self._counts[_FIRST] + self._counts[key]

    def _settle(self) -> str:
        torch = sys.modules.get("torch")
        if torch and torch.initial_seed() in HAND_MADE_SEEDS:
            self._given.append(torch.initial_seed())
        if not self._given:
            return secrets.token_hex(32)
        return hashlib.sha256(repr(self._given).encode()).hexdigest()

    def counts(self, resent: Iterable[tuple[int, str]]) -> dict[str, int]:
        """For a checkpoint, after which messages of these nodes and types are sent again."""
        with self._lock:
            again = collections.Counter(f"{node_id} {kind}" for node_id, kind in resent)
            return {_FIRST: 0, **(self._counts - again)}

    def restore(self, seed: str, counts: dict[str, int]) -> None:
        """Without counts, the messages so far are not known, and must not share their noise."""
        self.seed = seed
        self._counts = collections.Counter(counts or {_FIRST: secrets.randbits(48)})
