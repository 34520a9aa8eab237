"""Unmodified Flower: `flwr run`, a ServerApp and two SuperNodes, running bench/app."""

import json
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from bench.figure import Figure, Target, at_least, less
from bench.generator import Measured
from bench.layout import APP, NEW, OLD, Release
from bench.servers import Server, Stock, Umbel, UmbelOnPostgres
from bench.workspace import Workspace

_TIMES_FASTER = {OLD: 2.5, NEW: 1.7}


def _start_supernode(server: Server, partition: int) -> None:
    port = server.workspace.reserve_port()
    command = ["flower-supernode", "--insecure", "--superlink", server.fleet]
    command += ["--node-config", f"partition-id={partition}"]
    if server.release is NEW:
        command += ["--host", "127.0.0.1", "--port", str(port)]
    else:
        command += ["--clientappio-api-address", f"127.0.0.1:{port}"]
    server.workspace.start(f"node-{partition}", command, server.release)


def _run(kind: type[Server], release: Release, run_config: str) -> Measured:
    with Workspace() as workspace:
        server = kind(workspace, release, isolation="subprocess")
        for partition in range(2):
            _start_supernode(server, partition)
        app = shutil.copytree(APP, workspace.path / "app")
        if release is NEW:
            file, table = workspace.home("flwr") / "config.toml", "superlink"
        else:
            file, table = app / "pyproject.toml", "tool.flwr.federations"
        with file.open("a") as settings:
            settings.write(f'\n[{table}.bench]\naddress = "{server.control}"\ninsecure = true\n')
        command = ["timeout", "10m", "flwr", "run", app, "bench", "--stream", "-c", run_config]
        flwr = workspace.start("flwr", command, release)
        flwr.popen.wait()
        if not (found := re.search(r"measured (\{.*\})", flwr.log.read_text())):
            raise flwr.failure("showed no measurements")
        measured: Measured = json.loads(found[1])
        return measured


def round_time(releases: list[Release]) -> Iterator[Figure]:
    """a FedAvg round with a tiny model on two real SuperNodes"""
    for release in releases:
        stock = _run(Stock, release, "rounds=3")["seconds_per_round"]
        umbel = _run(Umbel, release, "rounds=6")["seconds_per_round"]
        postgres = _run(UmbelOnPostgres, release, "rounds=6")["seconds_per_round"]
        times = _TIMES_FASTER[release]
        figure = less("Round on 2 real SuperNodes", release.name, " s", umbel, stock, times)
        yield figure.on_postgres(postgres)


def holding(releases: list[Release]) -> Iterator[Figure]:
    """real apps that held pulls could hurt: one that polls, and one with a timeout"""
    config = 'timeouts="2 11" updates=5'
    for release in releases:
        # Both mostly sleep, so they go side by side.
        with ThreadPoolExecutor() as pool:
            stock, umbel = pool.map(_run, (Stock, Umbel), [release] * 2, [config] * 2)
        on_stock, on_umbel = stock["updates_per_minute"], umbel["updates_per_minute"]
        ratio = on_umbel / on_stock
        measure = "Updates a minute, polling beside a slow node"
        yield Figure(
            measure, release.name, "", on_umbel, on_stock, ratio, at_least(ratio, 0.9, "x")
        )
        for timeout, on_stock in stock["seconds_by_timeout"].items():
            on_umbel = umbel["seconds_by_timeout"][timeout]
            target = Target("≤ 10 s later", on_umbel - on_stock <= 10)
            measure = f"`send_and_receive(timeout={timeout})` with no reply"
            yield Figure(measure, release.name, " s", on_umbel, on_stock, target=target)
