"""Graphs as the training loops use them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.examples import Input, Inputs
from lowtide_core.errors import require
from lowtide_core.learning.backends.numpy.arrays import NumpyOps
from lowtide_core.learning.graph import Program
from lowtide_core.learning.settings import TaskConfig, Training, own_name
from lowtide_core.learning.tensors import ModelSpec, join_groups
from lowtide_core.learning.traced import requests
from lowtide_core.learning.traced.graphs import Graphs
from lowtide_core.learning.traced.requests import BUFFER, FROZEN, GRADIENT, INPUT, LABELS, PARAMETER, GraphRequest
from lowtide_core.learning.trainer.arrays import Gradients
from lowtide_core.learning.trainer.batching import converted
from lowtide_core.learning.trainer.metrics import LOSSES, OUTPUTS, TARGETS, RunningMetrics
from lowtide_core.learning.trainer.network import Network, QStep, Step
from lowtide_core.learning.trainer.optimizer import LocalOptimizer
from lowtide_core.learning.workloads.interface import Context
from lowtide_core.protocol.arrays import Tensors


class GraphNetwork(Network):
    """A model, or its head, whose weights are NumPy arrays on either back end. Dropout draws from `rng`."""

    def __init__(self, graphs: Graphs, config: TaskConfig, spec: ModelSpec, rng: np.random.Generator) -> None:
        self._graphs, self._config, self._spec, self.rng = graphs, config, spec, rng
        self.ops, self.dimensions = _ops(graphs), graphs.dimensions
        self._parameters = {each.name: np.empty(each.shape, each.dtype) for each in spec.parameters}
        self._state = join_groups({PARAMETER: self._parameters})  # every input but the batch
        if spec.frozen_bytes:
            self._state |= join_groups({FROZEN: graphs.tensors(GraphRequest("frozen"))})
        if scale := config.data.target_scale:
            self._state |= {requests.MEAN: np.array(scale.mean, float), requests.STD: np.array(scale.std, float)}
        self._scaled = scale is not None
        self._programs: dict[GraphRequest, Program] = {}

    def load(self, tensors: Tensors) -> None:
        for name, parameter in self._parameters.items():
            parameter[...] = tensors[name]
        self._state |= {
            f"{BUFFER}/{each.name}": np.array(tensors[each.name], each.dtype) for each in self._spec.buffers
        }

    def tensors(self) -> Tensors:
        buffers = {each.name: self._state[f"{BUFFER}/{each.name}"] for each in self._spec.buffers}
        return {name: tensor.copy() for name, tensor in (self._parameters | buffers).items()}

    def feed(self, inputs: Inputs, starts: list[int]) -> Sequence[Tensors]:
        named, taken = inputs if isinstance(inputs, dict) else {"": inputs}, self.dimensions.inputs
        columns = [self.ops.split(self._converted(named[each.name], each), starts) for each in taken]
        names = [f"{INPUT}/{each.name}" for each in taken]
        return [dict(zip(names, batch, strict=True)) for batch in zip(*columns, strict=True)]

    def predict(self, inputs: Inputs) -> NDArray[Any]:
        (fed,) = self.feed(inputs, [])
        return self._call(GraphRequest("forward", len(next(iter(fed.values())))), fed)[OUTPUTS]

    def features(self, inputs: Inputs) -> NDArray[Any]:
        (fed,) = self.feed(inputs, [])
        return self._call(GraphRequest("features", len(next(iter(fed.values())))), fed)[OUTPUTS].copy()

    def values(self, observations: NDArray[Any]) -> NDArray[Any]:
        """The last batch is filled up with repeats, so that two graphs serve any number."""
        count = len(observations)
        size = requests.VALUES_BATCH if count > 1 else 1
        batches = (observations[np.arange(start, start + size) % count] for start in range(0, count, size))
        return np.concatenate(list(map(self.predict, batches)))[:count, : self._spec.classes]

    def running_metrics(self, *, training: bool) -> RunningMetrics:
        config = self._config
        chosen = config.training_metrics if training else config.metrics
        return RunningMetrics(self.ops, self, config.data.task or "classification", chosen)

    def score(self, outputs: NDArray[Any], labels: NDArray[Any]) -> Tensors:
        return self._call(GraphRequest("score", len(labels), scaled=self._scaled), {OUTPUTS: outputs, LABELS: labels})

    def measure(self, metric: str, outputs: NDArray[Any], targets: NDArray[Any]) -> float:
        if not self._config.own_files:  # a simulated device has the coordinator's code, which need not trace
            from lowtide_core.learning.backends.torch.training.scoring import measure, own_metrics

            return measure(metric, own_metrics(self._config)[metric], outputs, targets)
        request = GraphRequest("metric", len(targets), scaled=self._scaled, metric=own_name(metric))
        return float(self._call(request, {OUTPUTS: outputs, TARGETS: targets})[requests.VALUE].item())

    @contextlib.contextmanager
    def stepping(self, training: Training, context: Context, running: RunningMetrics) -> Iterator[Step]:
        optimizer = self.optimizer(training, context)

        def step(inputs: Tensors, labels: NDArray[Any]) -> None:
            request = GraphRequest("step", len(labels), scaled=self._scaled)
            running.add_scored(self._minimize(optimizer, request, inputs | {LABELS: labels}))

        yield step

    def q_step(self, training: Training, context: Context) -> QStep:
        optimizer = self.optimizer(training, context)

        def step(observations: Tensors, actions: NDArray[Any], goals: NDArray[Any]) -> NDArray[Any]:
            batch = observations | {requests.ACTIONS: actions, requests.GOALS: goals}
            return self._minimize(optimizer, GraphRequest("q-step", len(actions)), batch)[LOSSES]

        return step

    def optimizer(self, training: Training, context: Context) -> LocalOptimizer:
        return LocalOptimizer(self.ops, self._parameters, training, context.round, context.steps)

    def with_state(self, batch: Tensors) -> Tensors:
        return self._state | batch

    def take_changes(self, outputs: Tensors) -> Gradients:
        """Takes the buffers' new values, and removes the gradients from the outputs."""
        if self._spec.buffers:
            self._state |= {name: value for name, value in outputs.items() if name.startswith(f"{BUFFER}/")}
        return [outputs.pop(f"{GRADIENT}/{name}", None) for name in self._parameters]

    def _converted(self, stored: NDArray[Any], taken: Input) -> NDArray[Any]:
        """A graph takes one type, which this device's data may not have. No id or fraction is rounded to fit it."""
        is_float = stored.dtype.kind == "f"
        if "float" in taken.dtype and (is_float or not self.dimensions.ids):
            scaled: NDArray[Any] = converted(self.ops, stored, taken.dtype)
            return scaled
        values = stored.astype(taken.dtype)
        require(
            stored.dtype == values.dtype or np.array_equal(values, stored),
            f"The run's model takes {taken.name or 'its input'} as {taken.dtype}, which would change this device's "
            f"{stored.dtype} values. Store the data in one type everywhere, or set its dtype in data.inputs.",
        )
        return values

    def _call(self, request: GraphRequest, batch: Tensors) -> Tensors:
        if (program := self._programs.get(request)) is None:
            program = self._programs[request] = self._graphs.programs(request)[0]
        return program(self.with_state(batch), self.rng)

    def _minimize(self, optimizer: LocalOptimizer, request: GraphRequest, batch: Tensors) -> Tensors:
        """One step, and the outputs from before it."""
        calls: list[Tensors] = []

        def differentiate() -> tuple[Any, Gradients]:
            calls.append(self._call(request, batch))
            return calls[-1].get(requests.OBJECTIVE), self.take_changes(calls[-1])

        optimizer.minimize(differentiate)
        return calls[0]


def _ops(graphs: Graphs) -> NumpyOps:
    if graphs.backend == "numpy":
        return NumpyOps()
    from lowtide_core.learning.backends.torch.arrays import NumpyOpsWithTorchOptim

    return NumpyOpsWithTorchOptim()
