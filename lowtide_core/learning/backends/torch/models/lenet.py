"""The small LeNet of Savazzi et al.: 2,202 parameters on MNIST, 59,482 on their radar maps."""

from torch import nn

from lowtide_core.learning.backends.torch.models import image_shape


def build(shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, *sides = image_shape("lenet", shape, smallest=16)
    height, width = (((side - 4) // 2 - 4) // 2 for side in sides)
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(channels, 4, 5), nn.ReLU(), nn.AvgPool2d(2)),
        nn.Sequential(nn.Conv2d(4, 8, 5), nn.ReLU(), nn.AvgPool2d(2)),
        nn.Sequential(nn.Flatten(), nn.Linear(8 * height * width, classes)),
    )
