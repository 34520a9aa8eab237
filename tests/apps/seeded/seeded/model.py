"""The arithmetic of the app. Free of flwr, so that a test can work out what a run must give."""

import hashlib
import itertools

import numpy as np


def initial(seed, size, copies, zeros):
    weights = np.random.default_rng(seed).random(size)
    return [weights] * copies + [np.zeros(zeros)]


def train(arrays, seed, partition, step):
    """`step` is how many messages the node has had in this run, as its own state tells."""
    *copies, zeros = arrays
    noise = np.random.default_rng([seed, partition, step]).random(copies[0].size)
    return [weights * 0.9 + noise for weights in copies] + [zeros]


def examples(partition):
    return 10 + partition


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def expected_digest(rounds=2, seed=0, size=1000, copies=1, zeros=1):
    """Of a run on two nodes. With more, the order of summing would matter."""
    arrays = initial(seed, size, copies, zeros)
    shares = [examples(partition) / (examples(0) + examples(1)) for partition in (0, 1)]
    for step in range(1, rounds + 1):
        first, second = (train(arrays, seed, partition, step) for partition in (0, 1))
        arrays = [a * shares[0] + b * shares[1] for a, b in zip(first, second, strict=True)]
    return digest(arrays)


def possible_digests(nodes):
    """Of a run with the default config, for each order in which its replies may be summed."""
    total = sum(map(examples, range(nodes)))
    models = [initial(0, 1000, 1, 1)]
    for step in (1, 2):
        models = [
            [
                sum(train(arrays, 0, node, step)[at] * (examples(node) / total) for node in order)
                for at in range(2)
            ]
            for arrays in models
            for order in itertools.permutations(range(nodes))
        ]
    return set(map(digest, models))
