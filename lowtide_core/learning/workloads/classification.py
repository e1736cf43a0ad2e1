import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lowtide_core import seeds
from lowtide_core.accounting.cost import WorkSize
from lowtide_core.data import partitions, schema
from lowtide_core.data.datasets import DataUnavailable, Examples, input_scale
from lowtide_core.data.partitions import Partitions
from lowtide_core.errors import Refused, require
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.settings import TaskConfig, Training
from lowtide_core.learning.split.cut import Cut, DeviceHalf, ServerHalf, Splittable
from lowtide_core.learning.workloads._torch import TorchWorkload, spec_of
from lowtide_core.learning.workloads.base import FINAL_LOSS, PoolsData, SendsPartitions
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.protocol.arrays import Tensors, pack_arrays, unpack_arrays
from lowtide_core.protocol.records import Blob, Malformed
from lowtide_core.runtime.policy import RunPolicy

_DIGEST_LENGTH = 16
_LOCAL_TEST_SAMPLES = 500


@dataclass(frozen=True)
class Classification(TorchWorkload, SendsPartitions, PoolsData, Splittable):
    """Trains a classifier with cross-entropy, on a data set that is partitioned or on each device's own files."""

    received: tuple[Examples, ...] = ()  # the device's partition in each stage, if it came over the network

    @classmethod
    def build(cls, config: TaskConfig, policy: RunPolicy) -> Self:
        if not config.data.is_built_in or config.data.dir:
            partitions.forget()
        as_images, simulated = config.model.name in MODELS.built_in(), not policy.real_devices
        data = schema.infer_schema(config.data, config.devices, needs_device_files=simulated, as_images=as_images)
        parts = Partitions(data, config.devices, config.seed)
        info, samples = parts.info(load=policy.trains), parts.partition_size(load=policy.trains)
        if data.partition == "local":  # so that a file that does not fit is refused now
            for index in range(config.devices if simulated else 0):
                parts.own_size(index)
            for stage in range(len(data.datasets)):
                parts.held_out("test", data.first_round(stage))
        else:  # a dry run loads nothing, and sends a stand-in of the same length
            config = replace(config, data_digest=_digest(parts) if policy.trains else "0" * _DIGEST_LENGTH)
        return cls(replace(config, data=data), spec_of(config, info.shape, info.classes, samples, policy))

    @property
    def partitions(self) -> Partitions:
        return Partitions(self.config.data, self.config.devices, self.config.seed, self.config.own_files)

    @property
    def chance_loss(self) -> float:
        return math.log(self.spec.classes)

    def why_no_steps(self) -> str:
        return self.config.training.why_no_steps()

    def data_sha256(self) -> str | None:
        return self.partitions.sha256()

    def work_size(self, samples: int) -> WorkSize:
        size, data = super().work_size(samples), self.config.data
        if data.partition == "local" and data.held_out:  # one forward pass over them comes with each training
            return replace(size, forward_passes=data.held_out / (1 - data.held_out))
        return size

    def prepare(self, device_index: int) -> int:
        if self.config.own_files and self.config.model.name not in MODELS.built_in():
            self.warm_up()
        if self.config.own_files and not self.received:
            partitions.forget()
            if self.config.data.partition != "local":
                self._check_copy()
        return len(self.examples(self.context(0, device_index)))

    def examples(self, context: Context) -> Examples:
        """Every round trains on as many, so that it costs the same. From a larger partition they are drawn afresh."""
        assert context.device is not None
        own = self._partition(context.device, context.round)
        size = self.spec.samples or self.partitions.own_size(context.device)
        return own if len(own) <= size else own[context.stream("draw").choice(len(own), size, replace=False)]

    def train(self, model: Tensors, context: Context) -> Update:
        update = self._fit(model, self.examples(context), self.config.training, context)
        if self.config.data.partition != "local" or not self.config.data.held_out:
            return update
        # With no test set, a device scores the model that it received on examples that it holds out.
        held_out = self._score(model, self.partitions.own_held_out(context.device or 0, context.round), context)
        return replace(update, metrics=held_out | {name: update.metrics[name] for name in ("utility", FINAL_LOSS)})

    def probe(self, model: Tensors, context: Context) -> Metrics:
        return self._score(model, self.examples(context), context)

    def evaluate(self, model: Tensors, context: Context) -> Metrics:
        return {} if self.received else self._score(model, self.partitions.held_out("test", context.round), context)

    def validate(self, model: Tensors, context: Context) -> Metrics:
        examples = None if self.received else self.partitions.held_out("validation", context.round)
        return self._score(model, examples, context)

    def evaluate_locally(self, model: Tensors, context: Context) -> Metrics:
        """On the device's own held-out examples, or else on test examples in the shares of its own labels."""
        assert context.device is not None
        if self.received:
            return {}
        examples = self.partitions.own_held_out(context.device, context.round)
        if not examples and (test := self.partitions.held_out("test", context.round)):
            rng = seeds.stream(context.seed, "local test set", 0, context.device)  # the same in every round
            examples = test[_rows_like(self._partition(context.device, context.round).labels, test.labels, rng)]
        return self._score(model, examples, context)

    def export_partition(self, device_index: int) -> Blob:
        data = self.config.data
        require(data.partition != "local", "Each device brings its own data, so the coordinator has none to send.")
        stages = [self._partition(device_index, data.first_round(stage)) for stage in range(len(data.datasets))]
        return pack_arrays({_key(name, at): a for at, part in enumerate(stages) for name, a in vars(part).items()})

    def with_partition(self, partition: Blob) -> Self:
        arrays = unpack_arrays(partition)
        return replace(self, received=tuple(self._checked(arrays, at) for at in range(len(self.config.data.datasets))))

    def uploads_data_in(self, round: int) -> bool:
        return round == self.config.data.first_round(self.config.data.stage_of(round))

    def export_data(self, context: Context) -> Blob:
        return pack_arrays(vars(self._partition(context.device or 0, context.round)))

    def data_bytes(self, round: int, device_index: int) -> int:
        return self.partitions.partition_bytes(device_index, round)

    def check_data(self, upload: Blob) -> Examples:
        return self._checked(unpack_arrays(upload), 0)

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

        with seeds.LOCK:
            return find_cuts(self.torch_model(), format_1=self.spec.step is None)

    def open_head(self, cut: Cut, head: Tensors, context: Context) -> DeviceHalf:
        from lowtide_core.learning.backends.torch.split.halves import Head

        with seeds.LOCK:
            return Head(self.torch_model(), self.config.training, cut, head, context, self.examples(context))

    def open_tail(self, cut: Cut, tail: Tensors, context: Context) -> ServerHalf:
        from lowtide_core.learning.backends.torch.split.halves import Tail

        with seeds.LOCK:
            return Tail(self.torch_model(), self.config.training, cut, tail, context)

    def _partition(self, device_index: int, round: int) -> Examples:
        if self.received:
            return self.received[self.config.data.stage_of(round)]
        return self.partitions.partition(device_index, round)

    def _check_copy(self) -> None:
        """MNIST and Fashion-MNIST have the same file names and sizes, so only the content tells them apart."""
        try:
            same = _digest(self.partitions) == self.config.data_digest
        except Refused as error:
            raise DataUnavailable(str(error)) from error
        if not same:
            raise DataUnavailable("This device's copy of the data set differs from the coordinator's.")

    def _fit(self, model: Tensors, examples: Examples, training: Training, context: Context) -> Update:
        from lowtide_core.learning.backends.torch import trainer

        with self._loaded(model, context.round, context.device) as loaded:
            metrics = trainer.train(loaded, examples, training, context.stream("batches"), context.round, context.steps)
            return Update(loaded.tensors(), len(examples), metrics)

    def _score(self, model: Tensors, examples: Examples | None, context: Context) -> Metrics:
        from lowtide_core.learning.backends.torch import trainer

        if not examples:
            return {}
        with self._loaded(model, context.round, context.device or 0) as loaded:
            return trainer.evaluate(loaded, examples)

    def _checked(self, arrays: Tensors, stage: int) -> Examples:
        inputs, labels = arrays.get(_key("inputs", stage)), arrays.get(_key("labels", stage))
        if inputs is None or labels is None or labels.ndim != 1 or labels.dtype != np.int64 or not len(labels):
            raise Malformed("the data has no inputs and labels")
        if inputs.shape != (len(labels), *self.spec.shape) or inputs.dtype not in (np.uint8, np.float32):
            raise Malformed("the data's inputs have the wrong shape or type")
        if inputs.dtype != np.uint8 and not np.isfinite(inputs).all():
            raise Malformed("the data's inputs are not finite")
        if not 0 <= labels.min() <= labels.max() < self.spec.classes:
            raise Malformed("the data has labels that the model does not know")
        return Examples(inputs, labels.copy())


def _rows_like(own: NDArray[Any], labels: NDArray[Any], rng: np.random.Generator) -> NDArray[np.intp]:
    """Distinct rows of `labels`, in which the classes have the shares that they have in `own`."""
    if own.ndim > 1:  # there are no classes
        return rng.permutation(len(labels))[:_LOCAL_TEST_SAMPLES]
    classes, counts = np.unique(own[np.isin(own, labels)], return_counts=True)
    rows = [np.flatnonzero(labels == label) for label in classes]
    scale = min([_LOCAL_TEST_SAMPLES / len(own), *(len(r) / count for r, count in zip(rows, counts, strict=True))])
    drawn = [rng.permutation(r)[: round(scale * count)] for r, count in zip(rows, counts, strict=True)]
    return np.concatenate([np.zeros(0, np.intp), *drawn])


def _digest(parts: Partitions) -> str:
    return str(parts.sha256())[:_DIGEST_LENGTH]


def _key(name: str, stage: int) -> str:
    return f"{name}-{stage}" if stage else name


WORKLOAD = Classification
