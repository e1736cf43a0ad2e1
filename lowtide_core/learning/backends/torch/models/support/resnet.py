"""Residual networks (He et al., arXiv 1512.03385), with the stride of a bottleneck on its 3x3 convolution.

The eight blocks are those of Frohlich et al.: the first convolution, pooling, four stages, pooling, the scores.
"""

from collections.abc import Sequence

import torch
from torch import nn

from lowtide_core.learning.backends.torch.models import image_shape

_WIDTHS = (64, 128, 256, 512)
_BOTTLENECK_GROWTH = 4


class Residual(nn.Module):
    """A block whose output is added to a shortcut of its input."""

    def __init__(self, path: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.path, self.shortcut = path, shortcut

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.path(inputs) + self.shortcut(inputs))


def resnet(name: str, units: Sequence[int], shape: tuple[int, ...], classes: int, *, bottleneck: bool) -> nn.Module:
    """`units` counts the residual units in each stage."""
    colours, _, _ = image_shape(name, shape, smallest=8)
    channels = _WIDTHS[0]
    blocks: list[nn.Module] = [
        nn.Sequential(*_normalised(colours, channels, 7, stride=2), nn.ReLU(inplace=True)),
        nn.MaxPool2d(3, stride=2, padding=1),
    ]
    for width, count in zip(_WIDTHS, units, strict=True):
        stage = nn.Sequential()
        for index in range(count):
            stride = 2 if index == 0 and width > _WIDTHS[0] else 1
            stage.append(_unit(channels, width, stride, bottleneck=bottleneck))
            channels = width * _BOTTLENECK_GROWTH if bottleneck else width
        blocks.append(stage)
    return nn.Sequential(*blocks, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), nn.Linear(channels, classes))


def _unit(inputs: int, width: int, stride: int, *, bottleneck: bool) -> Residual:
    if bottleneck:
        outputs = width * _BOTTLENECK_GROWTH
        steps = [_normalised(inputs, width, 1), _normalised(width, width, 3, stride), _normalised(width, outputs, 1)]
    else:
        outputs = width
        steps = [_normalised(inputs, width, 3, stride), _normalised(width, width, 3)]
    path = nn.Sequential(*(layer for step in steps[:-1] for layer in (*step, nn.ReLU(inplace=True))), *steps[-1])
    same_shape = stride == 1 and inputs == outputs
    return Residual(path, nn.Identity() if same_shape else nn.Sequential(*_normalised(inputs, outputs, 1, stride)))


def _normalised(inputs: int, outputs: int, side: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, side, stride, padding=side // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution, nn.BatchNorm2d(outputs)
