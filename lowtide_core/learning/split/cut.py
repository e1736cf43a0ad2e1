"""Where a model is cut, what crosses the cut, and what each side does."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Protocol

from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.workloads.interface import Context, Metrics
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.records import Blob


@dataclass(frozen=True)
class Cut:
    """A place between two blocks of a model. The blocks before it are the device's head, the rest the server's tail."""

    number: int  # of the head's last block, from 1
    share: float  # of a training step's multiply-accumulates, forward and backward, that the head does
    parameters: int  # how many of the model's parameter tensors the head holds; they come first
    buffers: int  # likewise
    shape: tuple[int, ...] = ()  # of one sample's activations
    channels_last: bool = False  # how they lie in memory, which decides the values that dropout hits
    last: bool = False  # the head is the whole model, and nothing crosses
    raw: bool = False  # the head has no weights, so it would send the data itself; no policy chooses it
    generator_bytes: int = 0  # where both halves draw random numbers, the generator goes to and fro
    label_values: int = 1  # for each sample: a regression's targets, or a sequence's labels

    @property
    def sample_bytes(self) -> int:
        return 4 * (math.prod(self.shape) + self.label_values)

    def up_bytes(self, samples: int) -> int:
        """One batch's activations and labels."""
        return 0 if self.last else samples * self.sample_bytes + self.generator_bytes

    def down_bytes(self, samples: int) -> int:
        """One batch's gradients. A head with nothing to train needs none."""
        gradients = samples * math.prod(self.shape) if self.parameters else 0
        return 0 if self.last else 4 * gradients + self.generator_bytes

    def head_spec(self, whole: ModelSpec) -> ModelSpec:
        return replace(whole, parameters=whole.parameters[: self.parameters], buffers=whole.buffers[: self.buffers])

    def divide(self, model: Tensors, whole: ModelSpec) -> tuple[Tensors, Tensors]:
        """The head's tensors and the tail's."""
        head = self.head_spec(whole)
        names = {tensor.name for tensor in (*head.parameters, *head.buffers)}
        return {n: t for n, t in model.items() if n in names}, {n: t for n, t in model.items() if n not in names}

    def codec(self, whole: UpdateCodec) -> UpdateCodec:
        """Packs heads and their updates, with the run's compression."""
        return replace(whole, spec=self.head_spec(whole.spec))


class DeviceHalf(Protocol):
    """The head during one training."""

    def advance(self, reply: Blob) -> Blob | None:
        """Finishes the step that `reply` answers, if one is open, and gives the next batch, if there is one."""

    def tensors(self) -> Tensors: ...


class ServerHalf(Protocol):
    """The tail during one device's training."""

    def step(self, batch: Blob, samples: int) -> Blob:
        """Trains on a batch's activations, and returns their gradients. Raises Malformed."""

    def metrics(self, samples: int) -> Metrics: ...

    def tensors(self) -> Tensors: ...


class Splittable(ABC):
    """The optional interface of a workload whose model can be trained in two halves."""

    @abstractmethod
    def cuts(self) -> tuple[Cut, ...]:
        """In order. Raises Refused if the model has none."""

    @abstractmethod
    def open_head(self, cut: Cut, head: Tensors, context: Context) -> DeviceHalf: ...

    @abstractmethod
    def open_tail(self, cut: Cut, tail: Tensors, context: Context) -> ServerHalf:
        """`context` is that of the device whose half it is."""
