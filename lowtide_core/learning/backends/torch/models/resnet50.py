"""ResNet-50: 25,557,032 parameters with 1,000 classes."""

import functools

from lowtide_core.learning.backends.torch.models.support.resnet import resnet

build = functools.partial(resnet, "resnet50", (3, 4, 6, 3), bottleneck=True)
