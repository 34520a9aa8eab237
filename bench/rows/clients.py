"""Unmodified Flower: `flwr run`, its ServerApp process and two SuperNodes, running bench/app."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from bench.apps import on_runner, on_supernodes
from bench.figure import Figure, Target, at_least, less
from bench.layout import NEW, OLD, Release
from bench.servers import Stock, Umbel, UmbelOnPostgres

_TIMES_FASTER = {OLD: 2.5, NEW: 1.7}
_STOCK = ("--runner", "stock")
_HELD = (*_STOCK, "--reply-hold", "6s")
_LATE_SECONDS = 0.5


def round_time(releases: list[Release]) -> Iterator[Figure]:
    """a FedAvg round with a tiny model on two real SuperNodes, and the server's CPU in it"""
    for release in releases:
        stock = on_supernodes(Stock, release, "rounds=3")
        umbel = on_supernodes(Umbel, release, "rounds=6", _HELD)
        postgres = on_supernodes(UmbelOnPostgres, release, "rounds=3", _HELD)
        key, measure = "seconds_per_round", "Round on 2 real SuperNodes, with --reply-hold"
        figure = less(measure, release.name, " s", umbel[key], stock[key], _TIMES_FASTER[release])
        yield figure.on_postgres(postgres[key])
        key, measure = "server_cpu_ms_per_message", "Server CPU per message in those rounds"
        yield less(measure, release.name, " ms", umbel[key], stock[key])


def holding(releases: list[Release]) -> Iterator[Figure]:
    """real apps whose timing a server could change: one that polls, and one with a timeout"""
    config = 'timeouts="2 11" updates=5'
    for release in releases:
        # These mostly sleep, so they go side by side.
        with ThreadPoolExecutor() as pool:
            runs = [
                pool.submit(on_supernodes, Stock, release, config),
                pool.submit(on_supernodes, Umbel, release, config, _STOCK),
                pool.submit(on_runner, "fresh", release, config),
            ]
        stock, umbel, native = (run.result() for run in runs)

        on_stock, on_umbel = stock["updates_per_minute"], umbel["updates_per_minute"]
        ratio = on_umbel / on_stock
        measure = "Updates a minute, polling beside a slow node"
        yield Figure(
            measure, release.name, "", on_umbel, on_stock, ratio, at_least(ratio, 0.9, "x")
        )
        for timeout, on_stock in stock["seconds_by_timeout"].items():
            on_umbel = umbel["seconds_by_timeout"][timeout]
            target = Target(f"≤ {_LATE_SECONDS} s later", on_umbel - on_stock <= _LATE_SECONDS)
            measure = f"`send_and_receive(timeout={timeout})` with no reply"
            yield Figure(measure, release.name, " s", on_umbel, on_stock, target=target)
            late = 1000 * (native["seconds_by_timeout"][timeout] - float(timeout))
            target = Target("0 to 100 ms", 0 <= late <= 100)
            yield Figure(
                "The same on the runner, late by", release.name, " ms", late, target=target
            )
