"""Trains and evaluates a model on labelled examples. Callers hold `exclusive`."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from lowtide_core.data.examples import Examples
from lowtide_core.errors import Refused, refusing_failure, require
from lowtide_core.learning.backends.torch.feed import Fed
from lowtide_core.learning.backends.torch.model import TorchModel
from lowtide_core.learning.backends.torch.training.fast_steps import fast_step
from lowtide_core.learning.backends.torch.training.losses import Loss
from lowtide_core.learning.backends.torch.training.metrics import RunningMetrics, chosen_metrics
from lowtide_core.learning.backends.torch.training.optimizer import LocalOptimizer, check_optimizer, corrections
from lowtide_core.learning.settings import TaskConfig, Training
from lowtide_core.learning.workloads.base import NOT_A_NUMBER
from lowtide_core.learning.workloads.interface import Context, Metrics

Batch = tuple[Fed, torch.Tensor]
_EVALUATION_MACS, _EVALUATION_SCORES = 2e8, 1 << 24  # in one batch, which bound its memory
_GATHERED_VALUES = 1 << 22  # inputs read and converted at a time


def batches(model: TorchModel, examples: Examples, training: Training, rng: np.random.Generator) -> Iterator[Batch]:
    """Every epoch's batches, shuffled anew."""
    size = training.batch_size
    # BatchNorm cannot train on a single sample, so a last one joins the batch before it.
    has_statistics = any(buffer.is_floating_point() for buffer in model.buffers().values())
    lone = len(examples) % size == 1 and len(examples) > size and has_statistics
    values = sum(math.prod(each.shape) for each in model.feed.inputs)
    gathered = size * max(2, _GATHERED_VALUES // (size * values))
    for _ in range(training.epochs):
        order = rng.permutation(len(examples))
        for rows in np.split(order, range(gathered, len(order) - lone, gathered)):
            part, starts = examples[rows].read(), list(range(size, len(rows) - lone, size))
            labels = torch.from_numpy(part.labels).to(model.device).tensor_split(starts)
            yield from zip(model.feed.batches(part.inputs, starts), labels, strict=True)


def train(model: TorchModel, examples: Examples, training: Training, loss: Loss, context: Context) -> Metrics:
    """Trains the model in place. The metrics are over all the batches, each as it was before its step."""
    model.module.train()
    running, todo = RunningMetrics(loss), batches(model, examples, training, context.stream("batches"))
    with fast_step(model.module, training, context.round, loss) as fast:
        if fast:
            rate, corrected = training.learning_rate_in(context.round), corrections(model, context.steps)
            for inputs, labels in todo:
                running.add(fast(inputs, labels), labels)
                for parameter, correction in corrected:
                    parameter.detach().add_(correction, alpha=-rate)
                context.steps.record(rate)
        else:
            optimizer = LocalOptimizer(model, training, context.round, context.steps)
            for batch in todo:
                _step(model, batch, loss, optimizer, running)
    return running.training_metrics(len(examples))


def _step(model: TorchModel, batch: Batch, loss: Loss, optimizer: LocalOptimizer, running: RunningMetrics) -> None:
    (inputs, labels), first = batch, True

    def forward() -> torch.Tensor:
        nonlocal first
        objective = loss.objective(scores := model.scores(inputs), labels)
        if first:
            running.add_step(scores, labels, objective)
        first = False
        return objective

    optimizer.minimize(forward)


@torch.no_grad()
def evaluate(model: TorchModel, examples: Examples, config: TaskConfig) -> Metrics:
    model.module.eval()
    running = RunningMetrics(Loss.of(config, model.device), chosen_metrics(config))
    size = int(min(1000, max(16, _EVALUATION_MACS // model.macs)))
    size = max(1, min(size, _EVALUATION_SCORES // math.prod(model.output_shape)))
    for start in range(0, len(examples), size):
        part = examples[start : start + size].read()
        running.add(model.scores(model.feed.tensors(part.inputs)), torch.tensor(part.labels, device=model.device))
    metrics = running.metrics(len(examples))
    return {"samples": len(examples), NOT_A_NUMBER: 1} if math.isnan(metrics.get("loss", 0)) else metrics


def check(model: TorchModel, examples: Examples | None, config: TaskConfig) -> None:
    """Raises Refused now for what would fail in the first round. It leaves the model as it is."""
    loss, chosen = Loss.of(config, model.device), chosen_metrics(config)
    if examples and model.feed.needs_ids and examples.named_inputs[""].dtype.kind == "f":
        raise Refused(
            "The model takes whole numbers, such as token ids, but the data has floats. Save them as integers."
        )
    if loss.task == "regression" and any(own is None and name != "loss" for name, own in chosen.items()):
        require(
            math.prod(model.output_shape) == model.classes,
            f"The built-in metrics need one output for each of the {model.classes} target(s), but the model's have "
            f"the shape {model.output_shape}. Give training.metrics of your own, as FILE.py:NAME.",
        )
    if examples and loss.task == "tokens" and examples.labels.shape[1:] != model.output_shape[:-1]:
        raise Refused(
            f"The data has {examples.labels.shape[1]} labels for each sample, so the model must return scores of shape "
            f"({examples.labels.shape[1]}, {model.classes}) for each, and not {model.output_shape}."
        )
    check_optimizer(model, config.training)
    if examples and loss.own is not None:
        labels = torch.tensor(examples.labels[:2], device=model.device)
        with refusing_failure(f"The loss {loss.name} cannot be used"):
            scores = torch.full((len(labels), *model.output_shape), 0.5, device=model.device, requires_grad=True)
            differentiable = loss.objective(scores, labels).requires_grad
        require(differentiable, f"The loss {loss.name} has no gradient. Compute it from the outputs with torch alone.")
