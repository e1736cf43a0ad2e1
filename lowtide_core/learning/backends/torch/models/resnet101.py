"""ResNet-101: 44,549,160 parameters with 1,000 classes."""

import functools

from lowtide_core.learning.backends.torch.models.support.resnet import resnet

build = functools.partial(resnet, "resnet101", (3, 4, 23, 3), bottleneck=True)
