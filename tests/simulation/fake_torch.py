"""As much of PyTorch as a worker calls, with one GPU of 100 GiB that all processes share.

The folder `FAKE_GPU` has a file for each process with a context, which is locked while that lives.
"""

import fcntl
import os
import types
from pathlib import Path

import numpy as np

GIB = 1 << 30
Tensor = type("Tensor", (), {})
equal = np.array_equal


class Generator:
    device = types.SimpleNamespace(type="fake")

    def __init__(self, _device=None):
        self.seed()

    def seed(self):
        self.manual_seed(2**40)

    def manual_seed(self, number):
        self.number, self.offset = number, 0
        return self

    def get_state(self):
        return State([self.number, self.offset])

    def set_state(self, state):
        self.number, self.offset = state
        return self


class State(list):
    def numpy(self):
        return np.array(self)


class Cuda:
    def __init__(self):
        self._context = None
        self._generator, self._queued = Generator(), []
        self._lazy_seed_tracker = types.SimpleNamespace(get_calls=lambda: self._queued)
        self._reserved = self._peak = self._allocations = self._shortages = 0

    def manual_seed_all(self, seed):
        self._queued = [(lambda: seed, None)]
        self._generator.manual_seed(seed)

    def get_rng_state_all(self):
        self.init()
        return [self._generator.get_state()]

    def set_rng_state_all(self, states):
        self._generator.set_state(*states)

    def draw(self):
        self.init()
        self._generator.offset += 1
        return str(self._generator.get_state())

    def get_allocator_backend(self):
        return "native"

    def is_initialized(self):
        return self._context is not None

    def init(self):
        if "FAKE_GPU" not in os.environ:
            raise RuntimeError("Found no NVIDIA driver")
        if not self._context:
            self._context = Path(os.environ["FAKE_GPU"], str(os.getpid())).open("w")  # noqa: SIM115
            fcntl.flock(self._context, fcntl.LOCK_EX)
            self._reserve(0)

    def _reserve(self, size):
        self._reserved, self._peak = size, max(self._peak, size)
        os.truncate(self._context.fileno(), (GIB + size) >> 20)

    def contexts(self):
        """The bytes of each process."""
        sizes = []
        for path in Path(os.environ["FAKE_GPU"]).iterdir():
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    sizes.append(path.stat().st_size << 20)
        return sizes

    def mem_get_info(self):
        return max(100 * GIB - sum(self.contexts()), 0), 100 * GIB

    def allocate(self, gib):
        self.init()
        if gib * GIB > self.mem_get_info()[0]:
            self._shortages += 1
            raise RuntimeError("CUDA out of memory")
        self._allocations += 1
        self._reserve(self._reserved + gib * GIB)

    def empty_cache(self):
        self._reserve(0)

    def memory_stats(self):
        return {
            "allocation.all.allocated": self._allocations,
            "num_ooms": self._shortages,
            "reserved_bytes.all.current": self._reserved,
            "reserved_bytes.all.peak": self._peak,
        }


cuda, default_generator = Cuda(), Generator()
get_rng_state, manual_seed = default_generator.get_state, default_generator.manual_seed


def initial_seed():
    return default_generator.number
