"""Data sets, one a file."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lowtide_core.errors import Refused
from lowtide_core.plugins import Registry

MAX_CLASSES = 100_000
CUSTOM = "custom"  # stands on the wire for whatever is not built in

Shape: TypeAlias = tuple[int, ...]


class DataUnavailable(Refused):
    """The data is not on this machine and could not be downloaded."""


@dataclass(frozen=True, eq=False)
class Examples:
    """Bytes are scaled to 0..1 when they are fed to a model; other inputs go in as they are."""

    inputs: NDArray[Any]  # channels come first in an image
    labels: NDArray[np.int64]

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        inputs = [part.inputs for part in parts]
        if any(part.dtype != np.uint8 for part in inputs):
            inputs = [part / np.float32(255) if part.dtype == np.uint8 else part for part in inputs]
        return cls(np.concatenate(inputs), np.concatenate([part.labels for part in parts]))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: NDArray[np.intp] | slice) -> "Examples":
        return Examples(self.inputs[rows], self.labels[rows])


def input_scale(inputs: NDArray[Any]) -> float:
    """Their root mean square, as a model is fed them."""
    values = inputs.ravel()
    squares = float(np.einsum("i,i", values, values, dtype=np.float64))
    return math.sqrt(squares / values.size) / (255 if inputs.dtype == np.uint8 else 1)


@dataclass(frozen=True)
class DatasetInfo:
    """A data set's dimensions."""

    shape: Shape
    classes: int
    training_examples: int
    value_bytes: int = 1


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training examples, and test examples if there are any."""

    train: Examples
    test: Examples | None
    classes: int
    sha256: str
    names: tuple[str, ...] = ()  # of the classes, where the files name them instead of numbering them

    @classmethod
    def of(cls, train: Examples, test: Examples | None, classes: int, names: tuple[str, ...] = ()) -> "Dataset":
        """Its hash is of the content, since the same examples come packed in many ways."""
        digest = hashlib.sha256(repr(names).encode())
        for examples in (train,) if test is None else (train, test):
            digest.update(f"{examples.inputs.shape} {examples.inputs.dtype}".encode())
            digest.update(np.ascontiguousarray(examples.inputs).data)
            digest.update(np.ascontiguousarray(examples.labels).data)
        return cls(train, test, classes, digest.hexdigest(), names)

    @property
    def info(self) -> DatasetInfo:
        return DatasetInfo(self.train.inputs.shape[1:], self.classes, len(self.train), self.train.inputs.itemsize)

    def changed(self, change: Callable[[Examples], Examples]) -> "Dataset":
        return replace(self, train=change(self.train), test=self.test and change(self.test))

    def renumbered(self, numbers: NDArray[np.int64], classes: int) -> "Dataset":
        relabelled = self.changed(lambda examples: Examples(examples.inputs, numbers[examples.labels]))
        return replace(relabelled, classes=classes, names=())


@dataclass(frozen=True)
class DatasetLoader:
    """Loads a named data set."""

    load: Callable[[Path | None], Dataset]  # from the given folder; else the cache, then a download
    info: DatasetInfo | None = None  # of the official files, so that a run without training needs no download


DATASETS: Registry[DatasetLoader] = Registry("data set", __name__, "SOURCE", "lowtide.datasets")
