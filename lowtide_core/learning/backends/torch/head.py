"""A model's last linear layer, and the features that go into it. The algorithm closed-form solves for that layer."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from lowtide_core.errors import require

NO_HEAD = (
    "The algorithm closed-form needs a model whose outputs come straight from its last nn.Linear, which has a bias and "
    'takes one row for each sample. Choose such a model, or model.name = "random-features".'
)


def head_of(module: nn.Module) -> nn.Linear:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    require(layers and layers[-1].bias is not None, NO_HEAD)
    return layers[-1]


def freeze_all_but_head(module: nn.Module) -> None:
    module.requires_grad_(False)
    head_of(module).requires_grad_(True)


@contextlib.contextmanager
def capturing_features(module: nn.Module) -> Iterator[list[torch.Tensor]]:
    """The list gets the head's input in each of its calls."""
    captured: list[torch.Tensor] = []
    with head_of(module).register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0].float())):
        yield captured
