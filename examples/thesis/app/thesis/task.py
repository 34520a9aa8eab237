"""The model, and the digits with their split among the clients."""

import functools

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

CLASSES = 10
# Of every five images in a row, these go to each split.
SPLITS = {"test": [0], "validation": [1], "train": [2, 3, 4]}
SHARDS_PER_CLIENT = 3

# The sum in a matrix product has the same order with any number of cores.
torch.set_num_threads(1)


def network() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, CLASSES)
    )


@functools.cache
def digits(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = load_digits(return_X_y=True)
    chosen = np.isin(np.arange(len(labels)) % 5, SPLITS[split])
    return torch.tensor(images[chosen] / 16, dtype=torch.float32), torch.tensor(labels[chosen])


def partition(client: int, clients: int) -> TensorDataset:
    """Sorts the images by digit and deals them out in shards, so a client has only a few digits."""
    images, labels = digits("train")
    shards = labels.argsort(stable=True).tensor_split(clients * SHARDS_PER_CLIENT)
    own = torch.cat(shards[client::clients])
    return TensorDataset(images[own], labels[own])
