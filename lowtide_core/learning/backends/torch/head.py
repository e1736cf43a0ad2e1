"""A model's last linear layer, and the features that go into it. The algorithm closed-form solves for that layer."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from lowtide_core.errors import require

NO_HEAD = (
    "The algorithm closed-form needs a model whose outputs come straight from its last nn.Linear, in the order in "
    "which its layers are defined. That layer must take one row for each sample, and have a plain weight and bias "
    'that no other layer shares. Choose such a model, or model.name = "random-features".'
)


def head_of(module: nn.Module) -> nn.Linear:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    require(layers and dict(layers[-1].named_parameters()).keys() == {"weight", "bias"}, NO_HEAD)
    return layers[-1]


def freeze_all_but_head(module: nn.Module) -> None:
    """Raises Refused if another layer shares the head's parameters, since solving would change the features."""
    own = {id(parameter) for parameter in head_of(module).parameters()}
    holders = [layer for layer in module.modules() if own & set(map(id, layer.parameters(recurse=False)))]
    require(len(holders) == 1, NO_HEAD)
    for parameter in module.parameters():
        parameter.requires_grad = id(parameter) in own  # a lazy layer has no `requires_grad_` yet


@contextlib.contextmanager
def capturing_features(module: nn.Module) -> Iterator[list[torch.Tensor]]:
    """The list gets the head's input in each of its calls."""
    captured: list[torch.Tensor] = []
    with head_of(module).register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0].float())):
        yield captured
