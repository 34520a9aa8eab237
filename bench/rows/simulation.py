"""Virtual nodes against Flower's Ray engine and pfl, each with two workers."""

import re
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from bench.apps import CUT_OFF, LIMIT, measurements
from bench.figure import Figure, at_most, less, relative, under
from bench.generator import Measured
from bench.layout import NEW, ROOT, UMBEL, WITH_PFL, WITH_RAY_AND_TORCH, Release
from bench.memory import Peak
from bench.workspace import Workspace

CROWD = ROOT / "bench" / "crowd"
TWO_CORES = ("taskset", "--cpu-list", "0,1")


class _Work(NamedTuple):
    # As `crowd/task.py` has it.
    name: str
    nodes: int
    title: str
    times_faster_than_ray: float
    times_pfl: float


_WORKS = (
    _Work("mlp", 100, "100 clients, MLP, one step", 10, 2.2),
    _Work("unequal", 1000, "100 of 1,000, unequal sizes", 9, 1.25),
    _Work("cnn", 1000, "50 of 1,000, CNN", 3, 1.1),
    _Work("resnet", 20, "20 clients, ResNet-18", 2.7, 1.25),
)


def _measure(command: list[object], release: Release, *, is_legacy: bool = False) -> Measured:
    with Workspace() as workspace, Peak() as peak:
        shutil.copytree(CROWD, workspace.path, dirs_exist_ok=True)
        if is_legacy:
            project = workspace.path / "pyproject.toml"
            project.write_text(re.sub(r"\.(\w+_app):app", r".legacy:\1", project.read_text()))
        began = time.monotonic()
        measured = measurements(workspace.start("crowd", [*LIMIT, *TWO_CORES, *command], release))
    first_round = measured["first_round_end"] - began
    return {"ms": 1000 * measured["seconds_per_round"], "first": first_round, "mb": peak.mb}


def _on_umbel(work: _Work, *flags: str, is_legacy: bool = False) -> Measured:
    command = [UMBEL, "run", ".", "--simulate", work.nodes, "--node-cpus=1", *flags]
    return _measure(
        [*command, "-c", f"work='{work.name}'"], WITH_RAY_AND_TORCH, is_legacy=is_legacy
    )


def _elsewhere(work: _Work, way: str) -> Measured:
    start: list[object] = ["RAY_USAGE_STATS_ENABLED=0", "PYTHONPATH=.", "python"]
    if way == "pfl":
        start = ["GLOO_SOCKET_IFNAME=lo", "torchrun", "--nproc-per-node=2"]
    command = [*CUT_OFF, "env", f"CROWD_WORK={work.name}", *start, "-m", "crowd.elsewhere", way]
    return _measure(command, WITH_PFL if way == "pfl" else WITH_RAY_AND_TORCH)


def _best(*ways: Callable[[], Measured]) -> list[Measured]:
    """The lower figures of two turns. The first also brings the libraries into the page cache."""
    first, second = ([way() for way in ways] for _ in range(2))
    return [{key: min(a[key], b[key]) for key in a} for a, b in zip(first, second, strict=True)]


def _of_work(work: _Work) -> Iterator[Figure]:
    here, elsewhere = partial(_on_umbel, work), partial(_elsewhere, work)
    own, legacy, ray, pfl = _best(
        here, partial(here, is_legacy=True), partial(elsewhere, "ray"), partial(elsewhere, "pfl")
    )
    name, against_pfl = NEW.name, own["ms"] / pfl["ms"]
    yield less(
        f"{work.title}, against Ray", name, " ms", own["ms"], ray["ms"], work.times_faster_than_ray
    )
    target = at_most(against_pfl, work.times_pfl, "x its time")
    yield Figure("The same against pfl", name, " ms", own["ms"], pfl["ms"], against_pfl, target)
    yield relative("The same as a `server_fn` app", name, " ms", legacy["ms"], own["ms"], 1.3)
    yield less("To the end of round 1, against Ray", name, " s", own["first"], ray["first"])
    yield less("Memory of all processes, against Ray", name, " MB", own["mb"], ray["mb"])
    yield less("The same against pfl", name, " MB", own["mb"], pfl["mb"])


def rounds(_releases: list[Release]) -> Iterator[Figure]:
    """four works with PyTorch against Ray and pfl, in both of Flower's APIs; flwr 1.42"""
    for work in _WORKS:
        yield from _of_work(work)


def scripts(_releases: list[Release]) -> Iterator[Figure]:
    """the four works as scripts, against `server_fn` apps; flwr 1.42"""
    for work in _WORKS:
        command: list[object] = [UMBEL, "run", "-m", "crowd.script", "--", work.name]
        own, app = _best(
            partial(_measure, command, WITH_RAY_AND_TORCH), partial(_on_umbel, work, is_legacy=True)
        )
        yield relative(f"{work.title}, as a script", NEW.name, " ms", own["ms"], app["ms"], 1.3)


def devices(_releases: list[Release]) -> Iterator[Figure]:
    """the four works with devices and without; flwr 1.42"""
    flag = '--devices=seconds-per-example="lognormal(-3, 1)" upload-mbps="uniform(1, 10)"'
    for work in _WORKS:
        own, plain = _best(partial(_on_umbel, work, flag), partial(_on_umbel, work))
        yield relative(f"{work.title}, with devices", NEW.name, " ms", own["ms"], plain["ms"], 1.2)


def million(_releases: list[Release]) -> Iterator[Figure]:
    """100 sampled of 1,000,000 virtual nodes; flwr 1.42"""
    work = _WORKS[0]
    few, many = _best(partial(_on_umbel, work), partial(_on_umbel, work._replace(nodes=1_000_000)))
    yield relative("Round of 100 of 1,000,000", NEW.name, " ms", many["ms"], few["ms"], 1.5)
    yield under("Its further memory", NEW.name, " MB", many["mb"] - few["mb"], 300)
