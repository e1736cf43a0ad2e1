"""Trains and evaluates a classifier. Callers hold `exclusive`."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from lowtide_core.data.datasets import Examples
from lowtide_core.learning.backends.torch.fast_steps import fast_step
from lowtide_core.learning.backends.torch.model import TorchModel, TorchModule, as_inputs
from lowtide_core.learning.settings import Training
from lowtide_core.learning.workloads.base import FINAL_LOSS, NOT_A_NUMBER
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.processes.watchdog import made_progress

Batch = tuple[torch.Tensor, torch.Tensor]
_EVALUATION_MACS = 2e8  # in one batch, which bounds its memory
_GATHERED_VALUES = 1 << 22  # inputs turned into floats at a time


class LocalOptimizer:
    """One round's optimiser over some parameters, with the proximal term and clipping."""

    def __init__(self, module: TorchModule, training: Training) -> None:
        parameters = self._parameters = list(module.parameters.values())
        self._training = training
        self._anchors = [p.detach().clone() for p in parameters] if training.proximal else []
        self._moments: dict[int, tuple[torch.Tensor, ...]] = {}
        self._steps = [0] * len(self._parameters)
        for parameter in parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Applies the gradients and clears them, as torch.optim's SGD or Adam would.

        torch.optim itself imports the compiler stack, which costs a phone seconds and over 100 MB.
        """
        training = self._training
        for parameter, anchor in zip(self._parameters, self._anchors, strict=False):
            pull = (parameter - anchor).mul_(2 * training.proximal)
            parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)
        if training.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, training.clip_norm)
        for index, parameter in enumerate(self._parameters):
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                if training.optimizer == "adam":
                    self._adam(index, parameter, gradient)
                else:
                    self._sgd(index, parameter, gradient)

    def _sgd(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if self._training.momentum:
            if index not in self._moments:
                self._moments[index] = (torch.zeros_like(parameter),)
            gradient = self._moments[index][0].mul_(self._training.momentum).add_(gradient)
        parameter.add_(gradient, alpha=-self._training.learning_rate)

    def _adam(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if index not in self._moments:
            self._moments[index] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        mean, square = self._moments[index]
        steps = self._steps[index] = self._steps[index] + 1
        mean.lerp_(gradient, 0.1)
        square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        spread = square.sqrt().div_(math.sqrt(1 - 0.999**steps)).add_(1e-8)
        parameter.addcdiv_(mean, spread, value=-self._training.learning_rate / (1 - 0.9**steps))


def batches(model: TorchModel, examples: Examples, training: Training, rng: np.random.Generator) -> Iterator[Batch]:
    """Every epoch's batches, shuffled anew."""
    size = training.batch_size
    # BatchNorm cannot train on a single sample, so a last one joins the batch before it.
    has_statistics = any(buffer.is_floating_point() for buffer in model.buffers().values())
    lone = len(examples) % size == 1 and len(examples) > size and has_statistics
    gathered = size * max(2, _GATHERED_VALUES // (size * math.prod(model.shape)))
    for _ in range(training.epochs):
        order = rng.permutation(len(examples))
        for rows in np.split(order, range(gathered, len(order) - lone, gathered)):
            part = examples[rows]
            cuts = list(range(size, len(rows) - lone, size))
            inputs = as_inputs(part.inputs, model.device).tensor_split(cuts)
            labels = torch.from_numpy(part.labels).to(model.device).tensor_split(cuts)
            yield from zip(inputs, labels, strict=True)


def train(model: TorchModel, examples: Examples, training: Training, rng: np.random.Generator) -> Metrics:
    """Trains the model in place. The metrics are over all the batches, each as it was before its step."""
    model.module.train()
    running = RunningMetrics()
    with fast_step(model.module, training) as fast:
        step = fast or _plain_step(model, training)
        for inputs, labels in batches(model, examples, training, rng):
            running.add(step(inputs, labels), labels)
    return running.training_metrics(len(examples))


def _plain_step(model: TorchModel, training: Training) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    optimizer = LocalOptimizer(model, training)

    def step(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = model.module(inputs)
        torch.autograd.backward(functional.cross_entropy(scores, labels))
        optimizer.step()
        return scores.detach()

    return step


@torch.no_grad()
def evaluate(model: TorchModel, examples: Examples) -> Metrics:
    model.module.eval()
    running = RunningMetrics()
    size = int(min(1000, max(16, _EVALUATION_MACS // model.macs)))
    for start in range(0, len(examples), size):
        part = examples[start : start + size]
        scores = model.module(as_inputs(part.inputs, model.device))
        running.add(scores, torch.from_numpy(part.labels).to(model.device))
    metrics = running.metrics(len(examples))
    return {"samples": len(examples), NOT_A_NUMBER: 1} if math.isnan(metrics["loss"]) else metrics


class RunningMetrics:
    """Sums losses over batches, many at a time, since a small batch's own sum costs as much as its step."""

    def __init__(self) -> None:
        self._pending: list[Batch] = []
        self._losses: list[torch.Tensor] = []
        self._seen = 0
        self._loss = self._squares = self._right = 0.0

    def add(self, scores: torch.Tensor, labels: torch.Tensor) -> None:
        made_progress()
        self._pending.append((scores, labels))
        if len(self._pending) >= 256:
            self._sum()

    def metrics(self, samples: int) -> Metrics:
        self._sum()
        utility = samples * math.sqrt(self._squares / self._seen)
        loss, accuracy = self._loss / self._seen, self._right / self._seen
        return {"samples": samples, "loss": loss, "accuracy": accuracy, "utility": utility}

    def training_metrics(self, samples: int) -> Metrics:
        """With the root mean square of the last quarter's losses, which tells whether the training settled."""
        metrics, last = self.metrics(samples), torch.cat(self._losses)[-math.ceil(self._seen / 4) :]
        return metrics | {FINAL_LOSS: float(last.square().mean().sqrt())}

    def _sum(self) -> None:
        if self._pending:
            scores, labels = (torch.cat(column) for column in zip(*self._pending, strict=True))
            self._pending.clear()
            losses = functional.cross_entropy(scores, labels, reduction="none").double()
            self._losses.append(losses)
            self._seen += len(labels)
            self._loss += float(losses.sum())
            self._squares += float(losses.square().sum())
            self._right += float((scores.argmax(dim=1) == labels).sum())
