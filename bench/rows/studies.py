"""Whole campaigns of simulations."""

import json
import os
import re
import shutil
import signal
import time
from collections.abc import Iterator

from bench.apps import CUT_OFF, LIMIT
from bench.figure import Figure, less, under
from bench.layout import NEW, ROOT, UMBEL, WITH_RAY_AND_TORCH, Release
from bench.memory import Peak
from bench.rows.simulation import CROWD, TWO_CORES
from bench.workspace import Workspace

_THESIS = ROOT / "examples" / "thesis"
_STRATEGIES, _SEEDS, _NODES = ["fedavg", "fedprox", "fedadam"], 3, 10
# Ray has no search, so this is the example's app without one.
_NINE_RUNS = f"""
name = "nine"
app = "app"
seeds = {_SEEDS}
sweep.strategy = {_STRATEGIES}
simulation.client-resources-num-cpus = 1
"""


def _seconds_for(commands: list[list[object]]) -> float:
    with Workspace() as workspace:
        shutil.copytree(_THESIS, workspace.path, dirs_exist_ok=True)
        (workspace.path / "nine.toml").write_text(_NINE_RUNS)
        began = time.monotonic()
        for command in commands:
            process = workspace.start("thesis", [*LIMIT, *TWO_CORES, *command], WITH_RAY_AND_TORCH)
            if process.popen.wait():
                raise process.failure("did not complete")
        return time.monotonic() - began


def thesis(_releases: list[Release]) -> Iterator[Figure]:
    """nine runs of examples/thesis from the command to the table, against Ray; flwr 1.42"""
    configs = [{"strategy": each} for each in _STRATEGIES] * _SEEDS
    ray = [*CUT_OFF, "env", "RAY_USAGE_STATS_ENABLED=0", "PYTHONPATH=app", "python", "-P"]
    ray_runs = [
        [*ray, ROOT / "bench" / "on_ray.py", "app", _NODES, json.dumps(it)] for it in configs
    ]
    campaign = [UMBEL, "campaign", "run", "nine.toml", "--local", _NODES]
    own = min(_seconds_for([campaign]) for _ in range(2))
    yield less("examples/thesis, against Ray", NEW.name, " s", own, _seconds_for(ray_runs), 10)


def gigabyte(_releases: list[Release]) -> Iterator[Figure]:
    """a model of 1 GB on ten virtual nodes, killed after a checkpoint; needs 25 GB of disk"""
    with Workspace() as workspace, Peak() as peak:
        shutil.copytree(CROWD, workspace.path / "app")
        settings = 'config.work = "gigabyte"\nsimulation.client-resources-num-cpus = 1'
        (workspace.path / "large.toml").write_text(f'name = "large"\napp = "app"\n{settings}')
        command = [*LIMIT, *TWO_CORES, UMBEL, "campaign", "run", "large.toml", "--local", 10]
        process = workspace.start("umbel", command, WITH_RAY_AND_TORCH)
        state = workspace.path / ".umbel"

        def log() -> str:
            return "".join(path.read_text() for path in state.glob("**/runs/*/*.log"))

        while not any(state.glob("**/rounds/*.zip")) and process.popen.poll() is None:
            time.sleep(1)
        if not (found := re.search(r"ServerApp is process (\d+)", log())):
            raise process.failure("did not start its ServerApp")
        os.kill(int(found[1]), signal.SIGKILL)
        if process.popen.wait() or "resumed" not in process.log.read_text():
            raise process.failure("did not resume and complete")
    yield under("A model of 1 GB on ten nodes, all processes", NEW.name, " MB", peak.mb, 12_000)
