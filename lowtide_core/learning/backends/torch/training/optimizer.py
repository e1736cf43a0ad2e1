"""One round's local optimiser."""

import math
from collections.abc import Callable

import torch
from torch import nn

from lowtide_core.errors import Refused, refusing_failure, suggestion
from lowtide_core.learning.backends.torch.module import TorchModule
from lowtide_core.learning.settings import Training
from lowtide_core.learning.workloads.interface import LocalSteps
from lowtide_core.plugins import call_with

_LOSS_SCALE = 1024.0  # keeps float16 gradients from rounding to zero; it is halved whenever they overflow


def corrections(module: TorchModule, steps: LocalSteps) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter whose gradients the algorithm corrects, with its correction. The caller must apply them."""
    pairs = [(p, p.new_tensor(steps.correction[n])) for n, p in module.parameters.items() if n in steps.correction]
    steps.corrected |= bool(pairs)
    return pairs


class LocalOptimizer:
    """One round's optimiser over a module, with the proximal term, clipping and the algorithm's correction.

    Plain SGD and Adam are computed here, as torch.optim would. torch.optim itself imports the compiler stack, which
    costs a phone seconds and over 100 MB, so it serves only the other optimisers.
    """

    def __init__(
        self, module: TorchModule, training: Training, round: int = 0, steps: LocalSteps | None = None
    ) -> None:
        parameters = self._parameters = list(module.parameters.values())
        self._module, self._training, self._rate = module, training, training.learning_rate_in(round)
        self._local_steps = steps or LocalSteps()
        self._corrections = corrections(module, self._local_steps)
        self._anchors = [p.detach().clone() for p in parameters] if training.proximal else []
        self._moments: dict[int, tuple[torch.Tensor, ...]] = {}
        self._steps = [0] * len(parameters)
        self._loss_scale = _LOSS_SCALE if any(own.dtype == torch.float16 for own, _ in module.masters) else 1.0
        self._library = (
            _from_torch(parameters, training, self._rate) if training.uses_torch_optim and parameters else None
        )
        module.module.zero_grad()

    def minimize(self, forward: Callable[[], torch.Tensor]) -> None:
        """One step on the loss that `forward` computes. L-BFGS calls it many times, and the others once."""
        if self._library is None or not self._training.is_lbfgs:
            self.backward(forward())
            self.step()
            return

        def closure() -> float:
            self._clear()
            self.backward(loss := forward())
            self._adjust_gradients()
            pairs = zip(self._parameters, self._anchors, strict=False)
            distance = sum(float((parameter.detach() - anchor).square().sum()) for parameter, anchor in pairs)
            return loss.item() + self._training.proximal * distance

        self._library.step(closure)
        self._clear()

    @torch.no_grad()
    def step(self) -> None:
        """Applies the gradients and clears them."""
        training = self._training
        self._adjust_gradients()
        if self._library is not None:
            self._library.step()
        else:
            update = self._sgd if training.is_sgd else self._adam
            for index, parameter in enumerate(self._parameters):
                if (gradient := parameter.grad) is not None:
                    decay = training.weight_decay
                    update(index, parameter, (parameter * decay).add_(gradient) if decay else gradient)
        if training.is_sgd:
            self._local_steps.record(self._rate, training.momentum, 2 * training.proximal)
        self._clear()

    def backward(self, loss: torch.Tensor) -> None:
        while self._loss_scale > 1:
            torch.autograd.backward(loss * self._loss_scale, retain_graph=True)
            gradients = [p.grad for p in self._module.module.parameters() if p.grad is not None]
            if torch.stack([gradient.sum(dtype=torch.float32) for gradient in gradients]).isfinite().all():
                return
            self._module.module.zero_grad()
            self._loss_scale /= 2
        torch.autograd.backward(loss)

    @torch.no_grad()
    def _adjust_gradients(self) -> None:
        for own, master in self._module.masters:
            master.grad, own.grad = None if own.grad is None else own.grad.float(), None
        for parameter in self._parameters if self._loss_scale > 1 else ():
            if parameter.grad is not None:
                parameter.grad.div_(self._loss_scale)
        for parameter, anchor in zip(self._parameters, self._anchors, strict=False):
            pull = (parameter - anchor).mul_(2 * self._training.proximal)
            parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)
        if self._training.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self._training.clip_norm)
        for parameter, correction in self._corrections:  # unclipped, so that the algorithm can subtract it again
            parameter.grad = correction if parameter.grad is None else correction + parameter.grad

    def _clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._module.round_masters()

    def _sgd(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if self._training.momentum:
            if index not in self._moments:
                self._moments[index] = (torch.zeros_like(parameter),)
            gradient = self._moments[index][0].mul_(self._training.momentum).add_(gradient)
        parameter.add_(gradient, alpha=-self._rate)

    def _adam(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if index not in self._moments:
            self._moments[index] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        mean, square = self._moments[index]
        steps = self._steps[index] = self._steps[index] + 1
        mean.lerp_(gradient, 0.1)
        square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        spread = square.sqrt().div_(math.sqrt(1 - 0.999**steps)).add_(1e-8)
        parameter.addcdiv_(mean, spread, value=-self._rate / (1 - 0.9**steps))


def check_optimizer(module: TorchModule, training: Training) -> None:
    """Raises Refused unless the optimiser can take a step, which it tries on tiny parameters of the same ranks."""
    if training.uses_torch_optim:
        ranks = {parameter.ndim: parameter.device for parameter in module.parameters.values()}
        stand_in = nn.ParameterList(torch.ones((2,) * rank, device=device) for rank, device in ranks.items())
        optimizer = LocalOptimizer(TorchModule(stand_in), training)
        with refusing_failure(f"The optimiser {training.optimizer} cannot train this model", "Choose another."):
            optimizer.minimize(lambda: torch.stack([each.square().sum() for each in stand_in]).sum())


def _from_torch(parameters: list[torch.Tensor], training: Training, learning_rate: float) -> torch.optim.Optimizer:
    """The name may have come over the network, so it is looked up among torch.optim's own classes alone."""
    base, name = torch.optim.Optimizer, training.optimizer
    kinds = {
        n.lower(): kind for n, kind in vars(torch.optim).items() if isinstance(kind, type) and issubclass(kind, base)
    }
    del kinds["optimizer"]
    if name.lower() not in kinds:
        raise Refused(f"There is no training.optimizer '{name}' in torch.optim. {suggestion(name.lower(), kinds)}")
    arguments = {"lr": learning_rate} | ({"momentum": training.momentum} if training.momentum else {})
    arguments |= {} if training.weight_decay is None else {"weight_decay": training.weight_decay}
    with refusing_failure(f"The optimiser {name} could not be made", "Check training.optimizer_args."):
        return call_with(kinds[name.lower()], arguments | training.optimizer_args, "[training]", parameters)
