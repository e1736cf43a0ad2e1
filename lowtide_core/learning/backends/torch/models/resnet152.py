"""ResNet-152: 60,192,808 parameters with 1,000 classes."""

import functools

from lowtide_core.learning.backends.torch.models.support.resnet import resnet

build = functools.partial(resnet, "resnet152", (3, 8, 36, 3), bottleneck=True)
