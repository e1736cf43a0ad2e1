"""A torch module as the training loops use it. Callers hold `exclusive`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch.nn import functional

from lowtide_core.data.examples import Examples, Inputs
from lowtide_core.errors import Refused, refusing_failure, require
from lowtide_core.learning.backends.torch.arrays import TorchOps
from lowtide_core.learning.backends.torch.feed import Fed
from lowtide_core.learning.backends.torch.head import capturing_features
from lowtide_core.learning.backends.torch.model import TorchModel
from lowtide_core.learning.backends.torch.training.fast_steps import fast_step
from lowtide_core.learning.backends.torch.training.losses import Loss
from lowtide_core.learning.backends.torch.training.optimizer import ModuleOptimizer, check_optimizer
from lowtide_core.learning.backends.torch.training.scoring import TorchScorer, own_metrics, step_losses
from lowtide_core.learning.settings import TaskConfig, Training, own_name
from lowtide_core.learning.trainer.batching import Dimensions
from lowtide_core.learning.trainer.metrics import RunningMetrics
from lowtide_core.learning.trainer.network import Network, QStep, Step
from lowtide_core.learning.trainer.optimizer import corrections
from lowtide_core.learning.workloads.interface import Context
from lowtide_core.protocol.arrays import Tensors


class ModuleNetwork(Network):
    """The run's model, which computes with its own code. The loss and the metrics default to a classifier's."""

    def __init__(self, model: TorchModel, config: TaskConfig | None = None) -> None:
        self.model, self._config, self.ops = model, config or TaskConfig(0, 1), TorchOps(model.device)
        self.loss = Loss.of(self._config, model.device)
        has_statistics = any(buffer.is_floating_point() for buffer in model.buffers().values())
        self.dimensions = Dimensions(model.feed.inputs, model.output_shape, model.macs, has_statistics)
        self._evaluating: bool | None = None  # the mode that it last set, which takes long for a large module

    def load(self, tensors: Tensors) -> None:
        self.model.load(tensors)

    def tensors(self) -> Tensors:
        return self.model.tensors()

    def feed(self, inputs: Inputs, starts: list[int]) -> Sequence[Fed]:
        return self.model.feed.batches(inputs, starts)

    @torch.no_grad()
    def predict(self, inputs: Inputs) -> torch.Tensor:
        if not self._evaluating:
            self.model.module.eval()
            self._evaluating = True
        return self.model.scores(self.model.feed.tensors(inputs))

    def features(self, inputs: Inputs) -> NDArray[Any]:
        with capturing_features(self.model.module) as captured:
            self.predict(inputs)
        return self.ops.numpy(captured[0])

    def values(self, observations: NDArray[Any]) -> NDArray[Any]:
        return self.ops.numpy(self.predict(observations)[:, : self.model.classes])

    def scorer(self, *, training: bool) -> TorchScorer:
        if training:
            return TorchScorer(self.loss, self._config.training_metrics)
        return TorchScorer(self.loss, self._config.metrics, own_metrics(self._config))

    def running_metrics(self, *, training: bool) -> RunningMetrics:
        scorer = self.scorer(training=training)
        return RunningMetrics(self.ops, scorer, self.loss.task, scorer.metrics)

    @contextlib.contextmanager
    def stepping(self, training: Training, context: Context, running: RunningMetrics) -> Iterator[Step]:
        model, self._evaluating = self.model, False
        with fast_step(model.module.train(), training, context.round, self.loss) as fast:
            if fast is None:
                optimizer = ModuleOptimizer(model, training, context.round, context.steps)
                yield lambda inputs, labels: self.step(optimizer, lambda: model.scores(inputs), labels, running)
                return
            rate, parameters = training.learning_rate_in(context.round), list(model.parameters.values())
            corrected = corrections(self.ops, model.parameters, context.steps)

            def step(inputs: Fed, labels: torch.Tensor) -> None:
                running.add(fast(inputs, labels), labels)
                for index, correction in corrected.items():
                    parameters[index].detach().add_(correction, alpha=-rate)
                context.steps.record(rate)

            yield step

    def step(
        self,
        optimizer: ModuleOptimizer,
        outputs: Callable[[], torch.Tensor],
        labels: torch.Tensor,
        running: RunningMetrics,
    ) -> None:
        first = True

        def forward() -> torch.Tensor:
            nonlocal first
            objective = self.loss.objective(scores := outputs(), labels)
            if first and (scored := step_losses(self.loss, labels, objective)):
                running.add_scored(scored)
            elif first:
                running.add(scores.detach(), labels)
            first = False
            return objective

        optimizer.minimize(forward)

    def q_step(self, training: Training, context: Context) -> QStep:
        model = self.model
        optimizer = ModuleOptimizer(model, training, context.round, context.steps)

        def step(observations: Fed, actions: torch.Tensor, goals: torch.Tensor) -> torch.Tensor:
            if self._evaluating is not False:
                model.module.train()
                self._evaluating = False
            losses = q_losses(model.scores(observations), actions, goals)
            optimizer.minimize(losses.mean)
            return losses.detach()

        return step


def q_losses(values: torch.Tensor, actions: torch.Tensor, goals: torch.Tensor) -> torch.Tensor:
    return functional.huber_loss(values.gather(1, actions[:, None])[:, 0], goals, reduction="none")


def check(model: TorchModel, examples: Examples | None, config: TaskConfig) -> None:
    """Raises Refused now for what would fail in the first round. It leaves the model as it is."""
    loss = Loss.of(config, model.device)
    own_metrics(config)
    if examples and model.feed.needs_ids and examples.named_inputs[""].dtype.kind == "f":
        raise Refused(
            "The model takes whole numbers, such as token ids, but the data has floats. Save them as integers."
        )
    if loss.task == "regression" and any(not own_name(name) and name != "loss" for name in config.metrics):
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
