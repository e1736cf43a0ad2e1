"""Trains and evaluates a classifier. Callers hold `exclusive`."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from lowtide_core.data.datasets import Examples
from lowtide_core.learning.backends.torch.model import TorchModel, as_inputs
from lowtide_core.learning.backends.torch.training.fast_steps import fast_step
from lowtide_core.learning.backends.torch.training.optimizer import LocalOptimizer, corrections
from lowtide_core.learning.settings import Training
from lowtide_core.learning.workloads.base import FINAL_LOSS, NOT_A_NUMBER
from lowtide_core.learning.workloads.interface import LocalSteps, Metrics
from lowtide_core.processes.watchdog import made_progress

Batch = tuple[torch.Tensor, torch.Tensor]
_EVALUATION_MACS = 2e8  # in one batch, which bounds its memory
_GATHERED_VALUES = 1 << 22  # inputs turned into floats at a time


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


def train(
    model: TorchModel,
    examples: Examples,
    training: Training,
    rng: np.random.Generator,
    round: int = 0,
    steps: LocalSteps | None = None,
) -> Metrics:
    """Trains the model in place. The metrics are over all the batches, each as it was before its step."""
    model.module.train()
    running, steps = RunningMetrics(), steps or LocalSteps()
    with fast_step(model.module, training, round) as fast:
        if fast:
            rate, corrected = training.learning_rate_in(round), corrections(model, steps)
            for inputs, labels in batches(model, examples, training, rng):
                running.add(fast(inputs, labels), labels)
                for parameter, correction in corrected:
                    parameter.detach().add_(correction, alpha=-rate)
                steps.record(rate)
        else:
            optimizer = LocalOptimizer(model, training, round, steps)
            for inputs, labels in batches(model, examples, training, rng):
                scores = model.module(inputs)
                optimizer.minimize(lambda: functional.cross_entropy(scores, labels))  # noqa: B023
                running.add(scores.detach(), labels)
    return running.training_metrics(len(examples))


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
