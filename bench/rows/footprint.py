"""What a server costs at rest, when new and after many runs."""

import statistics
import time
from collections.abc import Iterator

from bench import generator
from bench.figure import Figure, at_most, less, relative, under
from bench.layout import Release
from bench.servers import Server, Stock, Umbel, UmbelOnPostgres
from bench.workspace import Workspace


def start(releases: list[Release]) -> Iterator[Figure]:
    """time from start to ready on an empty directory, and memory then"""

    def measure(kind: type[Server], release: Release) -> tuple[float, float]:
        seconds, megabytes = [], []
        for _ in range(3):
            with Workspace() as workspace:
                server = kind(workspace, release)
                time.sleep(0.3)
                seconds.append(server.seconds_to_ready)
                megabytes.append(server.process.rss_mb())
        return 1e3 * statistics.median(seconds), statistics.median(megabytes)

    for release in releases:
        stock_ms, stock_mb = measure(Stock, release)
        umbel_ms, umbel_mb = measure(Umbel, release)
        postgres_ms, postgres_mb = measure(UmbelOnPostgres, release)
        ready = less("Start to ready", release.name, " ms", umbel_ms, stock_ms, 20)
        yield ready.on_postgres(postgres_ms)
        yield under("Idle RSS", release.name, " MB", umbel_mb, 20, stock_mb).on_postgres(
            postgres_mb
        )


def runs(releases: list[Release]) -> Iterator[Figure]:
    """memory, descriptors and blob files over 1,000 runs on five nodes"""
    # Mostly waiting, and nothing is timed, so the releases go side by side.
    with Workspace() as workspaces:
        generators = []
        for release in releases:
            workspace = workspaces.enter_context(Workspace())
            blobs = workspace.path / "state" / "umbel.blobs"
            generators.append(generator.start(Umbel(workspace, release), "runs", "--blobs", blobs))
        results = [generator.result(process) for process in generators]
    for release, result in zip(releases, results, strict=True):
        # By the 500th run, finished runs leave memory as fast as they come.
        half, last = result["samples"][4], result["samples"][-1]
        yield Figure("RSS after 500 runs", release.name, " MB", half["rss_mb"])
        yield relative(
            "The same after 1,000", release.name, " MB", last["rss_mb"], half["rss_mb"], 1.1
        )
        for key, name in (("descriptors", "Descriptors"), ("blob_files", "Blob files")):
            # The last run's may not have been released yet.
            bound = result["samples"][0][key] + 10
            target = at_most(last[key], bound, "")
            yield Figure(f"{name} after 1,000 runs", release.name, "", last[key], target=target)
