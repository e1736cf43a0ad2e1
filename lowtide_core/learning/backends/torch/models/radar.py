"""The radar model of Savazzi et al.: 59,482 parameters on range-azimuth maps of 256 by 63, with ten classes."""

import torch
from torch import nn

from lowtide_core.learning.backends.torch.models import image_shape, lenet


class Normalise(nn.Module):
    """As the authors prepare a raw map: negatives become 0, and the rest is divided by 1000."""

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return maps.clamp(min=0) / 1000


def build(shape: tuple[int, ...], classes: int) -> nn.Module:
    first, *rest = lenet.build(image_shape("radar", shape, smallest=16), classes).children()
    return nn.Sequential(nn.Sequential(Normalise(), *first.children()), *rest)
