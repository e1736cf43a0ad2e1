"""The CNN of Gao et al., with "same" padding, which they leave unstated: 2,156,490 parameters on CIFAR-10."""

from torch import nn

from lowtide_core.learning.backends.torch.models import image_shape


def build(shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, height, width = image_shape("cnn", shape, smallest=4)
    # Pooling before the ReLU computes the same as after it, on a quarter of the numbers.
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(channels, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        nn.Sequential(nn.Conv2d(32, 64, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        nn.Sequential(nn.Flatten(), nn.Linear(64 * (height // 4) * (width // 4), 512), nn.ReLU()),
        nn.Linear(512, classes),
    )
