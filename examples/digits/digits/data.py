"""scikit-learn's 1,797 handwritten digits: a fifth for testing, the rest split over the nodes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

PIXELS = 64
CLASSES = 10
_WHITE = 16
_TEST_EVERY = 5


class Digits(NamedTuple):
    images: NDArray[np.float64]
    labels: NDArray[np.int64]


def _load(*, held_out: bool) -> Digits:
    images, labels = load_digits(return_X_y=True)
    chosen = (np.arange(len(labels)) % _TEST_EVERY == 0) == held_out
    return Digits(images[chosen] / _WHITE, labels[chosen])


def load_test_set() -> Digits:
    """The images that no node trains on."""
    return _load(held_out=True)


def load_partition(partition: int, partitions: int) -> Digits:
    """One node's share. It holds only some of the ten digits, so no node can learn them alone."""
    images, labels = _load(held_out=False)
    share = np.array_split(np.argsort(labels, kind="stable"), partitions)[partition]
    return Digits(images[share], labels[share])
