"""Divides examples into batches, and converts their inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.examples import Examples, Input
from lowtide_core.errors import require
from lowtide_core.learning.settings import Training
from lowtide_core.learning.trainer.arrays import Array, ArrayOps

_EVALUATION_MACS, _EVALUATION_SCORES = 2e8, 1 << 23  # in one batch, which bound its memory
_GATHERED_VALUES = 1 << 22  # inputs read and converted at a time


@dataclass(frozen=True)
class Dimensions:
    """What decides the size of a model's batches."""

    inputs: tuple[Input, ...]
    output_shape: tuple[int, ...]  # of one sample
    macs: int  # in one sample's forward pass
    has_statistics: bool  # such as BatchNorm's
    ids: bool = False  # whether the model looks up values of a lone array, which are then never scaled

    def __post_init__(self) -> None:
        lengths = [self.macs, *self.output_shape, *(length for each in self.inputs for length in each.shape)]
        require(self.inputs and min(lengths) >= 1, "the model's dimensions are not valid")

    @property
    def input_values(self) -> int:
        return sum(math.prod(each.shape) for each in self.inputs)

    @property
    def evaluation_batch(self) -> int:
        size = int(min(1000, max(16, _EVALUATION_MACS // self.macs)))
        return max(1, min(size, _EVALUATION_SCORES // math.prod(self.output_shape)))


def batch_sizes(samples: int, size: int, *, has_statistics: bool = False) -> list[int]:
    """Of one pass. BatchNorm cannot train on a single sample, so a last one joins the batch before it."""
    whole, rest = divmod(samples, size)
    if rest == 1 and whole and has_statistics:
        return [size] * (whole - 1) + [size + 1]
    return [size] * whole + [rest] * (rest > 0)


def shuffled(
    examples: Examples, dimensions: Dimensions, training: Training, rng: np.random.Generator
) -> Iterator[tuple[Examples, list[int]]]:
    """Every epoch's examples, shuffled anew. They come many batches at a time, with the rows at which those start."""
    sizes = batch_sizes(len(examples), training.batch_size, has_statistics=dimensions.has_statistics)
    edges = np.cumsum([0, *sizes])
    count = max(2, _GATHERED_VALUES // (training.batch_size * dimensions.input_values))
    for _ in range(training.epochs):
        order = rng.permutation(len(examples))
        for first in range(0, len(sizes), count):
            start, *starts, end = edges[first : first + count + 1].tolist()
            yield examples[order[start:end]].read(), [each - start for each in starts]


def converted(ops: ArrayOps, inputs: NDArray[Any], dtype: str) -> Array:
    """A copy in the type that the model takes. As floats, bytes are scaled to 0..1."""
    values = ops.array(inputs.astype(dtype))
    if inputs.dtype == np.uint8 and np.dtype(dtype).kind == "f":
        values /= 255
    return values
