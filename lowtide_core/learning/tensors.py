"""A model as named arrays, and the layout that the coordinator and the devices agree on."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self, cast

import numpy as np

from lowtide_core.accounting.cost import CustomWork, TrainingStep
from lowtide_core.protocol.arrays import DType, Tensors

_BLOCK = 1 << 14  # values summed at a time, so that the products stay in the cache


@dataclass(frozen=True)
class TensorSpec:
    """The name, shape and type of one of a model's tensors."""

    name: str
    shape: tuple[int, ...]
    dtype: DType = "<f4"

    @classmethod
    def all_of(cls, tensors: Tensors) -> tuple[Self, ...]:
        return tuple(cls(name, t.shape, cast(DType, t.dtype.newbyteorder("<").str)) for name, t in tensors.items())

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def is_float(self) -> bool:
        return "f" in self.dtype


@dataclass(frozen=True)
class Outputs:
    """A model's outputs for fixed weights and inputs. Empty if they are too random or too sensitive to compare."""

    values: bytes = b""
    tolerance: float = 0.0  # relative


@dataclass(frozen=True)
class Behaviour:
    """What a device's copy of a user's model must share with the coordinator's."""

    layers: str  # a digest
    frozen: tuple[float, float]  # the sum and the norm of the frozen values
    evaluating: Outputs
    training: Outputs


@dataclass(frozen=True)
class ModelSpec:
    """A model's layout. Both sides know it, so only numbers travel. Frozen tensors are not part of it."""

    parameters: tuple[TensorSpec, ...]  # trainable, and of floating point
    buffers: tuple[TensorSpec, ...] = ()  # such as BatchNorm's statistics: averaged, but never optimised or compressed
    macs: int = 0  # multiply-accumulates in one sample's forward pass
    fingerprint: str = ""  # of the layers, and the values of frozen tensors
    shape: tuple[int, ...] = ()  # of one sample
    classes: int = 0
    samples: int = 0  # in each device's partition; 0 if devices bring their own data
    step: TrainingStep | None = None  # with plain SGD; None in a run that release 0.1.0 began
    frozen_bytes: int = 0  # of the parameters that never travel
    format_1_macs: int = 0  # `macs` as release 0.1.0 counted it
    behaviour: Behaviour | None = None  # of a user's model, on a testbed
    work: CustomWork | None = None  # of a user's own workload
    initial: tuple[float, ...] = ()  # the sum and the norm of that workload's initial model


def is_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(tensor).all() for tensor in tensors.values())


def average(weighted: Iterable[tuple[Tensors, float]]) -> Tensors:
    """The weighted mean, summed in the order given and holding one model at a time.

    Sums are in double precision. Each tensor keeps its type, so whole numbers are rounded.
    """
    sums: Tensors = {}
    total, tensors = 0.0, Tensors()
    for tensors, weight in weighted:
        sums = sums or {name: np.zeros(tensor.size) for name, tensor in tensors.items()}
        for name, running in sums.items():
            values = tensors[name].ravel()
            for start in range(0, len(values), _BLOCK):
                running[start : start + _BLOCK] += np.multiply(values[start : start + _BLOCK], weight, dtype=np.float64)
        total += weight
    for name, running in sums.items():
        running /= total
        like = tensors[name]
        sums[name] = (running if like.dtype.kind == "f" else running.round()).astype(like.dtype).reshape(like.shape)
    return sums


def join_groups(groups: Mapping[str, Tensors]) -> Tensors:
    """Several sets of tensors as one, named `group/tensor`."""
    return {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}


def split_groups(joined: Tensors) -> defaultdict[str, Tensors]:
    groups: defaultdict[str, Tensors] = defaultdict(dict)
    for key, tensor in joined.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    return groups
