"""Controls where a ServerApp's randomness comes from when the app gives no seed.

The code before a training runs again in each attempt, and must draw the same numbers again. So its
entropy follows from a seed that the training's checkpoints keep. `secrets` and `os.urandom` stay as
they are, since keys must not follow from anything on a disk.
"""

from __future__ import annotations

import functools
import hashlib
import os
import random
import secrets
import sys
import threading
import types
from typing import Any

import numpy as np
import numpy.random

from ..app.imports import ImportHook
from ..app.sources import RUNNER, is_known, is_standard

_SEED_BYTES = 32
# They draw entropy on behalf of their callers.
_AGENTS = ("numpy.", "scipy.", "sklearn.", "opacus.")
# In a run that has a seed, the generators that the app makes without one follow from this.
UNSEEDED = random.Random(0)


def _is_for_app() -> bool:
    """Whether the app asks for entropy, and not a library that needs a name or an id."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(RUNNER):
        frame = frame.f_back
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if name == "tempfile" or (frame.f_code.co_name == "<module>" and not _may_ask(frame)):
            return False
        if not (is_standard(frame.f_code.co_filename) or name.startswith(_AGENTS)):
            return _may_ask(frame)
        frame = frame.f_back
    return False


def _may_ask(frame: types.FrameType) -> bool:
    file = frame.f_code.co_filename
    is_other = is_standard(file) or file.startswith(RUNNER)
    return not (is_other or ("-packages/" in file and is_known(frame.f_globals.get("__name__"))))


class Entropy:
    def __init__(self) -> None:
        # What the entropy since the last training has followed from.
        self.seed = ""
        # Whether the app has drawn entropy that no attempt can draw again.
        self.is_drawn = False
        self._is_repeatable = False
        self._count = 0
        self._owner = os.getpid(), threading.get_ident()
        self._has_run_seed = self._has_hooks = False

    def follow_run_seed(self) -> None:
        self._has_run_seed = True
        self._hook_sources()

    def install(self, seed: str) -> None:
        """Before the app is loaded. An empty seed asks for a new one."""
        self.repeat(seed)
        random.seed(self._next(256))
        np.random.seed([self._next(32) for _ in range(8)])
        of_torch = self._next(53)

        def seed_torch(_name: str) -> None:
            hook.remove()
            sys.modules["torch"].manual_seed(of_torch)

        hook = ImportHook(lambda name, _: name == "torch", seed_torch)
        if "torch" in sys.modules:
            seed_torch("torch")
        self._hook_sources()

    def repeat(self, seed: str) -> None:
        self.seed, self._count = seed or secrets.token_hex(_SEED_BYTES), 0
        self._is_repeatable = True

    def stop_repeating(self) -> None:
        self._is_repeatable = False

    def _next(self, bits: int) -> int:
        self._count += 1
        stream = hashlib.shake_256(f"{self.seed} {self._count}".encode()).digest(bits // 8 + 1)
        return int.from_bytes(stream, "little") % (1 << bits)

    def _repeatable(self, bits: int) -> int | None:
        if not _is_for_app():
            return None
        if self._has_run_seed and self._owner[0] == os.getpid():
            return UNSEEDED.getrandbits(bits)
        if self._is_repeatable and self._owner == (os.getpid(), threading.get_ident()):
            return self._next(bits)
        self.is_drawn = True
        return None

    def _hook_sources(self) -> None:
        if self._has_hooks:
            return
        self._has_hooks = True
        pythons: Any = random
        numpys: Any = np.random.bit_generator
        seed, randbits, urandom = random.Random.seed, numpys.randbits, os.urandom

        @functools.wraps(seed)
        def seed_python(self: random.Random, a: Any = None, version: int = 2) -> None:
            seed(self, entropy._repeatable(256) if a is None else a, version)

        def seed_numpy(bits: int) -> Any:
            return self._repeatable(bits) or randbits(bits)

        @functools.wraps(urandom)
        def note(size: int, /) -> bytes:
            self.is_drawn = self.is_drawn or _is_for_app()
            return urandom(size)

        entropy = self
        pythons.Random.seed, numpys.randbits = seed_python, seed_numpy
        pythons.seed = pythons._inst.seed
        pythons._urandom = os.urandom = note
