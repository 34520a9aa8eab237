from typing import Any

from torch import nn

CLASSES = 10


def mlp() -> Any:
    """104 KB."""
    layers = nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 20), nn.ReLU(), nn.Linear(20, CLASSES)
    return nn.Sequential(nn.Flatten(), *layers)


def cnn() -> Any:
    """1.8 MB."""
    first = nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(512, 832), nn.ReLU(), nn.Linear(832, CLASSES)
    return nn.Sequential(*first, *second, *head)


def gigabyte() -> Any:
    hidden = (nn.Linear(4096, 4096) for _ in range(15))
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 4096), *hidden, nn.Linear(4096, CLASSES))


def _normed(inputs: int, outputs: int, size: int, stride: int) -> Any:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _normed(inputs, outputs, 3, stride)
        self.second = _normed(outputs, outputs, 3, 1)
        self.bypass = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, batch: Any) -> Any:
        return (self.second(self.first(batch).relu()) + self.bypass(batch)).relu()


def resnet18() -> Any:
    """45 MB, in 122 arrays."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = _normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)
    return nn.Sequential(*stem, *map(_Residual, widths, widths[1:]), *head)
