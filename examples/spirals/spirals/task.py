"""Three spirals in the plane, and a network that can separate them."""

import torch
from torch import Tensor, nn

ARMS = 3
_TURN = 5.0
_BLUR = 0.15
_WIDTH = 64


def points(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return coordinates, and the arm that each point is on."""
    generator = torch.Generator().manual_seed(seed)
    arms = torch.randint(ARMS, (count,), generator=generator)
    radii = torch.rand(count, generator=generator)
    blur = _BLUR * torch.randn(count, generator=generator)
    angles = 2 * torch.pi * arms / ARMS + _TURN * radii + blur
    return 3 * radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1), arms


def network() -> nn.Module:
    layers = [nn.Linear(2, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(_WIDTH, ARMS))
