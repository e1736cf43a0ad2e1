"""The deep Q-network that Savazzi et al. train on camera images of 80 by 88, after Mnih et al. (2015)."""

from torch import nn

from lowtide_core.learning.backends.torch.models import image_shape


def build(shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, *sides = image_shape("dqn", shape, smallest=36)
    height, width = (((side - 8) // 4 + 1 - 4) // 2 + 1 - 2 for side in sides)
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(channels, 32, 8, stride=4), nn.ReLU()),
        nn.Sequential(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
        nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU()),
        nn.Sequential(nn.Flatten(), nn.Linear(64 * height * width, 512), nn.ReLU()),
        nn.Linear(512, classes),
    )
