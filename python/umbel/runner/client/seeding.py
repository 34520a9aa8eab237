"""Gives each message to a simulated node its own random numbers, on whichever worker it runs.

Before the app's import, the shared generators are seeded from the run's seed. Before each message,
they and those in the app's globals are seeded from their state after that import, and from the
message's turn. So a seed that the app gives at import counts, and so does one that it gives later.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.random

from ..app.imports import ImportHook
from ..checkpoint.entropy import UNSEEDED, Entropy
from ..checkpoint.objects.process_state import queued_seed
from .generators import give, number_in, watch_seeds

# `manual_seed` keeps only 32 bits, which two of a run's messages may well share. So the words of
# torch's Mersenne Twister are written too. They lie here, if its state has this size.
_TORCH_STATE_BYTES, _TORCH_WORDS = 5056, slice(3, 3 + 624)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _number(seed: bytes) -> int:
    return int.from_bytes(seed, "little")


def _short(seed: bytes) -> int:
    """Too large to be taken for one that was given by hand."""
    return _number(seed[:6]) | 1 << 52


def _seed_torch(generator: Any, seed: bytes) -> None:
    generator.manual_seed(_short(seed))
    if generator.device.type == "cpu" and len(state := generator.get_state()) == _TORCH_STATE_BYTES:
        words = np.frombuffer(hashlib.shake_128(seed).digest(4 * 624), np.uint32)
        state.numpy().view(np.uint64)[_TORCH_WORDS] = words
        generator.set_state(state)


def is_generator(thing: Any) -> bool:
    torch, cls = sys.modules.get("torch"), type(thing)
    is_common = issubclass(cls, (random.Random, np.random.RandomState, np.random.BitGenerator))
    return (is_common and cls is not random.SystemRandom) or bool(torch and cls is torch.Generator)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return repr(generator.getstate()).encode()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    return bytes(generator.get_state().numpy())


def _set_state(generator: Any, model: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(model.getstate())
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = model.state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(model.get_state(legacy=False))
    else:
        generator.set_state(model.get_state())


def _copy(generator: Any) -> Any:
    """Older releases of torch cannot copy their generators."""
    if isinstance(generator, (random.Random, np.random.RandomState, np.random.BitGenerator)):
        return copy.deepcopy(generator)
    return type(generator)(generator.device).set_state(generator.get_state())


def _seed(generator: Any, seed: bytes) -> None:
    if isinstance(generator, random.Random):
        generator.seed(_number(seed))
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(_number(seed)).state
    elif not isinstance(generator, np.random.RandomState):
        _seed_torch(generator, seed)
    elif isinstance(bits := generator._bit_generator, np.random.MT19937):
        generator.seed(np.frombuffer(seed, np.uint32))
    else:
        generator.set_state({**type(bits)(_number(seed)).state, "has_gauss": 0, "gauss": 0.0})


SHARED: list[Any] = [random._inst, np.random.mtrand._rand]


def _cuda() -> Any:
    """`torch.cuda`, if it is there and the worker may have a GPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return None if is_hidden else getattr(sys.modules.get("torch"), "cuda", None)


def _seed_cuda(seed: bytes) -> None:
    if cuda := _cuda():
        cuda.manual_seed_all(_short(seed))


def _cuda_state() -> list[Any] | int | None:
    """Until CUDA has started, this is a seed. Asking for more would start it."""
    if not (cuda := _cuda()):
        return None
    return list(cuda.get_rng_state_all()) if cuda.is_initialized() else queued_seed(cuda)


def _has_cuda_moved(before: list[Any] | int) -> bool:
    now = _cuda_state()
    if not isinstance(now, list):
        return now not in (None, before)
    if isinstance(before, int):
        before = [sys.modules["torch"].Generator("cuda").manual_seed(before).get_state()] * len(now)
    return [bytes(each.numpy()) for each in now] != [bytes(each.numpy()) for each in before]


def _seed_all_of_torch(seed: bytes) -> None:
    _seed_torch(sys.modules["torch"].default_generator, seed)
    _seed_cuda(seed)


def _seed_tensorflow(seed: bytes) -> None:
    sys.modules["tensorflow"].random.set_seed(_number(seed[:4]) >> 1)


def _given_to_torch(own: bytes) -> object:
    torch = sys.modules["torch"]
    return None if torch.initial_seed() == _short(own) else state_of(torch.default_generator)


def _given_to_tensorflow(own: bytes) -> object:
    seed = sys.modules["tensorflow.python.eager.context"].global_seed()
    return None if seed == _number(own[:4]) >> 1 else seed


# How to seed each, and what the app has seeded it with since. The app may import them at any time.
_LIBRARIES: dict[str, tuple[Callable[[bytes], None], Callable[[bytes], object]]] = {
    "torch": (_seed_all_of_torch, _given_to_torch),
    "tensorflow": (_seed_tensorflow, _given_to_tensorflow),
}


class Seeding:
    def __init__(self, run: str, *turn: object) -> None:
        """Comes right before the app's import. A worker for one message gives its turn here."""
        seed, shared = (run, *turn) if turn else run, SHARED.copy()
        self._number = number_in(run)
        if self._number is not None:
            Entropy().follow_run_seed()
            shared.append(UNSEEDED)
        # What the seeds of each generator and library follow from.
        self._generators = {each: _digest(seed, place) for place, each in enumerate(shared)}
        self._libraries = {name: _digest(seed, name) for name in _LIBRARIES}
        self._turn: object = None
        self._site: object = None
        self._is_importing = False
        self._given: list[object] = []
        watch_seeds(self._given.append)
        for name in _LIBRARIES:
            # Each has a hook of its own, since one library may import the other.
            ImportHook(lambda other, _, name=name: other == name, self._seed_library)  # type: ignore[misc]
        self.begin(None)
        # What the app draws at import, such as a split of its data, must equal the ServerApp's.
        if self._number is not None:
            self._is_importing = True
            give(self._number)
            for name in _LIBRARIES.keys() & sys.modules.keys():
                self._seed_library(name)

    def _seed_of(self, name: str) -> bytes:
        """Code that runs apart leaves TensorFlow's generators alone."""
        is_apart = self._site is not None and name == "torch"
        return _digest(self._libraries[name], self._site if is_apart else self._turn)

    def _seed_library(self, name: str) -> None:
        if not self._is_importing:
            _LIBRARIES[name][0](self._seed_of(name))
        elif name == "torch":
            sys.modules[name].manual_seed(self._number)
        else:
            sys.modules[name].random.set_seed(self._number)

    def _given_to_libraries(self) -> dict[str, object]:
        given = {
            name: _LIBRARIES[name][1](self._seed_of(name))
            for name in _LIBRARIES
            if name in sys.modules
        }
        return {name: it for name, it in given.items() if it is not None}

    def adopt(self, own_generators: list[Any]) -> None:
        """Comes right after an import, with the generators in the app's globals."""
        if self._is_importing:
            # The run's seed decides each message's numbers, also if the import has given another.
            self._is_importing = False
            self.add(own_generators)
            return
        for each in SHARED:
            if not self._is_untouched(each, self._generators[each]):
                self._generators[each] = _digest(state_of(each))
        self.add(own_generators)
        self._libraries.update(
            {name: _digest(it) for name, it in self._given_to_libraries().items()}
        )

    def add(self, generators: list[Any]) -> None:
        for each in generators:
            self._generators.setdefault(each, _digest(state_of(each)))

    def _is_untouched(self, generator: Any, base: bytes) -> bool:
        _seed(fresh := _copy(generator), _digest(base, self._site or self._turn))
        return state_of(fresh) == state_of(generator)

    def begin(self, turn: object) -> None:
        self._turn, self._site = turn, None
        self._given.clear()
        for generator, base in self._generators.items():
            _seed(generator, _digest(base, turn))
        for name in _LIBRARIES:
            if name in sys.modules:
                self._seed_library(name)

    def is_seeded_by_app(self) -> bool:
        """In the current message."""
        return bool(self._given or self._given_to_libraries())

    def _bases(self) -> dict[Any, bytes]:
        torch = sys.modules.get("torch")
        of_torch = {torch.default_generator: self._libraries["torch"]} if torch else {}
        return {**self._generators, **of_torch}

    def watch(self) -> Callable[[], bool]:
        """The result tells whether anything has been drawn or seeded since this call."""
        states, cuda = {each: state_of(each) for each in self._bases()}, _cuda_state()

        def has_moved() -> bool:
            # PyTorch may have been imported meanwhile.
            return _has_cuda_moved(_short(self._seed_of("torch")) if cuda is None else cuda) or any(
                state_of(each) != states[each]
                if each in states
                else not self._is_untouched(each, base)
                for each, base in self._bases().items()
            )

        return has_moved

    @contextlib.contextmanager
    def apart(self, site: object, *, may_seed: bool) -> Iterator[None]:
        """For code that only some of a worker's messages run: a late import, or a cache's filling.

        Its numbers follow from `site` and not from the message, which goes on as if the code had
        drawn nothing. With `may_seed`, a seed that it gives counts like one at the app's import,
        unless the message has drawn numbers already.
        """
        outer, given, bases = self._site, list(self._given), self._bases()
        is_seeded, saved = self.is_seeded_by_app(), {each: _copy(each) for each in bases}
        untouched = (self._is_untouched(each, base) for each, base in bases.items())
        may_seed, cuda = may_seed and not (is_seeded or outer) and all(untouched), _cuda_state()
        may_seed = may_seed and not _has_cuda_moved(_short(self._seed_of("torch")))
        if not is_seeded:
            self._site = site
            for each, base in bases.items():
                _seed(each, _digest(base, site))
            _seed_cuda(self._seed_of("torch"))
        try:
            yield
        finally:
            if may_seed and (self._given or "torch" in self._given_to_libraries()):
                self.adopt([])
                self.begin(self._turn)
            else:
                self._site, self._given[:] = outer, given
                for each, base in self._bases().items():
                    if each in saved:
                        _set_state(each, saved[each])
                    else:
                        _seed(each, _digest(base, outer or self._turn))
                if cuda is None:
                    _seed_cuda(self._seed_of("torch"))
                elif isinstance(cuda, int):
                    sys.modules["torch"].cuda.manual_seed_all(cuda)
                else:
                    sys.modules["torch"].cuda.set_rng_state_all(cuda)
