"""Counts are torchvision's published ones for the ResNets, and those of Frohlich et al.'s code for the VGGs."""

import math

import pytest
import torch

from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.split.cut import Cut

PICTURE = (3, 224, 224)
RESNET18 = [(64, 112, 112), (64, 56, 56), (64, 56, 56), (128, 28, 28), (256, 14, 14), (512, 7, 7), (512,), (10,)]
VGG = [(64, 112, 112), (128, 56, 56), (256, 28, 28), (512, 14, 14), (512, 7, 7), (4096,), (10,)]


def weightless(name, shape=PICTURE, classes=10):
    with torch.device("meta"):
        return MODELS.load(name)(shape, classes)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def output_shapes(model, shape=PICTURE):
    passed = torch.zeros(2, *shape, device="meta")
    return [tuple((passed := block(passed)).shape[1:]) for block in model]


@pytest.mark.parametrize(
    ("name", "classes", "parameters"),
    [
        ("resnet18", 1000, 11_689_512),
        ("resnet50", 1000, 25_557_032),
        ("resnet101", 1000, 44_549_160),
        ("resnet152", 1000, 60_192_808),
        ("vgg11", 10, 128_812_810),
        ("vgg19", 10, 139_622_218),
    ],
)
def test_each_model_has_its_published_size(name, classes, parameters):
    assert count(weightless(name, classes=classes)) == parameters


@pytest.mark.parametrize(("name", "shapes"), [("resnet18", RESNET18), ("vgg11", VGG), ("vgg19", VGG)])
def test_blocks_end_where_the_papers_do(name, shapes):
    assert output_shapes(weightless(name)) == shapes


@pytest.mark.parametrize("name", ["resnet50", "vgg11"])
def test_small_grey_images_pass_through(name):
    assert output_shapes(weightless(name, (1, 28, 28)), (1, 28, 28))[-1] == (10,)


@pytest.mark.parametrize(
    ("name", "number", "ratio"), [("vgg11", 1, 312), ("vgg19", 1, 287), ("vgg11", 6, 2.46), ("vgg19", 6, 2.35)]
)
def test_an_epochs_traffic_is_the_papers_multiple_of_the_models(name, number, ratio):
    model = weightless(name)
    cut = Cut(number, 0.5, parameters=1, buffers=0, shape=output_shapes(model)[number - 1])
    assert math.isclose((cut.down_bytes(50_000) / 4 + count(model[:number])) / count(model), ratio, rel_tol=0.005)
