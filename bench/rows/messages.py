"""Server CPU for a small message and its reply, of three objects each."""

import functools
from collections.abc import Iterator

from bench import generator
from bench.figure import Figure, less, relative
from bench.layout import NEW, OLD, Release
from bench.servers import Stock, Umbel, UmbelOnPostgres
from bench.workspace import Workspace

EVERY_CALL = ("--check-signatures", "every-call")

_TIMES_LESS = {OLD: 20, NEW: 70}
_TEN_NODES = ("messages", "--nodes", 10, "--rounds", 200)
_FLAT = 1.25
_COST = "cpu_ms_per_message"


@functools.cache
def _umbel_cost(release: Release) -> float:
    return float(generator.on_fresh(Umbel, release, *_TEN_NODES)[_COST])


def cost(releases: list[Release]) -> Iterator[Figure]:
    """server CPU per small message on ten nodes, with signatures checked both ways"""
    for release in releases:
        stock = generator.on_fresh(Stock, release, "messages", "--nodes", 10, "--rounds", 8)[_COST]
        umbel = _umbel_cost(release)
        scenario = ("messages", "--nodes", 10, "--rounds", 50)
        postgres = generator.on_fresh(UmbelOnPostgres, release, *scenario)[_COST]
        times = _TIMES_LESS[release]
        figure = less("CPU per small message", release.name, " ms", umbel, stock, times)
        yield figure.on_postgres(postgres)
        umbel = generator.on_fresh(Umbel, release, *scenario, flags=EVERY_CALL)[_COST]
        yield less("The same, every signature checked", release.name, " ms", umbel, stock)


def scale(releases: list[Release]) -> Iterator[Figure]:
    """the same on 10,000 nodes, and with 100,000 finished runs in the database"""
    for release in releases:
        scenario = ("messages", "--nodes", 10_000, "--rounds", 1, "--upkeep", "56s")
        many, few = generator.on_fresh(Umbel, release, *scenario), _umbel_cost(release)
        yield Figure("CPU per small message on 10 nodes", release.name, " ms", few)
        # This includes a minute or more of heartbeats and empty pulls from each node.
        whole = many[_COST]
        yield Figure("The same on 10,000 nodes", release.name, " ms", whole, ratio=whole / few)
        measure = "The same, less what those nodes cost when idle"
        yield relative(measure, release.name, " ms", many["less_upkeep"], few, _FLAT)
        yield Figure("Round over 10,000 nodes", release.name, " s", many["seconds_per_round"])

    with Workspace() as workspace:
        server = Umbel(workspace, releases[0])
        generator.play(server, "history", "--runs", 100_000)
        for release in releases:
            server.process.end()
            server = Umbel(workspace, release)
            measure = "CPU per small message after 100,000 runs, against none"
            umbel = generator.play(server, *_TEN_NODES)[_COST]
            yield relative(measure, release.name, " ms", umbel, _umbel_cost(release), _FLAT)
