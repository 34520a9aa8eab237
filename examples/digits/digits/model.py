"""Softmax regression, trained by gradient descent."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from digits.data import CLASSES, PIXELS, Digits


class Model(NamedTuple):
    weights: NDArray[np.float64]
    bias: NDArray[np.float64]


def untrained() -> Model:
    return Model(np.zeros((PIXELS, CLASSES)), np.zeros(CLASSES))


def train(model: Model, data: Digits, steps: int, learning_rate: float) -> Model:
    targets = np.eye(CLASSES)[data.labels]
    for _ in range(steps):
        error = (_probabilities(model, data) - targets) / len(targets)
        model = Model(
            model.weights - learning_rate * data.images.T @ error,
            model.bias - learning_rate * error.sum(axis=0),
        )
    return model


def loss(model: Model, data: Digits) -> float:
    chances = _probabilities(model, data)[np.arange(len(data.labels)), data.labels]
    return float(-np.mean(np.log(chances)))


def accuracy(model: Model, data: Digits) -> float:
    return float(np.mean(_probabilities(model, data).argmax(axis=1) == data.labels))


def _probabilities(model: Model, data: Digits) -> NDArray[np.float64]:
    scores = data.images @ model.weights + model.bias
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))
