"""The memory of all processes, which counts files in memory that no process has mapped."""

import threading
from pathlib import Path

_PAUSE_SECONDS = 0.05


def _in_use_mb() -> float:
    facts = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return (int(facts["AnonPages:"]) + int(facts["Shmem:"])) * 1024 / 1e6


class Peak:
    """By how much the machine's use grows at most. Nothing else should run meanwhile."""

    def __init__(self) -> None:
        self.mb, self._before = 0.0, _in_use_mb()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def _watch(self) -> None:
        while not self._is_over.wait(_PAUSE_SECONDS):
            self.mb = max(self.mb, _in_use_mb() - self._before)

    def __enter__(self) -> "Peak":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()
