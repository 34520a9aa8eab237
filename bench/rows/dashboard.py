"""How quickly the dashboard's pages get their data from a full server."""

import json
import statistics
import time
import urllib.request
from collections.abc import Iterator

from bench import generator
from bench.figure import Figure
from bench.layout import Release
from bench.servers import Umbel
from bench.workspace import Workspace

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _get(server: Umbel, path: str) -> bytes:
    with _DIRECT.open(f"http://{server.control}/{path}") as answer:
        body: bytes = answer.read()
    return body


def _milliseconds(server: Umbel, path: str) -> float:
    started = time.monotonic()
    _get(server, path)
    return 1e3 * (time.monotonic() - started)


def pages(releases: list[Release]) -> Iterator[Figure]:
    """the dashboard's answers with 100,000 runs, after two rounds over 10,000 nodes"""
    with Workspace() as workspace:
        server = Umbel(workspace, releases[0])
        generator.play(server, "history", "--runs", 100_000)
        generator.play(server, "messages", "--nodes", 10_000, "--rounds", 1)
        run = json.loads(_get(server, "dashboard/api/runs"))["data"]["runs"][0]["id"]
        views = ["overview", "nodes", "nodes?search=127.1.9.", "runs", "runs?state=failed"]
        views += [f"{view}?id={run}" for view in ("run", "timeline", "curves")]
        for path in [*(f"dashboard/api/{view}" for view in views), "metrics"]:
            median = statistics.median(_milliseconds(server, path) for _ in range(5))
            yield Figure(f"`/{path.replace(run, 'RUN')}`", releases[0].name, " ms", median)
