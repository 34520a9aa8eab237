"""Virtual nodes against Flower's Ray engine, a plain loop and pfl, each with two workers."""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial

from bench.apps import CUT_OFF, LIMIT, measurements
from bench.figure import Figure, at_most, less, relative, under
from bench.generator import Measured
from bench.layout import NEW, ROOT, UMBEL, WITH_PFL, WITH_RAY_AND_TORCH, Release
from bench.workspace import Workspace

_APP = ROOT / "bench" / "crowd"
_TWO_CORES = ("taskset", "--cpu-list", "0,1")
_LIBRARIES = {"numpy": "NumPy", "torch": "PyTorch"}
_ROUNDS = 12
_TRAINING_SECONDS = 0.01


def _measure(command: list[object], release: Release) -> Measured:
    with Workspace() as workspace:
        shutil.copytree(_APP, workspace.path, dirs_exist_ok=True)
        began = time.monotonic()
        measured = measurements(workspace.start("crowd", [*LIMIT, *_TWO_CORES, *command], release))
        return measured | {"first_round_seconds": measured["first_round_end"] - began}


def _on_umbel(library: str, steps: int = 1, nodes: int = 100) -> Measured:
    config = f"library='{library}' steps={steps} rounds={_ROUNDS}"
    command = [UMBEL, "run", ".", "--simulate", nodes, "--node-cpus=1", "-c", config]
    return _measure(command, WITH_RAY_AND_TORCH)


def _elsewhere(way: str, library: str, steps: int = 1) -> Measured:
    start: list[object] = ["env", "RAY_USAGE_STATS_ENABLED=0", "PYTHONPATH=.", "python"]
    if way == "pfl":
        start = ["env", "GLOO_SOCKET_IFNAME=lo", "torchrun", "--nproc-per-node=2"]
    command = [*CUT_OFF, *start, "-m", "crowd.elsewhere", way, library, steps, _ROUNDS]
    return _measure(command, WITH_PFL if way == "pfl" else WITH_RAY_AND_TORCH)


def _ms(measured: Measured) -> float:
    return 1000 * float(measured["seconds_per_round"])


def _steps_for_ten_ms(library: str) -> int:
    (measured,) = _best(partial(_elsewhere, "calibrate", library, 100))
    return max(1, round(100 * _TRAINING_SECONDS / float(measured["seconds_per_round"])))


def _against(measure: str, own: float, other: float, bound: float | None = None) -> Figure:
    target = at_most(own / other, bound, "x its time") if bound else None
    return Figure(measure, NEW.name, " ms", own, other, own / other, target)


def _best(*ways: Callable[[], Measured]) -> list[Measured]:
    """The lower figures of two turns. The first also brings the libraries into the page cache."""
    first, second = ([way() for way in ways] for _ in range(2))
    return [{key: min(a[key], b[key]) for key in a} for a, b in zip(first, second, strict=True)]


def _of_library(library: str, name: str) -> Iterator[Figure]:
    here, elsewhere = partial(_on_umbel, library), partial(_elsewhere, library=library)
    third = partial(elsewhere, "pfl") if library == "torch" else partial(here, nodes=10_000)
    own, ray, other = _best(here, partial(elsewhere, "ray"), third)
    yield less(f"Round of 100, {name}, against Ray", NEW.name, " ms", _ms(own), _ms(ray), 2)
    first = [each["first_round_seconds"] for each in (own, ray)]
    yield less("From the command to the end of round 1", NEW.name, " s", first[0], first[1], 3)
    if library == "torch":
        yield _against("The round against pfl", _ms(own), _ms(other))
    else:
        yield relative("Round of 100 of 10,000", NEW.name, " ms", _ms(other), _ms(own), 1.3)
        more = other["memory_mb"] - own["memory_mb"]
        yield under("Its further memory, in all processes", NEW.name, " MB", more, 150)

    steps = _steps_for_ten_ms(library)
    ways = ["loop", "pfl"] if library == "torch" else ["loop"]
    others = [partial(elsewhere, way, steps=steps) for way in ways]
    busy, loop, *pfl = map(_ms, _best(partial(here, steps), *others))
    yield _against(f"With 10 ms of training ({steps} steps), against a loop", busy, loop, 2)
    yield from (_against("The same against pfl", busy, each) for each in pfl)


def rounds(_releases: list[Release]) -> Iterator[Figure]:
    """100 virtual nodes against Ray, a plain loop and pfl, and 100 sampled of 10,000; flwr 1.42"""
    for library, name in _LIBRARIES.items():
        yield from _of_library(library, name)
