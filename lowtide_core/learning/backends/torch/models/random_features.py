"""A linear layer on random features, for the algorithm closed-form. Any other algorithm trains all of it."""

import math

import torch
from torch import nn

from lowtide_core.errors import require

_MIN_ROOTED = 1e-4  # keeps the root's gradient finite


class Root(nn.Module):
    """The square root, which evens out the variances of pooled responses."""

    def forward(self, pooled: torch.Tensor) -> torch.Tensor:
        return (pooled + _MIN_ROOTED).sqrt()


def build(shape: tuple[int, ...], classes: int, features: int = 800, kernel: int = 4, grid: int = 4) -> nn.Module:
    """Images get about `features` values, from `kernel`-wide filters that are averaged over `grid` by `grid` cells."""
    for key, size in {"features": features, "kernel": kernel, "grid": grid}.items():
        require(type(size) is int and 1 <= size <= 20_000, f"model.args.{key} must be a whole number from 1 to 20000.")
    is_image = len(shape) == 3 and min(shape[1:]) >= kernel > 1
    front = _convolution(shape, features, kernel, grid) if is_image else _projection(math.prod(shape), features)
    return nn.Sequential(front, nn.Linear(front(torch.zeros(1, *shape)).shape[1], classes))


@torch.no_grad()
def _convolution(shape: tuple[int, ...], features: int, kernel: int, grid: int) -> nn.Module:
    """After Saxe et al. (2011) and Coates et al. (2011). Filters with almost no mean respond to edges."""
    lengths = [length - kernel + 1 for length in shape[1:]]
    cells = [min(grid, length) for length in lengths]
    strides = [length // count for length, count in zip(lengths, cells, strict=True)]
    height, width = (lengths[axis] - (cells[axis] - 1) * strides[axis] for axis in (0, 1))
    filters = nn.Conv2d(shape[0], max(1, features // math.prod(cells)), kernel, bias=False)
    weight = nn.init.normal_(filters.weight)
    weight -= 0.9 * weight.mean((1, 2, 3), keepdim=True)
    weight /= weight.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    pooling = nn.AvgPool2d((height, width), (strides[0], strides[1]))
    return nn.Sequential(filters, nn.ReLU(inplace=True), pooling, Root(), nn.Flatten())


@torch.no_grad()
def _projection(inputs: int, features: int) -> nn.Module:
    """Random ReLU features (Rahimi and Recht, 2008), for inputs of about unit variance."""
    layer = nn.Linear(inputs, features)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    nn.init.normal_(layer.bias)
    return nn.Sequential(nn.Flatten(), layer, nn.ReLU())
