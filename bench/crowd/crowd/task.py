"""The training that every simulator is given: one epoch of SGD on random data."""

import functools
import json
import math
import os
import random
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from . import models

RATE = 0.01
WARM_UP_ROUNDS = 3
_MOST_EXAMPLES = 4096


class Work(NamedTuple):
    model: Callable[[], Any]
    image: tuple[int, int, int]
    nodes: int
    sampled: int
    batch: int
    # The median of the nodes' numbers of examples, and the deviation of their logarithms.
    examples: int
    spread: float
    rounds: int


WORKS = {
    "mlp": Work(models.mlp, (1, 28, 28), 100, 100, 32, 32, 0, 30),
    "unequal": Work(models.mlp, (1, 28, 28), 1000, 100, 32, 32, 1.5, 30),
    "cnn": Work(models.cnn, (1, 28, 28), 1000, 50, 20, 100, 0, 10),
    "resnet": Work(models.resnet18, (3, 32, 32), 20, 20, 8, 8, 0, 6),
    "gigabyte": Work(models.gigabyte, (1, 28, 28), 10, 10, 8, 8, 0, 8),
}


def config_work(name: object) -> Work:
    """`run_simulation` takes no run config, so there the environment names the work."""
    return WORKS[str(name or os.environ["CROWD_WORK"])]


@functools.cache
def _all_examples(image: tuple[int, int, int]) -> tuple[Any, Any]:
    chance, count = torch.Generator().manual_seed(0), 2 * _MOST_EXAMPLES
    labels = torch.randint(models.CLASSES, (count,), generator=chance)
    return torch.randn(count, *image, generator=chance), labels


def load_data(work: Work, partition: int) -> tuple[Any, Any]:
    count = work.examples
    if work.spread:
        count = math.ceil(count * random.Random(partition).lognormvariate(0, work.spread))
    start = partition * work.examples % _MOST_EXAMPLES
    images, labels = _all_examples(work.image)
    own = slice(start, start + min(count, _MOST_EXAMPLES))
    return images[own], labels[own]


def train(model: Any, work: Work, images: Any, labels: Any) -> float:
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    model.train()
    losses = []
    for start in range(0, len(labels), work.batch):
        part = slice(start, start + work.batch)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images[part]), labels[part])
        loss.backward()
        optimizer.step()
        losses.append(float(loss.item()))
    return sum(losses) / len(losses)


class Stopwatch:
    def __init__(self) -> None:
        self._ends: list[float] = []

    def end_round(self) -> None:
        # This is the real time also in a run with devices.
        self._ends.append(time.clock_gettime(time.CLOCK_MONOTONIC))

    def report(self) -> None:
        rounds = pairwise(self._ends[WARM_UP_ROUNDS - 1 :])
        seconds = statistics.median(end - start for start, end in rounds)
        measured = {"seconds_per_round": seconds, "first_round_end": self._ends[0]}
        # In one write, since the two processes of pfl share their output.
        print(f"measured {json.dumps(measured)}\n", end="", flush=True)
