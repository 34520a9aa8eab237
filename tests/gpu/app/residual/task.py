"""The model and its training, for the ClientApp and for the plain loop."""

import os

import torch
from torch import nn

# Without these, two trainings on a GPU differ in their last digits.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
CLASSES, BATCH = 10, 32


def convolution(before, after, size, stride):
    layer = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.first, self.second = (
            convolution(before, after, 3, stride),
            convolution(after, after, 3, 1),
        )
        self.skip = nn.Identity() if stride == 1 else convolution(before, after, 1, stride)

    def forward(self, images):
        return (self.second(self.first(images).relu()) + self.skip(images)).relu()


class ResNet18(nn.Module):
    def __init__(self, width):
        super().__init__()
        widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        blocks = map(Block, widths, widths[1:])
        self.body = nn.Sequential(convolution(3, width, 3, 1), nn.ReLU(), *blocks)
        # Dropout draws from the device's own generator.
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(widths[-1], CLASSES))

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))


def weights_of(model):
    return {name: it for name, it in model.state_dict().items() if it.is_floating_point()}


def train(model, partition, count, device):
    """One epoch on the partition's images."""
    source = torch.Generator().manual_seed(partition)
    images = torch.randn(count, 3, 32, 32, generator=source)
    labels = torch.eye(CLASSES)[torch.randint(CLASSES, (count,), generator=source)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    for batch in torch.randperm(count).split(BATCH):
        optimizer.zero_grad()
        scores = model(images[batch].to(device)).log_softmax(1)
        (-scores * labels[batch].to(device)).sum(1).mean().backward()
        optimizer.step()
