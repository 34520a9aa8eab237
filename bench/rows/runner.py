"""Umbel's runner against Flower's own processes and its Ray engine, on two nodes."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from bench.apps import LIMIT, NUMPY, TORCH, copy_app, measurements, on_ray, on_runner, on_supernodes
from bench.figure import Figure, at_most, less, relative, under
from bench.generator import Measured
from bench.layout import NEW, OLD, UMBEL, WITH_RAY_AND_TORCH, Release
from bench.servers import Stock, Umbel
from bench.workspace import Process, Workspace

_SMALL, _LARGE, _HEAVY, _HUGE = 25_000, 12_500_000, 50_000_000, 500_000_000
_TIMES_FASTER = {OLD: 60, NEW: 100}
_RUNS = 30
_IDLE_SECONDS = 30


def _ms(measured: Measured) -> float:
    return 1000 * float(measured["seconds_per_round"])


def _stock(release: Release, numbers: int, client: str = NUMPY) -> float:
    return _ms(on_supernodes(Stock, release, f"rounds=3 numbers={numbers}", client=client))


def _native(runner: str, release: Release, rounds: int, numbers: int, client: str = NUMPY) -> float:
    return _ms(on_runner(runner, release, f"rounds={rounds} numbers={numbers}", client))


def _against_ray(library: str, client: str, fresh: float) -> Iterator[Figure]:
    ray, warm = (
        _ms(on_ray(60, _SMALL, client)),
        _native("warm", WITH_RAY_AND_TORCH, 200, _SMALL, client),
    )
    times = 1 if client == NUMPY else None
    yield less(f"Round, {library}, 100 KB, fresh, against Ray", NEW.name, " ms", fresh, ray, times)
    yield less(f"Round, {library}, 100 KB, warm, against Ray", NEW.name, " ms", warm, ray, 3)


def rounds(releases: list[Release]) -> Iterator[Figure]:
    """FedAvg rounds on the runner, with NumPy and PyTorch; needs `unshare` and `ip` for Ray"""
    for release in releases:
        stock, fresh = _stock(release, _SMALL), _native("fresh", release, 200, _SMALL)
        measure = "Round, NumPy, 100 KB, fresh"
        yield less(measure, release.name, " ms", fresh, stock, _TIMES_FASTER[release])
        if release is NEW:
            yield from _against_ray("NumPy", NUMPY, fresh)
    if NEW not in releases:
        return

    stock = _stock(WITH_RAY_AND_TORCH, _SMALL, TORCH)
    fresh = _native("fresh", WITH_RAY_AND_TORCH, 100, _SMALL, TORCH)
    yield less("Round, PyTorch, 100 KB, fresh", NEW.name, " ms", fresh, stock, 80)
    yield from _against_ray("PyTorch", TORCH, fresh)

    stock, ray, fresh = (
        _stock(NEW, _LARGE),
        _ms(on_ray(20, _LARGE)),
        _native("fresh", NEW, 20, _LARGE),
    )
    yield less("Round, NumPy, 50 MB, fresh", NEW.name, " ms", fresh, stock, 5)
    yield less("The same against Ray", NEW.name, " ms", fresh, ray, 1)


def _server_app_models(strategy: str, nodes: int, *, is_legacy: bool) -> float:
    with Workspace() as workspace:
        Umbel(workspace, NEW, isolation="subprocess")
        state, app = ("--dir", workspace.path / "state"), copy_app(workspace)
        project = app / "pyproject.toml"
        text = project.read_text().replace("timed.server_app", "timed.heavy")
        client = "timed.heavy:legacy_client" if is_legacy else f"{NUMPY}:app"
        project.write_text(text.replace(f"{NUMPY}:app", client))
        workspace.start("group", [UMBEL, "node", *state, "--virtual", nodes, "--node-cpus=1"], NEW)
        config = f"strategy='{strategy}' numbers={_HEAVY} is-legacy={str(is_legacy).lower()}"
        run = [*LIMIT, UMBEL, "run", app, *state, "--min-nodes", nodes, "--wait", "-c", config]
        return float(measurements(workspace.start("umbel", run, NEW))["peak_mb"]) / (4e-6 * _HEAVY)


def replies(_releases: list[Release]) -> Iterator[Figure]:
    """the ServerApp's memory with a model of 200 MB on 2 and on 20 nodes of a server; flwr 1.42"""
    for strategy, is_legacy in itertools.product(("FedAvg", "FedAdam"), (False, True)):
        few, many = (_server_app_models(strategy, it, is_legacy=is_legacy) for it in (2, 20))
        name = f"{strategy}{' with `server_fn`' * is_legacy}"
        target = at_most(few, 4, " models") if strategy == "FedAvg" else None
        yield Figure(
            f"ServerApp's memory, {name}, 2 nodes", NEW.name, " models", few, target=target
        )
        yield relative("The same on 20 nodes", NEW.name, " models", many, few, 1.1)


def _campaign_seconds(runner: str, release: Release) -> float:
    with Workspace() as workspace:
        # The app adds two rounds to those that it times.
        settings = (
            f"config.rounds = 1\nconfig.numbers = {_SMALL}\nsweep.seed = {list(range(_RUNS))}"
        )
        file = workspace.path / "timed.toml"
        file.write_text(f'name = "timed"\napp = "{copy_app(workspace).name}"\n{settings}')
        began = time.monotonic()
        command = [UMBEL, "campaign", "run", file, "--local", 2, "--runner", runner]
        process = workspace.start("umbel", command, release)
        if process.popen.wait():
            raise process.failure("did not complete")
        return time.monotonic() - began


def campaign(releases: list[Release]) -> Iterator[Figure]:
    """30 runs of 3 rounds from command to table, against --runner stock; one release"""
    release = releases[-1]
    fresh, stock = (_campaign_seconds(runner, release) for runner in ("fresh", "stock"))
    yield less(f"Campaign of {_RUNS} runs of 3 rounds", release.name, " s", fresh, stock, 20)


def _cpu_seconds(pid: int) -> float:
    """Of a process and all below it. Linux has a clock for the CPU time of any process."""
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return time.clock_gettime(~pid << 3 | 2) + sum(map(_cpu_seconds, children))


def _peak_mb(process: Process) -> float:
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _start_nodes(
    workspace: Workspace, release: Release, *flags: object
) -> tuple[list[Process], list[object]]:
    """Also return the command that runs the app on them, up to its config."""
    state = ("--dir", workspace.path / "state")
    node = [UMBEL, "node", *state, *flags, "--name"]
    nodes = [
        workspace.start(name, [*node, name, "--node-config", pair], release)
        for name, pair in (("a", "partition-id=0"), ("b", "partition-id=1"))
    ]
    return nodes, [UMBEL, "run", copy_app(workspace), *state, "--wait", "-c"]


def _on_sites(release: Release, config: str, flags: list[str]) -> float:
    with Workspace() as workspace:
        Umbel(workspace, release, isolation="subprocess")
        (workspace.path / "site.toml").write_text("network = false")
        _, run = _start_nodes(workspace, release, *flags)
        return _ms(measurements(workspace.start("umbel", [*LIMIT, *run, config], release)))


def sites(releases: list[Release]) -> Iterator[Figure]:
    """what a site's audit, confinement and policy add to a round; one release"""
    release = releases[-1]
    for size, config in (
        ("100 KB", f"rounds=200 numbers={_SMALL}"),
        ("50 MB", f"rounds=20 numbers={_LARGE}"),
    ):
        local = _ms(on_runner("fresh", release, config))
        yield Figure(f"Round, {size}, with --local", release.name, " ms", local)
        for flags in (["--no-confinement"], [], ["--policy", "site.toml"]):
            measure = f"The same on `umbel node` {' '.join(flags) or 'by default'}"
            yield Figure(measure, release.name, " ms", _on_sites(release, config, flags))


def node(releases: list[Release]) -> Iterator[Figure]:
    """what a native node costs when idle, and while a 2 GB model passes; needs 20 GB of memory"""
    release = releases[-1]
    with Workspace() as workspace:
        server = Umbel(workspace, release, isolation="subprocess")
        nodes, run = _start_nodes(workspace, release)
        measurements(workspace.start("umbel", [*run, "rounds=1"], release))
        time.sleep(2)
        before = _cpu_seconds(nodes[0].popen.pid)
        time.sleep(_IDLE_SECONDS)
        percent = 100 * (_cpu_seconds(nodes[0].popen.pid) - before) / _IDLE_SECONDS
        yield under("An idle native node with its Python, of a core", release.name, "%", percent, 1)

        huge = measurements(workspace.start("umbel", [*run, f"rounds=1 numbers={_HUGE}"], release))
        peak = max(map(_peak_mb, nodes))
        yield under("Peak RSS of `umbel node` with a 2 GB model", release.name, " MB", peak, 100)
        yield Figure("The server's, meanwhile", release.name, " MB", _peak_mb(server.process))
        yield Figure("Such a round", release.name, " s", huge["seconds_per_round"])
