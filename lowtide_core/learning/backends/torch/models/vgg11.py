"""VGG-11: 128,812,810 parameters on images of 224 by 224, with 10 classes."""

import functools

from lowtide_core.learning.backends.torch.models.support.vgg import vgg

build = functools.partial(vgg, "vgg11", (1, 1, 2, 2, 2))
