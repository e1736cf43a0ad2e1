"""Turns an update into the vectors that are summed, and their sums into the devices' mean update.

A round has two sums. The first is of each tensor's range: a device's weight times its largest change. That bounds
every coordinate of the second, which is of the weighted changes, and so gives each tensor the finest step at which
32 bits cannot overflow. No value is clipped, whatever its scale.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lowtide_core.errors import require
from lowtide_core.learning.scores import as_additive, from_additive
from lowtide_core.learning.tensors import ModelSpec, TensorSpec, join_groups, split_groups
from lowtide_core.learning.workloads.base import NOT_A_NUMBER
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.privacy import gaussian
from lowtide_core.privacy.randomness import SecretSource
from lowtide_core.privacy.settings import Privacy
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors, pack_arrays, unpack_arrays
from lowtide_core.protocol.records import Blob, Malformed
from lowtide_core.secure_aggregation.vector import FIGURE_STEP, LARGEST_FIGURE, Shape, Vector

_BITS = 30  # that the bound takes. The rest are for the sign, and for each device's rounding
_MIN_BITS = 10  # of a sum that is precise enough to use


@dataclass(frozen=True)
class Layout:
    """All that a device tells of its training in the clear: names and shapes."""

    metrics: tuple[str, ...] = ()
    extras: tuple[TensorSpec, ...] = ()

    def __post_init__(self) -> None:
        shapes = [tensor.shape for tensor in self.extras]
        require(all(len(shape) <= 32 and min(shape, default=0) >= 0 for shape in shapes), "a shape is not valid")


@dataclass(frozen=True)
class Plan:
    """Says which vector each device masks."""

    layout: Layout
    exponents: bytes | None = None  # of each tensor's step, as 16-bit integers. None asks for the ranges

    def tensors(self, spec: ModelSpec) -> dict[str, TensorSpec]:
        groups = {"model": (*spec.parameters, *spec.buffers), "extras": self.layout.extras}
        return {f"{group}/{tensor.name}": tensor for group, tensors in groups.items() for tensor in tensors}

    def shape(self, spec: ModelSpec) -> Shape:
        tensors = self.tensors(spec).values()
        if self.exponents is None:
            return Shape(len(tensors), 0)
        return Shape(1 + len(self.layout.metrics), sum(tensor.size for tensor in tensors))

    def within(self, ranges: Sequence[float]) -> Self:
        """The plan for updates whose ranges sum to no more than these."""
        return type(self)(self.layout, np.array([_exponent(bound) for bound in ranges], "<i2").tobytes())

    def steps(self) -> list[float]:
        return [2.0**exponent for exponent in np.frombuffer(self.exponents or b"", "<i2").tolist()]


@dataclass(frozen=True)
class Contribution:
    """A device's update, as it waits for the round's sums; or the mean of a round's."""

    round: int
    weight: float
    metrics: dict[str, float]  # in the form whose weighted mean pools them
    changes: Tensors  # "model/NAME" and "extras/NAME". Empty in a dry run

    @classmethod
    def of(cls, update: Update, received: Tensors, context: Context, privacy: Privacy, source: SecretSource) -> Self:
        """Clipped, and with the device's share of the noise, if the run has them. Raises Refused if it is too large."""
        if privacy.clip and privacy.noise:
            step = 2.0 ** _exponent(noisy_range(privacy, context.devices))
            deviation = gaussian.device_deviation(privacy, privacy.min_devices or 2, step)
            clipped = gaussian.clipped_change(update.tensors, received, privacy.clip)
            noisy = gaussian.add_noise(clipped, deviation, source, context.round, context.device)
            changes = {name: np.asarray(noisy.get(name, np.zeros(start.shape))) for name, start in received.items()}
            update = replace(update, weight=1, extras={})
        else:
            update = gaussian.clip_update(update, received, privacy.clip) if privacy.clip else update
            changes = {
                name: np.asarray(np.subtract(update.tensors[name], start, dtype=np.result_type(start.dtype, "f4")))
                for name, start in received.items()
            }
        # Every device has the last, or its name alone would tell of that device.
        given = update.metrics | {NOT_A_NUMBER: float(NOT_A_NUMBER in update.metrics)}
        given = {} if privacy.withholds_metrics else given
        additive = {name: as_additive(name, float(value)) for name, value in given.items() if name != "samples"}
        additive = {name: value for name, value in additive.items() if abs(update.weight * value) < LARGEST_FIGURE}
        tensors = join_groups({"model": changes, "extras": update.extras})
        built = cls(context.round, float(update.weight), additive, tensors)
        require(all(built.range_of(name) < LARGEST_FIGURE for name in built.changes), "its update is too large to sum")
        return built

    @classmethod
    def unpack(cls, packed: Blob) -> Self:
        """Raises Malformed."""
        round, weight, metrics, changes = records.unpack(packed, tuple[int, float, dict[str, float], bytes])
        return cls(round, weight, metrics, unpack_arrays(changes))

    def pack(self) -> bytes:
        return records.pack([self.round, self.weight, self.metrics, pack_arrays(self.changes)])

    @functools.cached_property
    def digest(self) -> bytes:
        hasher = hashlib.sha256(records.pack([self.weight, self.metrics]))
        for change in self.changes.values():
            hasher.update(np.ascontiguousarray(change).data)
        return hasher.digest()

    @property
    def layout(self) -> Layout:
        return Layout(tuple(sorted(self.metrics)), TensorSpec.all_of(split_groups(self.changes)["extras"]))

    def range_of(self, name: str) -> float:
        change = self.changes[name]
        return self.weight * max(float(change.max(initial=0)), -float(change.min(initial=0)))

    def vector(self, plan: Plan, spec: ModelSpec) -> Vector:
        """Raises Refused if the plan does not fit this update."""
        tensors, shape = plan.tensors(spec), plan.shape(spec)
        if not self.changes:
            return Vector(shape)
        fits = plan.layout.extras == self.layout.extras and self.metrics.keys() >= set(plan.layout.metrics)
        require(fits, "its extras or its metrics are not those that were asked for")
        if plan.exponents is None:
            return Vector(shape, [self.range_of(name) for name in tensors])
        require(len(plan.exponents) == 2 * len(tensors), "it was not given a step for each tensor")
        vector = Vector(shape, [self.weight, *(self.weight * self.metrics[name] for name in plan.layout.metrics)])
        words = vector.words
        for (name, tensor), step in zip(tensors.items(), plan.steps(), strict=True):
            require(self.range_of(name) <= step * 2**_BITS, "its update is beyond the range of the sum")
            scaled = np.multiply(self.changes[name].ravel(), self.weight / step, dtype=np.float64)
            words[: tensor.size], words = np.rint(scaled, out=scaled), words[tensor.size :]
        return vector

    @classmethod
    def mean_of(cls, total: Vector, devices: int, plan: Plan, spec: ModelSpec, round: int, *, has_values: bool) -> Self:
        """The weighted mean of the devices' contributions, with their total weight. Raises Malformed."""
        weight, *sums = total.figures()
        if not has_values:  # a dry run
            return cls(round, devices, {}, {})
        if weight <= 0 or _largest_word(total) > 2**_BITS + devices:
            raise Malformed("the sum is beyond the ranges that the devices gave")
        means, words = Tensors(), total.words
        for (name, tensor), step in zip(plan.tensors(spec).items(), plan.steps(), strict=True):
            means[name], words = (words[: tensor.size] * (step / weight)).reshape(tensor.shape), words[tensor.size :]
        return cls(round, weight, {name: s / weight for name, s in zip(plan.layout.metrics, sums, strict=True)}, means)

    def pooled_metrics(self) -> Metrics:
        given = ((name, value) for name, value in self.metrics.items() if value or name != NOT_A_NUMBER)
        return {name: from_additive(name, value) for name, value in given}

    def as_update(self, received: Tensors) -> Update:
        groups, tensors = split_groups(self.changes), Tensors()
        for name, start in received.items():
            moved = start + groups["model"][name]
            tensors[name] = np.asarray(moved if start.dtype.kind == "f" else moved.round(), start.dtype)
        return Update(tensors, self.weight, self.pooled_metrics(), groups["extras"])

    def total_change(self, received: Tensors) -> Tensors:
        """Of the floating-point tensors."""
        floats = (name for name, tensor in received.items() if tensor.dtype.kind == "f")
        return {name: np.asarray(self.weight * self.changes[f"model/{name}"]) for name in floats}


def noisy_range(privacy: Privacy, fleet_size: int) -> float:
    """Bounds the sum of any devices' noisy changes."""
    return fleet_size * gaussian.largest_value(privacy, privacy.min_devices or 2)


def is_rounded_away(total: Vector) -> bool:
    """Whether the ranges were so much wider than the sum that little of it is left."""
    return _largest_word(total) < 1 << _MIN_BITS


def _largest_word(total: Vector) -> int:
    return max(int(total.words.max(initial=0)), -int(total.words.min(initial=0)))


def _exponent(bound: float) -> int:
    return math.frexp(abs(bound) + FIGURE_STEP * 2**20)[1] - _BITS  # each range in the bound was rounded
