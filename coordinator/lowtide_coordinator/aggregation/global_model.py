"""The parameter server's model. Every method is slow, and is called through `compute`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import safetensors.numpy

from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.learning.algorithms.base import AggregationContext, Algorithm
from lowtide_core.learning.outliers import MeasuredUpdate, Norms, Screen
from lowtide_core.learning.tensors import is_finite, join_groups, split_groups
from lowtide_core.learning.workloads.base import FINAL_LOSS, Metrics, Update, Workload
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.runtime.blob_store import BlobStore
from lowtide_core.runtime.payload import Payload


def checkpoint_key(round: int) -> str:
    """Where the model and the algorithm's state lie in the blob store, as they are when `round` opens."""
    return f"checkpoint-{round}.safetensors"


def pack_checkpoint(model: Tensors, state: Tensors, screen: Screen | None = None) -> bytes:
    packed = {"packed": np.frombuffer(records.pack(screen), np.uint8)} if screen else {}
    groups = join_groups({"model": model, "state": state, "screen": packed})
    return safetensors.numpy.save({name: np.asarray(tensor, order="C") for name, tensor in groups.items()})


@dataclass(frozen=True, eq=False)
class ModelVersion:
    """The global model as it was published in one round."""

    round: int
    payload: Payload
    tensors: Tensors  # as devices unpack them from the payload


@dataclass(frozen=True)
class StoredUpdates:
    """Updates that are read from the blob store at each pass over them, so that one is in memory at a time."""

    readers: Sequence[Callable[[], Update]]

    def __iter__(self) -> Iterator[Update]:
        return (read() for read in self.readers)


class GlobalModel:
    """The latest model, with the state of the algorithm that advances it, and of the screen before that."""

    def __init__(
        self,
        workload: Workload,
        codec: UpdateCodec,
        algorithm: Algorithm,
        blobs: BlobStore,
        round: int,
        *,
        screens: bool = True,
    ) -> None:
        self._screen, self._screens = Screen(), screens and workload.config.devices > 1
        self._workload, self._codec, self._algorithm, self._blobs = workload, codec, algorithm, blobs
        self._model, self._state = workload.initial(workload.context()), Tensors()
        if round > 0:
            stored = split_groups(safetensors.numpy.load(cast(bytes, blobs.get(checkpoint_key(round)))))
            self._model, self._state = {name: stored["model"][name] for name in self._model}, stored["state"]
            if stored["screen"]:
                self._screen = records.unpack(stored["screen"]["packed"].tobytes(), Screen)
        self._published: ModelVersion | None = None

    @property
    def output(self) -> Tensors:
        """The model that is evaluated, and saved for the user."""
        return self._algorithm.output(self._model, self._state)

    def publish(self, round: int) -> ModelVersion:
        if self._published is None or self._published.round != round:
            blob = self._codec.pack_model(self._model, round)
            self._published = ModelVersion(round, Payload.of(blob), self._codec.unpack_model(blob))
        return self._published

    @property
    def left_out(self) -> tuple[int, ...]:
        """The devices whose latest update was left out."""
        return self._screen.left_out

    def screen(self, updates: Iterable[MeasuredUpdate]) -> dict[int, str]:
        """The devices whose updates are far from the others, and how. Once a round, since it remembers them."""
        if not self._screens:
            return {}
        spec, data = self._workload.spec, self._workload.config.data
        most_samples = spec.samples or data.samples_per_device or math.inf
        norm = Norms.of_model(self._model, spec).parameters
        return self._screen.judge(list(updates), norm, most_samples, self._workload.chance_loss)

    def aggregate(self, readers: Mapping[int, Callable[[], Update]], base: ModelVersion) -> dict[int, str]:
        """Merges the devices' updates, but for those that `screen` finds, which it returns."""
        config, spec, state = self._workload.config, self._workload.spec, dict(self._state)

        def measure(index: int, update: Update) -> MeasuredUpdate:
            norms = Norms.of_update(update.tensors, base.tensors, spec)
            return MeasuredUpdate(index, round(update.weight), norms, update.metrics.get(FINAL_LOSS, 0.0))

        left_out = self.screen(measure(index, read()) for index, read in readers.items())
        updates = StoredUpdates([read for index, read in readers.items() if index not in left_out])
        context = AggregationContext(config.seed, config.devices, base.round, state=state, spec=spec, sent=base.tensors)
        if updates.readers and is_finite(model := self._algorithm.aggregate(self._model, updates, context)):
            self._model, self._state = {name: model[name] for name in self._model}, state  # always in one order
        return left_out

    def replace(self, model: Tensors) -> None:
        self._model, self._state = model, {}

    def evaluate(self, round: int) -> tuple[Metrics, Metrics]:
        """On the test set, and on the validation set."""
        model, context = self.output, self._workload.context(round)
        return self._workload.evaluate(model, context), self._workload.validate(model, context)

    def save(self, next_round: int) -> None:
        checkpoint = pack_checkpoint(self._model, self._state, self._screen)
        self._blobs.put(checkpoint_key(next_round), checkpoint, durable=True)
