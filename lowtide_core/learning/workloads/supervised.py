import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lowtide_core import hub, seeds
from lowtide_core.accounting.cost import WorkSize
from lowtide_core.data import partitions
from lowtide_core.data.datasets import Examples, input_scale
from lowtide_core.data.examples import LazyExamples
from lowtide_core.data.partitions import Partitions
from lowtide_core.errors import require
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.isolation import isolating
from lowtide_core.learning.settings import TaskConfig, Training, own_name
from lowtide_core.learning.split.cut import Cut, DeviceHalf, ServerHalf, Splittable
from lowtide_core.learning.traced.head import GraphHead
from lowtide_core.learning.traced.network import GraphNetwork
from lowtide_core.learning.traced.requests import GraphRequest, ModelUse
from lowtide_core.learning.trainer import loops
from lowtide_core.learning.trainer.batching import Dimensions
from lowtide_core.learning.trainer.metrics import PartialMetrics
from lowtide_core.learning.workloads._examples import ExampleSource
from lowtide_core.learning.workloads._graph_requests import for_scoring, for_training
from lowtide_core.learning.workloads._torch import TorchWorkload
from lowtide_core.learning.workloads.base import FINAL_LOSS, PoolsData, ScoresInParts, SendsPartitions
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.protocol.arrays import Tensors, pack_arrays, unpack_arrays
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.policy import RunPolicy

_USUAL_BATCH = 256  # the most that is traced before a device has told the size of its data
# Each part of an evaluation is sent the model, so it should compute far longer than that takes.
_PART_MACS, _MIN_VALUES, _MAX_PARTS = 2000, 200_000, 8  # the first is for each value of the model


@dataclass(frozen=True)
class Supervised(TorchWorkload, SendsPartitions, PoolsData, Splittable, ScoresInParts):
    """Supervised learning of classes, numbers or tokens, on a partitioned data set or on each device's own files."""

    received: tuple[Examples, ...] = ()  # the device's partition in each stage, if it came over the network

    @classmethod
    def build(cls, config: TaskConfig, policy: RunPolicy) -> Self:
        from lowtide_core.learning.workloads._task import resolve_task

        return cls(*resolve_task(config, policy))

    @property
    def partitions(self) -> Partitions:
        return self._source.partitions

    @property
    def warnings(self) -> tuple[str, ...]:
        from lowtide_core.learning.workloads._task import task_warnings

        return task_warnings(self.config)

    @property
    def chance_loss(self) -> float:
        return math.log(self.spec.classes) if self.config.loss == "cross-entropy" else math.inf

    def why_no_steps(self) -> str:
        return self.config.training.why_no_steps()

    def data_sha256(self) -> str | None:
        return self.partitions.sha256()

    def work_size(self, samples: int) -> WorkSize:
        size, data = super().work_size(samples), self.config.data
        size = replace(size, epochs=size.epochs * self.config.training.gradients_per_step)
        if data.partition == "local" and data.held_out:  # one forward pass over them comes with each training
            return replace(size, forward_passes=data.held_out / (1 - data.held_out))
        return size

    def prepare(self, device_index: int) -> int:
        if self.config.own_files and not self.received:
            partitions.forget()
            if self.config.data.partition != "local":
                self.partitions.check_copy(self.config.data_digest)
        return len(self.examples(self.context(0, device_index)))

    def examples(self, context: Context) -> Examples:
        return self._source.training_set(context)

    def train(self, model: Tensors, context: Context) -> Update:
        update = self._fit(model, self.examples(context), self.config.training, context)
        if not self._scores_in_training:
            return update
        # With no test set, a device scores the model that it received on examples that it holds out.
        held_out = self._score(model, self.partitions.own_held_out(context.device or 0, context.round), context)
        return replace(update, metrics=held_out | {name: update.metrics[name] for name in ("utility", FINAL_LOSS)})

    def probe(self, model: Tensors, context: Context) -> Metrics:
        return self._score(model, self.examples(context), context)

    def evaluate(self, model: Tensors, context: Context) -> Metrics:
        return self._score(model, self._source.held_out("test", context.round), context)

    def evaluation_parts(self, model: Tensors, context: Context) -> list[Callable[[], PartialMetrics | Metrics]]:
        """Users' code may draw random numbers or keep state from batch to batch, so it scores all in one go."""
        examples, name = self._source.held_out("test", context.round), self.config.model.name
        has_own_code = isinstance(examples, LazyExamples) or any(
            map(own_name, (self.config.loss, *self.config.metrics))
        )
        if not examples or has_own_code or not (name in MODELS.built_in() or hub.is_pretrained(name)):
            return [functools.partial(self.evaluate, model, context)]
        values = sum(tensor.size for tensor in model.values())
        count = min(_MAX_PARTS, math.ceil(len(examples) * self.spec.macs / (_PART_MACS * max(values, _MIN_VALUES))))
        return [functools.partial(self._score_part, model, context.round, index, count) for index in range(count)]

    def merge_parts(self, results: Sequence[Any], context: Context) -> Metrics:
        if not isinstance(results[0], PartialMetrics):
            return dict(results[0])
        examples = self._test_set(context.round)
        with seeds.LOCK, isolating(0):
            network = self._module_network(self.torch_model(), self._config_for(examples))
            return loops.merge_parts(network, results, len(examples))

    def validate(self, model: Tensors, context: Context) -> Metrics:
        return self._score(model, self._source.held_out("validation", context.round), context)

    def evaluate_locally(self, model: Tensors, context: Context) -> Metrics:
        return self._score(model, self._source.local_test_set(context), context)

    def first_graph(self, cuts: Sequence[Cut]) -> GraphRequest:
        size = min(self.config.training.batch_size, self.spec.samples or _USUAL_BATCH)
        if len(cuts) == 1 and not cuts[0].last:
            return GraphRequest("head", size, cuts[0].number)
        return GraphRequest("step", size, scaled=self.config.data.target_scale is not None)

    def needs_backend(self, use: ModelUse) -> bool:
        return use.trains or use.cut is not None

    def check_own_copy(self) -> None:
        super().check_own_copy()
        if any(map(own_name, (self.config.loss, *self.config.metrics))):
            from lowtide_core.learning.workloads._task import check_training

            check_training(self.config, self.spec, None)

    def export_partition(self, device_index: int) -> Blob:
        data = self.config.data
        require(data.partition != "local", "Each device brings its own data, so the coordinator has none to send.")
        stages = (self._source.to_wire(device_index, data.first_round(at), at) for at in range(len(data.datasets)))
        return pack_arrays({name: array for arrays in stages for name, array in arrays.items()})

    def with_partition(self, partition: Blob) -> Self:
        arrays, stages = unpack_arrays(partition), range(len(self.config.data.datasets))
        return replace(self, received=tuple(self._source.from_wire(arrays, stage) for stage in stages))

    def uploads_data_in(self, round: int) -> bool:
        return round == self.config.data.first_round(self.config.data.stage_of(round))

    def export_data(self, context: Context) -> Blob:
        return pack_arrays(self._source.to_wire(context.device or 0, context.round))

    def data_bytes(self, round: int, device_index: int) -> int:
        return self.partitions.partition_bytes(device_index, round)

    def check_data(self, upload: Blob) -> Examples:
        return self._source.from_wire(unpack_arrays(upload), 0)

    def data_scale(self, upload: Blob) -> float:
        return input_scale(self.check_data(upload).inputs)

    def train_pooled(self, model: Tensors, uploads: Iterable[Blob], context: Context) -> Update:
        """As many batches as one device's round has, drawn afresh from the whole pool (Savazzi et al.)."""
        parts = list(map(self.check_data, uploads))
        pool, training = Examples.joined(parts), self.config.training
        size = self.spec.samples or min(len(pool) // len(parts), self.config.data.samples_per_device or len(pool))
        drawn = pool[np.resize(context.stream("draw").permutation(len(pool)), training.epochs * size)]
        return replace(self._fit(model, drawn, replace(training, epochs=1), context), weight=size)

    def cuts(self) -> tuple[Cut, ...]:
        from lowtide_core.learning.backends.torch.split.cut_points import find_cuts

        require(
            not self.config.training.is_lbfgs, "L-BFGS needs the whole model, which neither half has. Use mode fa-d."
        )
        with seeds.LOCK:
            model, task = self.torch_model(), self.config.data.task
            label_values = (
                self.spec.classes if task == "regression" else model.output_shape[0] if task == "tokens" else 1
            )
            return find_cuts(model, label_values=label_values, format_1=self.spec.step is None)

    def open_head(self, cut: Cut, head: Tensors, context: Context) -> DeviceHalf:
        if self.graphs is not None:
            rng = np.random.default_rng(self._dropout_seed(context.round, context.device))
            network = GraphNetwork(self.graphs, self.config, cut.head_spec(self.spec), rng)
            network.load(head)
            return GraphHead(self.graphs, network, self.config.training, cut, context, self.examples(context))
        from lowtide_core.learning.backends.torch.split.halves import Head

        with seeds.LOCK:
            return Head(
                self._module_network(self.torch_model()),
                self.config.training,
                cut,
                head,
                context,
                self.examples(context),
            )

    def open_tail(self, cut: Cut, tail: Tensors, context: Context) -> ServerHalf:
        from lowtide_core.learning.backends.torch.split.halves import Tail

        with seeds.LOCK:
            return Tail(self._module_network(self.torch_model()), self.config.training, cut, tail, context)

    @property
    def _source(self) -> ExampleSource:
        return ExampleSource(self.config, self.spec, self.received)

    @property
    def _scores_in_training(self) -> bool:
        return self.config.data.partition == "local" and bool(self.config.data.held_out)

    def _programs(self, dimensions: Dimensions, use: ModelUse, device_index: int) -> Iterator[GraphRequest]:
        data = self.config.data
        for round in map(data.first_round, reversed(range(len(data.datasets)))):  # the first stays cached
            own = self.examples(context := self.context(round, device_index))
            yield from for_training(own, self._config_for(own), dimensions, use)
            scored = [self._source.held_out(split, round) for split in ("test", "validation") if use.evaluates]
            scored += [own] * use.probes
            if use.evaluates_locally or (use.trains and self._scores_in_training):
                scored.append(self._source.local_test_set(context))
            for examples in filter(None, scored):
                yield from for_scoring(examples, self._config_for(examples), dimensions)

    def _fit(self, model: Tensors, examples: Examples, training: Training, context: Context) -> Update:
        with self._network(model, context.round, context.device, self._config_for(examples)) as network:
            metrics = loops.train(network, examples, training, context)
            return Update(network.tensors(), len(examples), metrics)

    def _score(self, model: Tensors, examples: Examples | None, context: Context) -> Metrics:
        if not examples:
            return {}
        with self._network(model, context.round, context.device or 0, self._config_for(examples)) as network:
            return loops.evaluate(network, examples)

    def _score_part(self, model: Tensors, round: int, index: int, parts: int) -> PartialMetrics:
        examples = self._test_set(round)
        with self._network(model, round, 0, self._config_for(examples)) as network:
            return loops.evaluate_part(network, examples, index, parts)

    def _test_set(self, round: int) -> Examples:
        examples = self._source.held_out("test", round)
        assert examples is not None
        return examples

    def _config_for(self, examples: Examples) -> TaskConfig:
        """Where the coordinator has no tables, each device standardises its targets by statistics of its own."""
        if examples.target_scale is None:
            return self.config
        return replace(self.config, data=replace(self.config.data, target_scale=examples.target_scale))


WORKLOAD = Supervised
