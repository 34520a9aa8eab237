"""Runs the load generator, bench/load."""

import json
from collections.abc import Sequence
from typing import Any

from bench.layout import LOAD, Release
from bench.servers import Server
from bench.workspace import Process, Workspace

Measured = dict[str, Any]


def start(server: Server, *scenario: object, prefix: Sequence[str] = ()) -> Process:
    target = ["--dialect", server.release.dialect, "--pid", server.process.popen.pid]
    target += ["--fleet", server.fleet, "--control", server.control, "--runtime", server.runtime]
    if server.database_pid:
        target += ["--database-pid", server.database_pid]
    return server.workspace.start("load", [*prefix, LOAD, *scenario, *target], piped=True)


def result(generator: Process) -> Measured:
    measured: Measured = json.loads(generator.output())
    return measured


def play(server: Server, *scenario: object) -> Measured:
    return result(start(server, *scenario))


def on_fresh(
    kind: type[Server], release: Release, *scenario: object, flags: Sequence[str] = ()
) -> Measured:
    """Play a scenario on a server of its own, so that peak memory is this scenario's."""
    with Workspace() as workspace:
        return play(kind(workspace, release, *flags), *scenario)
