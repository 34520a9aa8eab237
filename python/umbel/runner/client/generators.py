"""Gives a forked worker the randomness of a new process.

A fork copies every generator. Without this, each message would draw the same numbers, and a client
that adds noise for privacy would add the same noise in every round.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.random

from ..checkpoint.entropy import UNSEEDED

# torch draws 53 bits for its seed. One with at most 32 was almost surely given by hand.
HAND_MADE_SEEDS = range(2**32)
# Fewer could equal a seed that was given by hand.
_LEAST_ENTROPY_BYTES = 4
_GIVEN = "given "


class Generators:
    """The generators that libraries have made at import and seeded from the system.

    One that a library seeds with a number starts the same in every new process, and is left alone.
    """

    def __init__(self) -> None:
        self._python: dict[int, random.Random] = {}
        self._numpy: list[Any] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Libraries are imported within this."""
        module: Any = random
        seed, urandom = random.Random.seed, module._urandom
        entropy: set[int | bytes] = set()

        def note_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._python.pop(id(generator), None)
            if a is None or (isinstance(a, (int, bytes)) and a in entropy):
                self._python[id(generator)] = generator
            seed(generator, a, version)

        # NumPy takes its entropy from `secrets`, and that from here. A library may call it itself.
        def note_entropy(size: int) -> bytes:
            drawn: bytes = urandom(size)
            if size >= _LEAST_ENTROPY_BYTES:
                entropy.update(
                    [drawn, int.from_bytes(drawn, "big"), int.from_bytes(drawn, "little")]
                )
            return drawn

        module.Random.seed, module._urandom, os.urandom = note_seed, note_entropy, note_entropy
        try:
            yield
        finally:
            module.Random.seed, module._urandom, os.urandom = seed, urandom, urandom
        for thing in gc.get_objects():
            if issubclass(type(thing), np.random.BitGenerator):
                source = getattr(thing._seed_seq, "entropy", None)
                if isinstance(source, int) and source in entropy:
                    self._numpy.append(thing)

    def reseed(self) -> None:
        """CPython has reseeded the functions of `random` by itself."""
        np.random.seed()
        if torch := sys.modules.get("torch"):
            # `torch.seed` would also queue calls for CUDA.
            torch.default_generator.seed()
        for generator in self._python.values():
            generator.seed()
        for bits in self._numpy:
            bits.__init__()


def _is_torch_used() -> bool:
    """Unlike the other generators, torch's may have been made by the very imports in question."""
    if not (torch := sys.modules.get("torch")):
        return False
    seed = torch.initial_seed()
    untouched = torch.Generator().manual_seed(seed).get_state()
    return seed in HAND_MADE_SEEDS or not torch.equal(torch.get_rng_state(), untouched)


def run_seed(number: int, simulation: int = 0) -> str:
    """What the nodes' generators follow from in a run that has been given a seed."""
    return f"{_GIVEN}{number} {simulation}"


def number_in(seed: str) -> int | None:
    """The run's own seed, if it has been given one."""
    return int(seed.split()[1]) if seed.startswith(_GIVEN) else None


def give(seed: int) -> None:
    """To the generators that every process has."""
    random.seed(seed)
    np.random.seed(seed)
    UNSEEDED.seed(f"unseeded {seed}")


def noting(seed: Any, note: Callable[[Any], object]) -> Any:
    """A function that seeds, and then calls `note` with the seed if it was given one."""

    @functools.wraps(seed)
    def hooked(*args: object, **kwargs: object) -> object:
        answer = seed(*args, **kwargs)
        if (given := next(iter([*args, *kwargs.values()]), None)) is not None:
            note(given)
        return answer

    return hooked


def watch_seeds(note: Callable[[Any], object]) -> None:
    """From now on, call `note` with each seed that is given to `random` or to NumPy."""
    for module in (random, np.random):
        module.seed = noting(module.seed, note)  # type: ignore[attr-defined]


def shared_state() -> object:
    """Changes when code seeds or draws from the generators that apps share with libraries."""
    _, keys, *rest = np.random.get_state()
    return random.getstate(), bytes(keys), rest, _is_torch_used()  # type: ignore[arg-type]
