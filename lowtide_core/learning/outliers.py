"""Finds the updates that are far larger than the others, before any algorithm sees them.

A merged update is never altered, so a run without a faulty device gives the model that it would give unfiltered.
benchmarks/robustness/outliers.py measures how far healthy and faulty devices stand from the limits here.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_high
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lowtide_core.learning.tensors import ModelSpec, TensorSpec
from lowtide_core.protocol.arrays import Tensors

# How many times the usual size an update may have.
_FACTOR = 5.0
_SUSPECT_FACTOR = 2.0  # with other evidence against its device
_BUFFERS_FACTOR = 20.0  # most buffers are variances, which grow with the square of the inputs
_ALONE_FACTOR = 20.0  # times the model's own norm, where no other device has been heard from

# The limits were measured on classifiers, whose gradients are bounded. Elsewhere an honest device may go much further.
UNBOUNDED_SLACK = 4.0  # times the factors for parameters, and times _HARMLESS

_MIN_PEERS, _MAX_PEERS = 4, 32  # that an update is compared with; earlier rounds make up for a small round
_HARMLESS = 0.05  # of the model's norm: the usual size is never taken to be less
_NEAR_CHANCE, _WORSE_LOSS = 0.9, 1.05  # times the loss of guessing, and times the others'
_MAX_SAMPLES_RATIO = 1000
_BUFFERS_SCALE = 2.0  # a small model's batch statistics have a norm of a few
_BATCH_NORM_DECAY = 0.9  # torch's default
_IMAGE_SCALE = 0.5  # about that of pixels from 0 to 1
_CURE = "Check the scale of the device's data."


class Norms(NamedTuple):
    """The Euclidean norms of a model's parameters, or of their change, and of its floating-point buffers."""

    parameters: float
    buffers: float

    @classmethod
    def of_update(cls, trained: Tensors, start: Tensors, spec: ModelSpec) -> Self:
        """Buffers count by value, since a device that puts bad statistics right changes them as much.

        Those that training left alone do not count: one constant mask could outweigh all the others.
        """
        changed = [each for each in spec.buffers if start and not np.array_equal(trained[each.name], start[each.name])]
        return cls(
            _norm(spec.parameters, trained, start),
            _norm(changed, {b.name: _own_statistic(b.name, trained, start) for b in changed}),
        )

    @classmethod
    def of_model(cls, model: Tensors, spec: ModelSpec) -> Self:
        """A model that starts from zeros is given the norm that torch's initialisation would give it."""
        units = sum(tensor.shape[0] for tensor in spec.parameters if len(tensor.shape) > 1)
        parameters = max(_norm(spec.parameters, model), math.sqrt(units / 3), 1.0)
        return cls(parameters, max(_norm(spec.buffers, model), 1.0))

    def dwarfs(self, other: Self) -> bool:
        """Whether one model is beyond doubt too large, with nothing but the other to go by."""
        return self.parameters > _ALONE_FACTOR * other.parameters or self.buffers > _BUFFERS_FACTOR**2 * other.buffers


def _own_statistic(name: str, trained: Tensors, start: Tensors) -> NDArray[Any]:
    """What BatchNorm saw on this device alone, in the unit of a variance. Any other buffer is taken as it is.

    After a few batches, a running statistic is still mostly the one received, which may be a faulty device's.
    """
    layer, dot, kind = name.rpartition(".")
    if kind not in ("running_mean", "running_var") or (counter := f"{layer}{dot}num_batches_tracked") not in start:
        return trained[name]
    kept = _BATCH_NORM_DECAY ** max(1, int(trained[counter]) - int(start[counter]))
    own = (trained[name].astype(np.float64) - kept * start[name].astype(np.float64)) / (1 - kept)
    return np.asarray(own if kind == "running_var" else (own / 2) ** 2)  # halved, since labels shift the mean too


def _norm(specs: Iterable[TensorSpec], tensors: Tensors, minus: Tensors | None = None) -> float:
    squares = 0.0
    for name in (spec.name for spec in specs if spec.is_float and spec.name in tensors):
        values = np.subtract(tensors[name], minus[name] if minus else 0, dtype=np.float64).ravel()
        squares += float(np.einsum("i,i", values, values))
    return math.sqrt(squares)


@dataclass(frozen=True)
class Size:
    """One measure of what one device sent."""

    device: int
    value: float
    samples: int = 1
    loss: float = 0.0

    def expected_of(self, samples: int, scale: float) -> float:
        """More samples mean more steps. Those add up while they are small beside the model, and then wander."""
        ratio = min(max(1.0, samples / max(1, self.samples)), _MAX_SAMPLES_RATIO)
        return max(min(self.value * ratio, scale), self.value * math.sqrt(ratio))


@dataclass(frozen=True)
class Limits:
    """How far one measure may go."""

    factor: float  # times the usual size
    scale: float  # the model's own size, by this measure
    alone: float = math.inf  # the usual size, where there is no other device to go by
    suspects: Collection[int] = ()  # devices with other evidence against them
    slack: float = 1.0

    def factor_for(self, device: int) -> float:
        return self.slack * (_SUSPECT_FACTOR if device in self.suspects else self.factor)


@dataclass
class SizeHistory:
    """What is usual for one measure. No device vouches for itself, so that none can raise its limit step by step."""

    recent: tuple[Size, ...] = ()  # the latest of a few devices, accepted or not, newest first
    largest: tuple[Size, ...] = ()  # the largest ever accepted, of two devices

    def far_out(self, sizes: Sequence[Size], limits: Limits) -> dict[int, float]:
        """The devices of a round that pass the limit, and how many times the usual size each has."""
        ratios = {}
        for size in sorted(sizes, key=lambda size: size.value):  # so each that is accepted vouches for the next
            if (ratio := size.value / self.usual(size, sizes, limits)) > limits.factor_for(size.device):
                ratios[size.device] = ratio
            else:
                self.largest = _one_each(sorted((*self.largest, size), key=lambda size: -size.value), 2)
        self.recent = _one_each((*sizes, *self.recent), _MIN_PEERS + 1)
        return ratios

    def usual(self, size: Size, sizes: Sequence[Size], limits: Limits) -> float:
        """The others' median, or the largest that was accepted if that is more.

        Updates shrink as a model converges, and a device with new data may then rightly send one of the early size.
        """
        peers = [peer.expected_of(size.samples, limits.scale) for peer in self.peers(size, sizes)]
        if not peers:
            return limits.scale / _SUSPECT_FACTOR if size.device in limits.suspects else limits.alone
        accepted = (peer.expected_of(size.samples, limits.scale) for peer in self.largest if peer.device != size.device)
        # Of two devices that disagree, the one with the small updates may be at fault.
        in_doubt = len(peers) == 1 and size.device not in limits.suspects
        return max(limits.scale * (1 if in_doubt else limits.slack * _HARMLESS), median_high(peers), *accepted)

    def peers(self, size: Size, sizes: Sequence[Size]) -> tuple[Size, ...]:
        others = [other for other in (*sizes[: _MAX_PEERS + 1], *self.recent) if other.device != size.device]
        return _one_each(others, min(max(len(sizes) - 1, _MIN_PEERS), _MAX_PEERS))


def _one_each(sizes: Iterable[Size], most: int) -> tuple[Size, ...]:
    firsts: dict[int, Size] = {}
    for size in sizes:
        firsts.setdefault(size.device, size)
    return tuple(firsts.values())[:most]


class MeasuredUpdate(NamedTuple):
    """All that the filter needs of one update."""

    device: int
    samples: int
    norms: Norms
    final_loss: float = 0.0


@dataclass
class OutlierFilter:
    """Compares each round's updates with one another and with earlier rounds. It is stored with the model."""

    parameters: SizeHistory = field(default_factory=SizeHistory)
    buffers: SizeHistory = field(default_factory=SizeHistory)
    left_out: tuple[int, ...] = ()  # the devices whose latest update was

    def find(
        self,
        updates: Sequence[MeasuredUpdate],
        model_norm: float,
        most_samples: float,
        chance_loss: float,
        slack: float = 1.0,
    ) -> dict[int, str]:
        """The devices whose updates are to be left out, and why. `chance_loss` is that of a model that guesses."""
        sizes = [Size(u.device, u.norms.parameters, u.samples, u.final_loss) for u in updates]
        faults = dict(self._false_counts(sizes, most_samples))

        # Batch statistics follow the data's unit, of which the model tells nothing, so a lone first update passes.
        buffers = [Size(u.device, u.norms.buffers, u.samples) for u in updates if u.device not in faults]
        for device, ratio in self.buffers.far_out(buffers, Limits(_BUFFERS_FACTOR, _BUFFERS_SCALE)).items():
            faults[device] = f"its buffers, such as batch statistics, are {_times(ratio)} the usual size. {_CURE}"

        sizes = [size for size in sizes if size.device not in faults]
        suspects = {size.device for size in sizes if self._is_suspect(size, sizes, model_norm, chance_loss)}
        limits = Limits(_FACTOR, model_norm, model_norm * _ALONE_FACTOR / _FACTOR, suspects, slack)
        for device, ratio in self.parameters.far_out(sizes, limits).items():
            faults[device] = f"it is {_times(ratio)} the usual size. {_CURE}"
        self.left_out = tuple(sorted(set(self.left_out).difference(u.device for u in updates).union(faults)))
        return dict(sorted(faults.items()))

    def _is_suspect(self, size: Size, sizes: Sequence[Size], model_norm: float, chance_loss: float) -> bool:
        """Whether it was left out last time and does no better than the others, or went far and learnt nothing.

        A device with labels of its own also moves far, and starts with a high loss. But it ends with a low one.
        """
        others = median_high([peer.loss for peer in self.parameters.peers(size, sizes)] or [0.0])
        if size.device in self.left_out and size.loss >= others:
            return True
        guessing = chance_loss * (_NEAR_CHANCE if size.value > model_norm / 2 else 1)
        return size.value > model_norm / 4 and size.loss > max(guessing, _WORSE_LOSS * others)

    def _false_counts(self, sizes: Sequence[Size], most_samples: float) -> Iterator[tuple[int, str]]:
        """The count is an update's weight in the average, so a false one would silence every other device."""
        for size in sizes:
            if size.samples > most_samples:
                yield size.device, f"it counts {size.samples:,} samples, and a device has {most_samples:,} at most."
            elif (peers := self.parameters.peers(size, sizes)) and (
                size.samples >= _MAX_SAMPLES_RATIO * median_high(peer.samples for peer in peers)
                and size.value < 2 * median_high(peer.value for peer in peers)
            ):
                yield size.device, f"it counts {size.samples:,} samples, but is no larger than those from far fewer."


def badly_scaled(scales: Mapping[int, float]) -> dict[int, str]:
    """Of devices that upload data, those whose inputs are far larger than the others', and how."""
    ratios = SizeHistory().far_out([Size(*item) for item in scales.items()], Limits(_FACTOR, _IMAGE_SCALE))
    return {device: f"its inputs are {_times(ratios[device])} the usual size. {_CURE}" for device in sorted(ratios)}


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio < 1e6 else f"{ratio:.0e} times"
