"""VGG-19: 139,622,218 parameters on images of 224 by 224, with 10 classes."""

import functools

from lowtide_core.learning.backends.torch.models.support.vgg import vgg

build = functools.partial(vgg, "vgg19", (2, 2, 4, 4, 4))
