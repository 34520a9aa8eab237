"""Softmax regression on the digits, and each device's few images."""

import functools

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

Floats = NDArray[np.float64]
Data = tuple[Floats, NDArray[np.int64]]

CLASSES, PIXELS = 10, 64
IMAGES_PER_DEVICE = 20


@functools.cache
def digits(*, for_test: bool) -> Data:
    images, labels = load_digits(return_X_y=True)
    chosen = (np.arange(len(labels)) % 5 == 0) == for_test
    return images[chosen] / 16 - 0.3, labels[chosen]


def partition(device: int) -> Data:
    """Always the same images of three digits. Devices share images, since there are so few."""
    images, labels = digits(for_test=False)
    generator = np.random.default_rng(device)
    candidates = np.flatnonzero(np.isin(labels, generator.choice(CLASSES, 3, replace=False)))
    own = generator.choice(candidates, IMAGES_PER_DEVICE, replace=False)
    return images[own], labels[own]


def descend(weights: Floats, data: Data, learning_rate: float) -> Floats:
    images, labels = data
    for batch in np.array_split(np.random.permutation(len(labels)), 2):
        scores = images[batch] @ weights
        chances = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors = chances / chances.sum(axis=1, keepdims=True) - np.eye(CLASSES)[labels[batch]]
        weights = weights - learning_rate * images[batch].T @ errors / len(batch)
    return weights


def accuracy(weights: Floats) -> float:
    images, labels = digits(for_test=True)
    return float(((images @ weights).argmax(axis=1) == labels).mean())
