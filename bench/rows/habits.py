"""Simulations of apps that do more than FedAvg, against Flower's Ray engine."""

import json
import shutil
from collections.abc import Iterator

from bench.apps import CUT_OFF, LIMIT, measurements
from bench.figure import Figure, less
from bench.layout import NEW, ROOT, UMBEL, WITH_RAY_AND_TORCH, Release
from bench.rows.simulation import TWO_CORES
from bench.workspace import Workspace

_HABITS = {
    "plain": "FedAvg, 10 tensors",
    "tensors": "300 tensors",
    "FedAdam": "FedAdam",
    "FedMedian": "FedMedian",
    "mods": "Mods, with local DP",
    "secagg": "SecAgg+",
    "state": "1 MB of state on each node",
    "printing": "1,000 printed lines in each message",
}
_SIZES = {
    "50 nodes, 120 KB": {"nodes": 50, "numbers": 30_000, "rounds": 7},
    "10 nodes, 12 MB": {"nodes": 10, "numbers": 3_000_000, "rounds": 3},
}


def _ms(command: list[object]) -> float:
    with Workspace() as workspace:
        shutil.copytree(ROOT / "bench" / "habits", workspace.path, dirs_exist_ok=True)
        process = workspace.start("habits", [*LIMIT, *TWO_CORES, *command], WITH_RAY_AND_TORCH)
        return 1000 * float(measurements(process)["seconds_per_round"])


def rounds(_releases: list[Release]) -> Iterator[Figure]:
    """other strategies, mods, SecAgg+, state and output, at two sizes, against Ray; flwr 1.42"""
    ray: list[object] = [*CUT_OFF, "env", "RAY_USAGE_STATS_ENABLED=0", "PYTHONPATH=.", "python"]
    ray += ["-P", ROOT / "bench" / "on_ray.py", "."]
    for size, settings in _SIZES.items():
        for habit, title in _HABITS.items():
            config, nodes = {"habit": habit, **settings}, settings["nodes"]
            pairs = " ".join(f"{key}={value!r}" for key, value in config.items())
            own = _ms([UMBEL, "run", ".", "--simulate", nodes, "--node-cpus=1", "-c", pairs])
            yield less(
                f"{title}; {size}", NEW.name, " ms", own, _ms([*ray, nodes, json.dumps(config)])
            )
