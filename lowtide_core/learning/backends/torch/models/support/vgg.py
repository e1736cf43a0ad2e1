"""VGG networks (Simonyan and Zisserman, arXiv 1409.1556), with BatchNorm.

The seven blocks are those of Frohlich et al.: five stages, the first dense layer, and the other two.
"""

import math
from collections.abc import Sequence

from torch import nn

from lowtide_core.learning.backends.torch.models import image_shape

_WIDTHS = (64, 128, 256, 512, 512)
_DENSE = 4096


def vgg(name: str, convolutions: Sequence[int], shape: tuple[int, ...], classes: int) -> nn.Module:
    """`convolutions` counts them in each stage."""
    channels, *sides = image_shape(name, shape, smallest=8)
    stages = []
    for width, count in zip(_WIDTHS, convolutions, strict=True):
        stage = nn.Sequential()
        for _ in range(count):
            convolution = nn.Conv2d(channels, width, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
            stage.extend([convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
            channels = width
        # Rounding up changes nothing at 32 or 224 pixels, and lets 28 pass through five halvings.
        stages.append(stage.append(nn.MaxPool2d(2, ceil_mode=True)))
    features = channels * math.prod(math.ceil(side / 2 ** len(stages)) for side in sides)
    return nn.Sequential(
        *stages,
        nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(features, _DENSE), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Dropout(), nn.Linear(_DENSE, _DENSE), nn.ReLU(inplace=True), nn.Linear(_DENSE, classes)),
    )
