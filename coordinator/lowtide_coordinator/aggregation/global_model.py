"""The global model. Methods that read or write its tensors are slow, so call those through `compute`."""

import copy
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import TypeVar, cast

import numpy as np
import safetensors.numpy

from lowtide_coordinator.aggregation.optimizer import ServerOptimizer
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_core.errors import Failed, Refused
from lowtide_core.learning.algorithms.support import StoredUpdates
from lowtide_core.learning.outliers import UNBOUNDED_SLACK, MeasuredUpdate, Norms, OutlierFilter
from lowtide_core.learning.tensors import is_finite, join_groups, split_groups
from lowtide_core.learning.workloads.base import FINAL_LOSS, TOTAL_STEP_SIZE
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.privacy import gaussian
from lowtide_core.privacy.randomness import SecretSource
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.runtime.blob_store import BlobStore
from lowtide_core.runtime.payload import Payload

T = TypeVar("T")


def checkpoint_key(round: int) -> str:
    """Where the model and the state that advances it lie in the blob store, as they are when `round` opens."""
    return f"checkpoint-{round}.safetensors"


def pack_checkpoint(groups: Mapping[str, Tensors]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(tensor, order="C") for name, tensor in join_groups(groups).items()})


@dataclass(frozen=True, eq=False)
class ModelVersion:
    """The global model as it was published in one round."""

    round: int
    payload: Payload
    tensors: Tensors  # as devices unpack them from the payload


class GlobalModel:
    """The latest model, and the state of all that advances it: the outlier filter, the algorithm and the optimiser."""

    def __init__(self, resolved: ResolvedExperiment, blobs: BlobStore, round: int) -> None:
        experiment, workload = resolved.experiment, resolved.workload
        self._workload, self._codec, self._algorithm, self._blobs = workload, resolved.codec, resolved.algorithm, blobs
        self._optimizer = ServerOptimizer(experiment.aggregation)
        self._filters = resolved.policy.trains and not experiment.aggregation.keep_outliers
        # To leave an update out for what it, or another, holds would move the sum by more than the noise allows for.
        self._filters &= experiment.fleet.devices > 1 and not experiment.privacy.noise
        self._filters &= not experiment.is_one_shot  # its devices change no weight
        self._privacy, self._secrets = experiment.privacy, SecretSource.of(resolved.policy, experiment.seed)
        self._divisor = resolved.mode.updates_per_merge(experiment)
        stored = split_groups(safetensors.numpy.load(cast(bytes, blobs.get(checkpoint_key(round)))) if round else {})
        initial = resolved.start(workload.initial(workload.context(state=(begun := Tensors()))))
        self._personal = {name: tensor for name, tensor in initial.items() if name in self._algorithm.personal}
        initial = initial or stored["model"]  # a Flower app makes its own
        self._names = list(initial)
        self._model = {name: (stored["model"] if round else initial)[name] for name in self._algorithm.shared(initial)}
        self._optimizer_state, self._algorithm_state = stored["state"], stored["algorithm"]
        self._workload_state = stored["workload"] if round else begun
        self._merged_in = stored["merged"].get("rounds", np.full(experiment.fleet.devices, -1)).copy()
        self._filter = (
            records.unpack(stored["outliers"]["packed"].tobytes(), OutlierFilter)
            if stored["outliers"]
            else OutlierFilter()
        )
        self._published: ModelVersion | None = None

    @property
    def output(self) -> Tensors:
        """The model that is evaluated, and saved for the user. Tensors that devices keep are as they began."""
        model = self._personal | self._optimizer.output(self._model, self._optimizer_state)
        return {name: model[name] for name in self._names}

    def publish(self, round: int) -> ModelVersion:
        if self._published is None or self._published.round != round:
            blob = self._codec.pack_model(self._model, round)
            sent, extras = self._codec.unpack_model(blob), Tensors()
            if sent and self._algorithm.acts_on_devices:
                context = self._algorithm_context(round)
                extras = _or_failed(lambda: self._algorithm.broadcast(sent, context, self._workload.spec))
                self._algorithm_state = context.state
            self._published = ModelVersion(round, Payload.of(self._codec.with_extras(blob, extras)), sent)
        return self._published

    def merged_in(self, device_index: int) -> int:
        """The latest round in which the device's update was merged, or -1."""
        return int(self._merged_in[device_index])

    @property
    def algorithm_state(self) -> Tensors:
        return self._algorithm_state

    @property
    def left_out(self) -> tuple[int, ...]:
        """The devices whose latest update was left out."""
        return self._filter.left_out

    def find_outliers(self, updates: Iterable[MeasuredUpdate]) -> dict[int, str]:
        """The devices whose updates are far from the others, and how. Once a round, since it remembers them."""
        if not self._filters:
            return {}
        workload, norm = self._workload, Norms.of_model(self._model, self._codec.spec).parameters
        slack = 1.0 if workload.has_bounded_gradients else UNBOUNDED_SLACK
        return self._filter.find(list(updates), norm, workload.max_weight, workload.chance_loss, slack)

    def aggregate(
        self, readers: Mapping[int, Callable[[], Update]], base: ModelVersion, shares: Mapping[int, float] | None = None
    ) -> dict[int, str]:
        """Merges the devices' updates, but for the outliers, which it returns. `shares` scales each one's change."""
        if (clip := self._privacy.clip) and (shares or not self._privacy.noise):
            readers = {index: functools.partial(_clipped, read, base, clip) for index, read in readers.items()}
        left_out = self.find_outliers(self._measure(readers, base)) if self._filters else {}
        kept = {index: read for index, read in readers.items() if index not in left_out}
        for index, share in (shares or {}).items():
            if index in kept:
                kept[index] = functools.partial(_scaled, kept[index], base.tensors, share)
        if clip and self._privacy.noise:
            changes = (gaussian.clipped_change(read().tensors, base.tensors, clip) for read in kept.values())
            self.apply_noisy_sum(gaussian.noisy_sum(changes, self._privacy, self._secrets, base.round), base, kept)
            return {}
        if not (kept and self._model):
            return left_out
        self._merge(StoredUpdates([*kept.values()]), base, kept)
        return left_out

    def aggregate_mean(self, mean: Update, base: ModelVersion, indices: Collection[int]) -> str:
        """Merges the weighted mean of these devices' updates, with their total weight, or says how it is far out.

        It is compared with earlier rounds' means. One that is left out is forgotten, so repeats do not make it usual.
        """
        if self._filters:
            norms, before = Norms.of_update(mean.tensors, base.tensors, self._codec.spec), copy.deepcopy(self._filter)
            measured = MeasuredUpdate(-1 - base.round, math.ceil(mean.weight / len(indices) - 1e-6), norms)
            for fault in self.find_outliers([measured]).values():
                self._filter = before
                return f"{fault} If every device is sound, set aggregation.keep_outliers = true."
        if self._model:
            self._merge([mean], base, indices)
        return ""

    def _merge(self, updates: Sequence[Update], base: ModelVersion, indices: Collection[int]) -> None:
        context = self._algorithm_context(base.round)
        merged = _or_failed(lambda: self._algorithm.aggregate(base.tensors, updates, context, self._workload.spec))
        self._advance(merged, base, indices, context.state)

    def apply_noisy_sum(self, total: Tensors, base: ModelVersion, indices: Collection[int]) -> None:
        """`total` is the sum of these devices' clipped changes, with its noise. All that follows is post-processing."""
        if total:
            merged = gaussian.noisy_mean(base.tensors, total, self._divisor, self._privacy)
            self._advance(merged, base, indices, self._algorithm_state)

    def _advance(self, merged: Tensors, base: ModelVersion, indices: Collection[int], algorithm_state: Tensors) -> None:
        state = dict(self._optimizer_state)
        if is_finite(model := self._optimizer.step(self._model, base.tensors, merged, state, self._codec.spec)):
            self._model = {name: model[name] for name in self._model}  # always in one order
            self._optimizer_state, self._algorithm_state = state, algorithm_state
            self._merged_in[list(indices)] = base.round

    def replace(self, model: Tensors) -> None:
        self._model, self._optimizer_state = model, {}
        if {*self._names} != {*self._personal, *model}:
            self._names = list(model)

    def evaluate(self, round: int) -> tuple[Metrics, Metrics]:
        """On the test set, and on the validation set. Where devices keep some tensors, there is no model to score."""
        if self._personal:
            return {}, {}
        model, context = self.output, self._workload.context(round, state=self._workload_state)
        return _or_failed(lambda: (self._workload.evaluate(model, context), self._workload.validate(model, context)))

    def validate(self, round: int) -> Metrics:
        context = self._workload.context(round, state=self._workload_state)
        return _or_failed(lambda: self._workload.validate(self.output, context))

    def save(self, next_round: int) -> None:
        groups = {"model": self._model, "state": self._optimizer_state, "algorithm": self._algorithm_state}
        groups["workload"] = self._workload_state
        groups["outliers"] = {"packed": np.frombuffer(records.pack(self._filter), np.uint8)}
        groups["merged"] = {"rounds": self._merged_in} if self._algorithm.acts_on_devices else {}
        self._blobs.put(checkpoint_key(next_round), pack_checkpoint(groups), durable=True)

    def _algorithm_context(self, round: int) -> Context:
        """With a copy of the state, which is kept only if all goes well."""
        return self._workload.context(round, state={name: t.copy() for name, t in self._algorithm_state.items()})

    def _measure(self, readers: Mapping[int, Callable[[], Update]], base: ModelVersion) -> list[MeasuredUpdate]:
        """A device that takes longer steps for each sample than the others do has its change scaled down to theirs."""
        measured, lengths = [], []
        for index, read in readers.items():
            update = read()
            norms = Norms.of_update(update.tensors, base.tensors, self._codec.spec)
            measured.append(MeasuredUpdate(index, math.ceil(update.weight), norms, update.metrics.get(FINAL_LOSS, 0.0)))
            lengths.append(update.metrics.get(TOTAL_STEP_SIZE, 0.0) / update.weight)
        if (usual := median(lengths or [0])) <= 0:
            return measured
        return [
            each._replace(norms=each.norms._replace(parameters=each.norms.parameters / max(1.0, length / usual)))
            for each, length in zip(measured, lengths, strict=True)
        ]


def _clipped(read: Callable[[], Update], base: ModelVersion, clip: float) -> Update:
    return gaussian.clip_update(read(), base.tensors, clip)


def _scaled(read: Callable[[], Update], base: Tensors, share: float) -> Update:
    update = read()
    if share == 1:
        return update
    floats = ((name, tensor) for name, tensor in update.tensors.items() if tensor.dtype.kind == "f")
    return replace(update, tensors=update.tensors | {name: base[name] + share * (t - base[name]) for name, t in floats})


def _or_failed(call: Callable[[], T]) -> T:
    """By now the run has begun, so a fault in users' code is a failure, and the run can be resumed."""
    try:
        return call()
    except Refused as error:
        raise Failed(str(error)) from error
