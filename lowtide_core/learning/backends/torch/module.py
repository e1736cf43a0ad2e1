"""Copies a torch module's state to and from named tensors."""

import operator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lowtide_core.errors import require
from lowtide_core.learning.backends.torch.feed import call, logits_of
from lowtide_core.learning.backends.torch.hidden_state import checksum
from lowtide_core.protocol.arrays import Tensors

HALF = (torch.float16, torch.bfloat16)


def can_travel(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_complex() and bool(tensor.float().isfinite().all())


class TorchModule:
    """A module, or some blocks of one, whose trainable parameters and buffers can be read and loaded by name.

    A half-precision parameter has a float32 master copy, which is what is optimised and what travels.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        own = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.parameters: dict[str, torch.Tensor] = {
            name: p.detach().float().requires_grad_() if p.dtype in HALF else p for name, p in own.items()
        }
        self.masters = [(p, self.parameters[name]) for name, p in own.items() if p.dtype in HALF]
        # These cannot be averaged, so they are taken for constants. A causal mask of -inf is one.
        saved = module.state_dict(keep_vars=True)
        self._constants = {n: checksum(b) for n, b in module.named_buffers() if n in saved and not can_travel(b)}

    def scores(self, fed: Any) -> torch.Tensor:
        scores: torch.Tensor = logits_of(call(self.module, fed))
        return scores.float() if self.masters else scores

    def buffers(self) -> dict[str, torch.Tensor]:
        # Looked up anew, because a module may replace a buffer instead of changing it in place.
        saved = self.module.state_dict(keep_vars=True).keys() - self._constants.keys()
        return {name: buffer for name, buffer in self.module.named_buffers() if name in saved}

    def tensors(self) -> Tensors:
        """Raises Refused if a saved buffer that cannot travel has changed, since that change would be lost."""
        for name, as_built in self._constants.items():
            require(
                checksum(operator.attrgetter(name)(self.module)) == as_built,
                f"The model's buffer {name} changes in training, but cannot be averaged: it must start as finite, real "
                "numbers. In place of infinity, use a large number.",
            )

        def copy(tensor: torch.Tensor, floats: torch.dtype) -> NDArray[Any]:
            dtype = floats if tensor.is_floating_point() else torch.int64
            return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()

        parameters = {name: copy(parameter, parameter.dtype) for name, parameter in self.parameters.items()}
        return parameters | {name: copy(buffer, torch.float32) for name, buffer in self.buffers().items()}

    @torch.no_grad()
    def load(self, tensors: Tensors) -> None:
        for name, tensor in (self.parameters | self.buffers()).items():
            tensor.copy_(torch.from_numpy(np.require(tensors[name], requirements=["W", "A"])))
        self.round_masters()

    def round_masters(self) -> None:
        """Copies the master weights into the module."""
        for own, master in self.masters:
            own.detach().copy_(master.detach())
