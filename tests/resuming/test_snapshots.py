"""Whatever a callback holds comes back in place, or is refused by its name."""

import json
from textwrap import dedent, indent

import pytest

from harness import RELEASES, ROOT, Release

# Each process makes the objects anew. The first does six rounds, and the second the last three.
SCRIPT = """
import collections, dataclasses, functools, itertools, json, logging, os, random, sys, threading
from pathlib import Path
import numpy as np
from umbel.runner.kinds import Kinds
from umbel.runner.snapshot import Snapshots

class Box:
    pass

def main():
    box = Box()
{setup}
    def step(number):
{step}
    snapshots = Snapshots({{"step": step}}, Kinds(Path(__file__).parent), [], str)
    path, differing = Path("state"), []
    if path.exists():
        with path.open("rb") as file:
            differing = snapshots.load(file).differing
    else:
        for number in range(3):
            step(number)
        with path.open("wb") as file:
            snapshots.dump(file, None)
    print(json.dumps([[repr(step(number)) for number in range(3, 6)], differing]))

main()
"""
NUMPY = {
    "unseeded": ("salt = random.random(); mask = np.random.rand(3)", "return salt, mask * number"),
    "generators": (
        "own = [np.random.default_rng(), np.random.RandomState(), random.Random()]",
        "return [it.random() for it in own], own[0].spawn(1)[0].random(), np.random.rand()",
    ),
    "containers": (
        "seen = [collections.deque(maxlen=2), set(), collections.Counter(), list(range(5000))]",
        """
        seen[0].append(number); seen[1].add(number); seen[2]["n"] += 1; seen[3][7] += 1
        return seen[:3], seen[3][7]
        """,
    ),
    "slots and classes": (
        """
        @dataclasses.dataclass(slots=True)
        class Count:
            total: int = 0
        count, Box.calls = Count(), 0
        """,
        "count.total += 2; Box.calls += 1; return count.total, Box.calls",
    ),
    "iterators": ("a, b = iter([*range(9)]), itertools.count()", "return next(a), next(b)"),
    "handles": (
        "lock, log, sink = threading.Lock(), logging.getLogger(), open(os.devnull, 'w')",
        "with lock: box.n = getattr(box, 'n', 0) + 1; log.debug(sink)\nreturn box.n",
    ),
    "views": (
        "old = np.zeros(4)",
        """
        if not number:
            box.flat = np.zeros(4); box.parts = [*np.split(box.flat, 2), old[::2]]
        box.flat += 1; old[:] += 2
        return box.parts
        """,
    ),
    "large and changing": ("big = np.zeros(3_000_000)", "big[5] += 1; return big[5]"),
    "caches from before": (
        """
        bounded = functools.lru_cache(lambda key: np.random.default_rng(key))
        endless = functools.cache(lambda: np.random.default_rng())
        bounded(1), bounded(2), endless()
        """,
        "return bounded(1).random(), bounded(2).random(), endless().random()",
    ),
}
TORCH = {
    "training": (
        """
        import torch
        from torch import nn
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        data = torch.utils.data.TensorDataset(torch.randn(8, 4))
        loader = torch.utils.data.DataLoader(data, 4, shuffle=True, generator=torch.Generator())
        """,
        """
        for (batch,) in loader:
            net(batch).square().sum().backward(); optimizer.step()
        return [each.tolist() for each in net.state_dict().values()]
        """,
    ),
    "views": (
        "import torch; net = torch.nn.Linear(2, 2).to(torch.bfloat16)",
        """
        if not number:
            box.weights, box.flat = net.state_dict(), torch.zeros(4); box.half = box.flat[2:]
        net.weight.data += 1; box.flat += 1
        return box.weights["weight"].tolist(), box.half.tolist()
        """,
    ),
}


def play(sandbox, release, setup, step):
    script = sandbox.dir("app") / "script.py"
    parts = {"setup": indent(dedent(setup), " " * 4), "step": indent(dedent(step), " " * 8)}
    script.write_text(SCRIPT.format(**parts))
    command, env = [release.bin / "python", script], {"PYTHONPATH": str(ROOT / "python")}
    return [json.loads(sandbox.run("python", command, env=env).expect(0).stdout) for _ in range(2)]


@pytest.mark.parametrize("case", NUMPY)
def test_a_second_process_goes_on_as_the_first_did(sandbox, case):
    first, second = play(sandbox, RELEASES[0], *NUMPY[case])
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("case", TORCH)
def test_so_it_does_with_pytorch(sandbox, case):
    first, second = play(sandbox, Release(f"{RELEASES[0]}+torch").installed(), *TORCH[case])
    assert first == second


@pytest.mark.parametrize(
    ("setup", "step", "name"),
    [
        ("data = np.random.rand(3_000_000)", "return data[0]", "step.data"),
        ("own = functools.cache(lambda: [])", "own().append(1)", "the cache of step.own"),
    ],
    ids=["large and unseeded", "cache"],
)
def test_what_is_not_restored_is_named(sandbox, setup, step, name):
    _, (_, differing) = play(sandbox, RELEASES[0], setup, step)
    assert differing == [name]
