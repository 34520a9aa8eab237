"""Seeds a ServerApp, and says what its nodes' generators follow from. See `client/seeding.py`."""

from __future__ import annotations

import collections
import hashlib
import secrets
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.random

from ..app.imports import ImportHook
from ..checkpoint.entropy import Entropy
from ..client import generators
from ..client.generators import HAND_MADE_SEEDS, noting, run_seed, watch_seeds

# Among the counts: where all of them start.
_FIRST = ""


def _once_imported(name: str, use: Callable[[Any], object]) -> None:
    if name in sys.modules:
        use(sys.modules[name])
    else:
        ImportHook(lambda other, _: other == name, lambda _: use(sys.modules[name]))


def give(seed: int, entropy: Entropy) -> None:
    """As if the app began by seeding each library with this number."""
    generators.give(seed)
    entropy.follow_run_seed()
    _once_imported("torch", lambda torch: torch.manual_seed(seed))
    _once_imported("tensorflow", lambda tensorflow: tensorflow.random.set_seed(seed))


class NodeSeeds:
    def __init__(self, of_run: int | None = None) -> None:
        # It follows from the run's seed, or else from those that the ServerApp has given before its
        # first message. If there are none, it is new in each run.
        self.seed = ""
        self._of_run = of_run
        # The seeds of a script's earlier simulations.
        self._earlier: list[str] = []
        self._given: list[object] = []
        # By node and message type.
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def watch(self) -> None:
        """Comes right before the app is loaded."""
        watch_seeds(self._note)

    def watch_script(self) -> None:
        """Between two simulations, only a call shows that PyTorch has been seeded again."""

        def watch_torch(torch: Any) -> None:
            torch.manual_seed = noting(torch.manual_seed, lambda seed: self._note(int(seed)))

        _once_imported("torch", watch_torch)

    def end_simulation(self) -> None:
        """A script's next one is as if it ran alone, if the script gives seeds for it."""
        self._earlier.append(self.settled())
        self.seed, self._given, self._counts = "", [], collections.Counter()

    def settled(self) -> str:
        with self._lock:
            self.seed = self.seed or self._settle()
            return self.seed

    def _note(self, given: Any) -> None:
        if not self.seed:
            self._given.append(np.asarray(given).tolist())

    def next_for(self, node_id: int, message_type: str) -> tuple[str, int]:
        """The run's seed, and a number that no other such message to the node has."""
        self.settled()
        with self._lock:
            key = f"{node_id} {message_type}"
            self._counts[key] += 1
            return self.seed, self._counts[_FIRST] + self._counts[key]

    def _settle(self) -> str:
        if self._of_run is not None:
            return run_seed(self._of_run, len(self._earlier))
        if self._earlier and not self._given:
            return hashlib.sha256(self._earlier[-1].encode()).hexdigest()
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
