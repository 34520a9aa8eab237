"""A large model to each node, and a reply as large from each."""

from collections.abc import Iterator

from bench import generator
from bench.figure import Figure, less, relative, under
from bench.layout import LOAD, NEW, OLD, Release
from bench.servers import Stock, Umbel, UmbelOnPostgres
from bench.workspace import MeasurementError, Workspace

_TIMES_LESS = {OLD: 3, NEW: 5}
_RSS_MB = 150
_COST = "cpu_s_per_gb"


def _floor() -> float:
    with Workspace() as workspace:
        command = [LOAD, "floor", "--scratch", workspace.path / "files"]
        return float(generator.result(workspace.start("floor", command, piped=True))[_COST])


def cost(releases: list[Release]) -> Iterator[Figure]:
    """server CPU and memory for 256 MB to four nodes and back"""
    for release in releases:
        name = release.name
        stock = generator.on_fresh(Stock, release, "model")
        # The least of three, by turns: the first use of a page of memory can cost many times more.
        turns = [(_floor(), generator.on_fresh(Umbel, release, "model")) for _ in range(3)]
        floor = min(floor for floor, _ in turns)
        cpu = min(umbel[_COST] for _, umbel in turns)
        rss = max(umbel["peak_rss_mb"] for _, umbel in turns)
        postgres = generator.on_fresh(UmbelOnPostgres, release, "model")
        measure = "256 MB to 4 nodes and back: CPU per GB"
        figure = less(measure, name, " s", cpu, stock[_COST], _TIMES_LESS[release])
        yield figure.on_postgres(postgres[_COST])
        yield Figure("Only copying, hashing and writing those bytes", name, " s", floor)
        yield relative("Umbel against that floor", name, " s", cpu, floor, 1.5)
        peak = under("256 MB to 4 nodes: peak RSS", name, " MB", rss, _RSS_MB, stock["peak_rss_mb"])
        yield peak.on_postgres(postgres["peak_rss_mb"])


def large(releases: list[Release]) -> Iterator[Figure]:
    """memory at 2.5 GB and at 40 nodes, and small calls meanwhile (needs 13 GB of disk)"""
    sizes = {"2.5 GB to 4 nodes": ("--megabytes", 2500), "256 MB to 40 nodes": ("--nodes", 40)}
    for release in releases:
        for size, flags in sizes.items():
            umbel = generator.on_fresh(Umbel, release, "model", "--probe", *flags)
            yield under(f"{size}: peak RSS", release.name, " MB", umbel["peak_rss_mb"], _RSS_MB)
            for key, call in (("heartbeat", "a heartbeat"), ("list_runs", "`flwr ls`")):
                p99 = umbel["probe"][key]["p99_ms"]
                yield under(f"Meanwhile, p99 of {call}", release.name, " ms", p99, 100)


def stalled(releases: list[Release]) -> Iterator[Figure]:
    """a round of 256 MB beside 100 nodes that stall in the middle of their transfers"""
    for release in releases:
        name = release.name
        alone = generator.on_fresh(Umbel, release, "model")
        beside = generator.on_fresh(Umbel, release, "model", "--stalled", 100)
        if beside["stalled_transfers"] != 200:
            raise MeasurementError(f"only {beside['stalled_transfers']} transfers stayed stalled")
        measure = "Round of 256 MB beside 200 stalled transfers, against none"
        yield relative(measure, name, " s", beside["seconds"], alone["seconds"], 1.5)
        yield under("Its peak RSS", name, " MB", beside["peak_rss_mb"], _RSS_MB)
