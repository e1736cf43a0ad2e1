"""The perceptron of Gao et al.: 199,210 parameters on MNIST."""

import itertools
import math
from collections.abc import Sequence

from torch import nn

from lowtide_core.errors import require


def build(shape: tuple[int, ...], classes: int, hidden: Sequence[int] | int = (200, 200)) -> nn.Module:
    sizes = [math.prod(shape), *([hidden] if isinstance(hidden, int) else hidden)]
    require(all(type(size) is int and size >= 1 for size in sizes), "model.args.hidden takes sizes, such as [64, 32].")
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(sizes[-1], classes))
