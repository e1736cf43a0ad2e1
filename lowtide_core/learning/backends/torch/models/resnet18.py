"""ResNet-18: 11,689,512 parameters with 1,000 classes."""

import functools

from lowtide_core.learning.backends.torch.models.support.resnet import resnet

build = functools.partial(resnet, "resnet18", (2, 2, 2, 2), bottleneck=False)
