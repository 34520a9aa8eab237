"""The training that every simulator is given: SGD for a linear layer of 100 KB."""

import json
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[Any]

SAMPLED = 100
OUTPUTS, INPUTS, BATCH = 250, 100, 32
RATE = 0.01
WARM_UP_ROUNDS = 2


def initial() -> Weights:
    return np.random.default_rng(0).random((OUTPUTS, INPUTS), np.float32)


def data(partition: int) -> Weights:
    return np.random.default_rng(partition).standard_normal((BATCH, INPUTS), np.float32)


def train(library: str, weights: Weights, partition: int, steps: int) -> Weights:
    batch = data(partition)
    if library == "numpy":
        for _ in range(steps):
            weights = weights - (2 * RATE / BATCH / OUTPUTS) * (weights @ batch.T) @ batch
        return weights

    import torch

    model = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    model.load_state_dict({"weight": torch.from_numpy(weights)})
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.from_numpy(batch)).square().mean().backward()
        optimizer.step()
    trained: Weights = model.weight.detach().numpy()
    return trained


class Stopwatch:
    def __init__(self) -> None:
        self._ends: list[float] = []

    def end_round(self) -> None:
        self._ends.append(time.monotonic())

    def report(self, **more: float) -> None:
        seconds = float(np.median(np.diff(self._ends[WARM_UP_ROUNDS - 1 :])))
        measured = {"seconds_per_round": seconds, "first_round_end": self._ends[0], **more}
        # In one write, since the two processes of pfl share their output.
        print(f"measured {json.dumps(measured)}\n", end="", flush=True)
