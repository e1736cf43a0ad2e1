"""The functions of the run's model that are traced for devices. They are the very ones that a module trains with."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lowtide_core import seeds
from lowtide_core.data.examples import Input
from lowtide_core.errors import require
from lowtide_core.learning.backends.torch.feed import logits_of, positional_and_named
from lowtide_core.learning.backends.torch.graph.tracer import Untraceable, trace
from lowtide_core.learning.backends.torch.head import capturing_features
from lowtide_core.learning.backends.torch.model import TorchModel, clean_model, exclusive
from lowtide_core.learning.backends.torch.module import HALF, TorchModule
from lowtide_core.learning.backends.torch.pretrained.module import without_shortcuts
from lowtide_core.learning.backends.torch.split.cut_points import find_cuts, halves
from lowtide_core.learning.backends.torch.trainer import ModuleNetwork, q_losses
from lowtide_core.learning.backends.torch.training.losses import Loss
from lowtide_core.learning.backends.torch.training.scoring import TorchScorer, own_metrics, step_losses
from lowtide_core.learning.graph import Graph, checked, pack
from lowtide_core.learning.settings import TaskConfig, own_name
from lowtide_core.learning.tensors import ModelSpec, join_groups
from lowtide_core.learning.traced import requests
from lowtide_core.learning.traced.requests import BUFFER, FROZEN, GRADIENT, INPUT, LABELS, PARAMETER, GraphRequest
from lowtide_core.learning.trainer.metrics import LOSSES, OUTPUTS, PREDICTED, TARGETS, scored_at_once
from lowtide_core.processes.watchdog import watched
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors

Named = dict[str, Tensor]
_MAX_INPUTS, _MAX_MEASURED = 1 << 27, 1 << 24  # values in one batch, and that a user's metric takes at once


@functools.lru_cache(maxsize=256)
def traced(config: TaskConfig, spec: ModelSpec, request: GraphRequest) -> bytes:
    """What a device asked for. Raises Untraceable, or Refused if no device of this run could need it."""
    with seeds.LOCK:
        model = clean_model(config, spec.shape, spec.classes)
        if model.device.type != "cpu":
            model = clean_model(
                replace(config, training=replace(config.training, device="cpu")), spec.shape, spec.classes
            )
        if any(parameter.dtype in HALF for parameter in model.module.parameters()):
            raise Untraceable("The model cannot be traced: it has weights in half precision, which NumPy lacks.")
        with exclusive(0), watched("Tracing the model", loading=True), without_shortcuts():
            tracer = _Tracer(model, config, request)
            return records.pack(tracer.dimensions) if request.kind == "dimensions" else pack(tracer.graph())


class _Tracer:
    def __init__(self, model: TorchModel, config: TaskConfig, request: GraphRequest) -> None:
        self._model, self._config, self._request, self._rng = model, config, request, np.random.default_rng(0)
        network = ModuleNetwork(model, config)
        self._loss = network.loss
        inputs = tuple(map(self._as_converted, model.feed.inputs))
        self.dimensions = replace(network.dimensions, inputs=inputs, ids=model.feed.ids)
        # Ids may count from 1, and a row of 0s may be all padding, so examples have 1 and 2 where the model has both.
        self._lowest_id = int(model.feed.ids and _has_id(model, 2))

    def graph(self) -> Graph:
        kind, dimensions = self._request.kind, self.dimensions
        if kind in ("initial", "frozen"):
            tensors = self._model.initial if kind == "initial" else _frozen(self._model.module)
            return checked({}, list(tensors.values()), [], {name: value for value, name in enumerate(tensors)})
        batch, outputs = dimensions.evaluation_batch, math.prod(dimensions.output_shape)
        most, function = {
            "forward": (max(batch, requests.VALUES_BATCH), self._forward),
            "features": (self._config.training.batch_size * self._config.head_only, self._features),
            "score": (batch * scored_at_once(batch * outputs), self._score),
            "metric": (_MAX_MEASURED // (1 if self._loss.task == "tokens" else outputs), self._metric),
            "head": (self._config.training.batch_size + 1, self._head),
            "q-step": (self._config.training.batch_size, self._q_step),
            "step": (self._config.training.batch_size + 1, self._step),
        }[kind]
        if kind not in ("score", "metric"):  # a batch may be set larger than any partition
            most = min(most, max(2, _MAX_INPUTS // dimensions.input_values))
        require(1 <= self._request.samples <= most, f"A {kind} graph is for 1 to {most} samples in this run.")
        return function()

    def _step(self) -> Graph:
        def step(outputs: Tensor, given: Named) -> tuple[Tensor, Named]:
            loss, labels = self._loss_of(given), given[LABELS]
            objective = loss.objective(outputs, labels)
            scorer = TorchScorer(loss, self._config.training_metrics)
            scored = step_losses(loss, labels, objective) or scorer.score(outputs.detach(), labels)
            return objective, scored | ({requests.OBJECTIVE: objective} if self._config.training.is_lbfgs else {})

        examples = self._labels(self._request.samples)
        self._try_loss()
        return self._through(self._model.module, step, examples, trains=True)

    def _q_step(self) -> Graph:
        def step(values: Tensor, given: Named) -> tuple[Tensor, Named]:
            losses = q_losses(values, given[requests.ACTIONS], given[requests.GOALS])
            return losses.mean(), {LOSSES: losses}

        count, dtype = self._request.samples, self._outputs(1).dtype
        actions, goals = self._rng.integers(self._model.classes, size=count), self._rng.random(count).astype(dtype)
        return self._through(self._model.module, step, {requests.ACTIONS: actions, requests.GOALS: goals}, trains=True)

    def _head(self) -> Graph:
        def step(activations: Tensor, given: Named) -> tuple[Tensor, Named]:
            return (activations * given[requests.REPLY]).sum(), {requests.ACTIVATIONS: activations}

        cuts = [cut for cut in find_cuts(self._model) if cut.number == self._request.cut and not cut.last]
        require(cuts, f"The model has no cut {self._request.cut}.")
        reply = self._rng.standard_normal((self._request.samples, *cuts[0].shape), np.float32)
        return self._through(halves(self._model.module, cuts[0].number)[0], step, {requests.REPLY: reply}, trains=True)

    def _forward(self) -> Graph:
        return self._through(self._model.module, lambda outputs, _: (outputs, {OUTPUTS: outputs}), {}, trains=False)

    def _features(self) -> Graph:
        with capturing_features(module := self._model.module) as captured:
            return self._through(module, lambda outputs, _: (outputs, {OUTPUTS: captured.pop()}), {}, trains=False)

    def _score(self) -> Graph:
        own, count = own_metrics(self._config), self._request.samples

        def score(given: Named) -> Named:
            return TorchScorer(self._loss_of(given), self._config.metrics, own).score(given[OUTPUTS], given[LABELS])

        self._try_loss()
        return trace(score, self._labels(count) | {OUTPUTS: self._outputs(count)}, self._users_functions())

    def _metric(self) -> Graph:
        own, request = own_metrics(self._config), self._request
        functions = [function for metric, function in own.items() if own_name(metric) == request.metric]
        require(functions, f"The run has no metric {request.metric[:80]!a} of its own.")
        tokens = self._loss.task == "tokens"
        count = 2 if tokens else request.samples
        given = _tensors(self._labels(count) | {OUTPUTS: self._outputs(count)})
        scored = TorchScorer(self._loss_of(given), self._config.metrics, own).score(given[OUTPUTS], given[LABELS])
        examples = {OUTPUTS: scored.get(OUTPUTS, scored[PREDICTED]).numpy(), TARGETS: scored[TARGETS].numpy()}
        examples = {name: np.resize(each, request.samples) if tokens else each for name, each in examples.items()}

        def measure(given: Named) -> Named:
            return {requests.VALUE: torch.as_tensor(functions[0](given[OUTPUTS], given[TARGETS]))}

        measure(_tensors(examples))  # as in `_try_loss`
        return trace(measure, examples, [functions[0].function])

    def _through(
        self, module: nn.Module, finish: Callable[[Tensor, Named], tuple[Tensor, Named]], more: Tensors, *, trains: bool
    ) -> Graph:
        """`finish` takes the module's outputs and the graph's inputs, and gives the objective and further outputs."""
        part, initial, frozen = TorchModule(module.train(trains)), self._model.initial, _frozen(module)
        buffers = {name: buffer.dtype for name, buffer in part.buffers().items()}

        def function(given: Named) -> Named:
            weights = {name: given[f"{PARAMETER}/{name}"].requires_grad_(trains) for name in part.parameters}
            state = weights | {name: given[f"{FROZEN}/{name}"] for name in frozen}
            state |= {name: given[f"{BUFFER}/{name}"].to(dtype, copy=True) for name, dtype in buffers.items()}
            fed = self._model.feed.arranged(
                {each.name: given[f"{INPUT}/{each.name}"].clone() for each in self.dimensions.inputs}
            )
            with torch.set_grad_enabled(trains):
                outputs = logits_of(torch.func.functional_call(module, state, *positional_and_named(fed)))
                is_whole = module is self._model.module
                objective, found = finish(self._model.with_batch_axis(outputs) if is_whole else outputs, given)
                if weights and objective.requires_grad:
                    gradients = torch.autograd.grad(objective, list(weights.values()), allow_unused=True)
                    found |= {f"{GRADIENT}/{n}": g for n, g in zip(weights, gradients, strict=True) if g is not None}
            for name in buffers if trains else ():
                found[f"{BUFFER}/{name}"] = state[name].to(given[f"{BUFFER}/{name}"].dtype)
            return {name: tensor.detach() for name, tensor in found.items()}

        groups = {PARAMETER: {name: initial[name] for name in part.parameters}, FROZEN: frozen}
        groups |= {BUFFER: {name: initial[name] for name in buffers}, INPUT: self._inputs(self._request.samples)}
        return trace(function, join_groups(groups) | more, [self._model.module, *self._users_functions()])

    def _users_functions(self) -> list[object]:
        return [self._loss.own.function] if self._loss.own else []

    def _try_loss(self) -> None:
        """A user's function finds out in its first call which shapes it takes."""
        given = _tensors(self._labels(2) | {OUTPUTS: self._outputs(2)})
        self._loss_of(given).objective(given[OUTPUTS], given[LABELS])

    def _loss_of(self, given: Named) -> Loss:
        return replace(self._loss, scale=(given[requests.MEAN], given[requests.STD]) if self._request.scaled else None)

    def _as_converted(self, each: Input) -> Input:
        """Without `data.inputs`, a lone array may hold floats beside its ids, unless the model fails on floats."""
        feed = self._model.feed
        is_whole = feed.needs_ids and not self._config.data.inputs
        return replace(each, dtype=feed.type_of(each, np.dtype("int64" if is_whole else each.dtype)))

    def _inputs(self, count: int) -> Tensors:
        """Named whole numbers are 1, which serves as a token, a mask and a length."""

        def example(each: Input) -> NDArray[Any]:
            shape = (count, *each.shape)
            if each.name or not self.dimensions.ids:
                return self._rng.random(shape) if "float" in each.dtype else np.ones(shape)
            # The check varies floats by a fifth, and `long()` must still give the same two ids.
            return self._lowest_id + self._rng.integers(2, size=shape) + 0.4 * ("float" in each.dtype)

        return {each.name: example(each).astype(each.dtype) for each in self.dimensions.inputs}

    @torch.no_grad()
    def _outputs(self, count: int) -> NDArray[Any]:
        """They stay below 1, as some losses need."""
        self._model.module.eval()
        dtype = self._model.scores(self._model.feed.blank(2)).numpy().dtype
        return self._rng.uniform(0.1, 0.8, (count, *self._model.output_shape)).astype(dtype)

    def _labels(self, count: int) -> Tensors:
        model, task = self._model, self._loss.task
        if task != "regression":
            return {LABELS: self._rng.integers(model.classes, size=(count, *model.output_shape[: task == "tokens"]))}
        scale = self._config.data.target_scale
        statistics = {requests.MEAN: np.zeros(model.classes), requests.STD: np.ones(model.classes)}
        if scale is not None:
            statistics = {requests.MEAN: np.array(scale.mean, float), requests.STD: np.array(scale.std, float)}
        labels = {LABELS: self._rng.uniform(0.1, 0.8, (count, model.classes)).astype(np.float32)}
        return labels | statistics if self._request.scaled else labels


@torch.no_grad()
def _has_id(model: TorchModel, id: int) -> bool:
    model.module.eval()
    try:
        model.scores(model.feed.blank(2, id))
    except Exception:  # a user's model may fail in any way
        return False
    return True


def _frozen(module: nn.Module) -> Tensors:
    return {name: each.detach().numpy() for name, each in module.named_parameters() if not each.requires_grad}


def _tensors(arrays: Tensors) -> Named:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
