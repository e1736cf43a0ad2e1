"""Stand-ins for `--no-train`: every step is scheduled and counted, and none is computed.

The model has no tensors, and payloads have only their true size. The rest of the engine cannot tell.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from lowtide_core.accounting.cost import WorkSize
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.learning.split.cut import Cut, DeviceHalf, ServerHalf, Splittable
from lowtide_core.learning.trainer.batching import batch_sizes
from lowtide_core.learning.workloads.base import CollectsData, PoolsData, ResolvedWorkload
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.records import Blob, SizeOnlyPayload

T = TypeVar("T")


class SizeOnlyCodec(UpdateCodec):
    """Packs an empty model into a payload of the real model's size."""

    def pack_model(self, model: Tensors, round: int, device_index: int = 0) -> Blob:
        return SizeOnlyPayload(self.model_bytes)

    def unpack_model(self, blob: Blob) -> Tensors:
        return {}

    def pack_update(
        self, trained: Tensors, received: Tensors, residual: Tensors, round: int, device_index: int
    ) -> tuple[Blob, Tensors]:
        return SizeOnlyPayload(self.update_bytes), {}

    def unpack_update(self, blob: Blob, received: Tensors) -> Tensors:
        return {}


class DryWorkload(ResolvedWorkload, CollectsData, PoolsData, Splittable):
    """Has the sizes and the optional interfaces of a real workload, and does none of its work."""

    def __init__(self, real: ResolvedWorkload) -> None:
        self._real, self.config, self.spec = real, real.config, real.spec

    def optional(self, interface: type[T]) -> T | None:
        return self._real.optional(interface) and super().optional(interface)

    def initial(self, context: Context) -> Tensors:
        return {}

    def train(self, model: Tensors, context: Context) -> Update:
        return Update(model, self.prepare(context.device or 0))

    def prepare(self, device_index: int) -> int:
        return self.spec.samples or self._real.prepare(device_index)

    def work_size(self, samples: int) -> WorkSize:
        return self._real.work_size(samples)

    def blank_extras(self) -> Tensors:
        return self._real.blank_extras()

    def collection_size(self, samples: int) -> WorkSize:
        return self._real.provide(CollectsData).collection_size(samples)

    def collect(self, model: Tensors, context: Context) -> None: ...

    def uploads_data_in(self, round: int) -> bool:
        return self._real.provide(PoolsData).uploads_data_in(round)

    def export_data(self, context: Context) -> Blob:
        return SizeOnlyPayload(self.data_bytes(context.round, context.device or 0))

    def data_bytes(self, round: int, device_index: int) -> int:
        return self._real.provide(PoolsData).data_bytes(round, device_index)

    def check_data(self, upload: Blob) -> None: ...

    def data_scale(self, upload: Blob) -> float:
        return 0.0

    def train_pooled(self, model: Tensors, uploads: Iterable[Blob], context: Context) -> Update:
        sizes = [self.prepare(index) for index, _ in enumerate(uploads)]
        return Update(model, sum(sizes) // len(sizes))

    def cuts(self) -> tuple[Cut, ...]:
        return self._real.provide(Splittable).cuts()

    def open_head(self, cut: Cut, head: Tensors, context: Context) -> DeviceHalf:
        training = self.config.training
        has_statistics = any(buffer.is_float for buffer in self.spec.buffers)
        sizes = batch_sizes(self.prepare(context.device or 0), training.batch_size, has_statistics=has_statistics)
        return _DryHalf(cut, iter(sizes * training.epochs))

    def open_tail(self, cut: Cut, tail: Tensors, context: Context) -> ServerHalf:
        return _DryHalf(cut, iter(()))


@dataclass(frozen=True)
class _DryHalf:
    cut: Cut
    batch_sizes: Iterator[int]

    def advance(self, reply: Blob) -> Blob | None:
        return next((SizeOnlyPayload(self.cut.up_bytes(size)) for size in self.batch_sizes), None)

    def step(self, batch: Blob, samples: int) -> Blob:
        return SizeOnlyPayload(self.cut.down_bytes(samples))

    def metrics(self, samples: int) -> Metrics:
        return {}

    def tensors(self) -> Tensors:
        return {}
