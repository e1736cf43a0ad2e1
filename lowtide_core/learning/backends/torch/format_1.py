"""Release 0.1.0's count of a forward pass, by which its profiles name the model that they recorded."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn


@contextlib.contextmanager
def counting_layers(module: nn.Module) -> Iterator[Callable[[], int]]:
    """Gives a function that reads one sample's count, after a forward pass over two.

    That release saw only calls of linear and convolutional layers, and counted at least one for each parameter.
    """
    counts: list[int] = []

    def count(layer: nn.Module, _: object, output: torch.Tensor) -> None:
        assert isinstance(layer.weight, torch.Tensor)
        counts.append(output.numel() // 2 * layer.weight[0].numel())

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                hooks.enter_context(layer.register_forward_hook(count))
        yield lambda: max(sum(counts), sum(parameter.numel() for parameter in module.parameters()))
