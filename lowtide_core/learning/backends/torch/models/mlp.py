"""The perceptron of Gao et al.: 199,210 parameters on MNIST."""

import math

from torch import nn


def build(shape: tuple[int, ...], classes: int) -> nn.Module:
    hidden = nn.Linear(math.prod(shape), 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, classes))
