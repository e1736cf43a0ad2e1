"""Data sets, one a file."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.examples import (
    DatasetInfo as DatasetInfo,
    Examples as Examples,
    Shape as Shape,
    input_scale as input_scale,
)
from lowtide_core.errors import Refused
from lowtide_core.plugins import Registry

MAX_CLASSES = 100_000
MAX_TOKENS = 1 << 20
CUSTOM = "custom"  # stands on the wire for whatever is not built in


class DataUnavailable(Refused):
    """The data is not on this machine and could not be downloaded."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training examples, and test examples if there are any."""

    train: Examples
    test: Examples | None
    classes: int
    sha256: str
    names: tuple[str, ...] = ()  # of the classes, where the files name them instead of numbering them
    float_labels: bool = False  # whether classes were stored as floats, so that they may be amounts after all

    @classmethod
    def of(cls, train: Examples, test: Examples | None, classes: int, names: tuple[str, ...] = ()) -> "Dataset":
        """Its hash is of the content, since the same examples come packed in many ways."""
        digest = hashlib.sha256(repr(names).encode())
        for examples in (train,) if test is None else (train, test):
            for name, inputs in examples.named_inputs.items():
                hashed = inputs if name or inputs.dtype == np.uint8 else inputs.astype(np.float32, copy=False)
                digest.update(f"{name}{hashed.shape} {hashed.dtype}".encode())
                digest.update(np.ascontiguousarray(hashed).data)
            digest.update(np.ascontiguousarray(examples.labels).data)
        return cls(train, test, classes, digest.hexdigest(), names)

    @property
    def info(self) -> DatasetInfo:
        return self.train.info(self.classes)

    def changed(self, change: Callable[[Examples], Examples]) -> "Dataset":
        return replace(self, train=self.train.changed(change), test=self.test and self.test.changed(change))

    def renumbered(self, numbers: NDArray[np.int64], classes: int) -> "Dataset":
        relabelled = self.changed(lambda examples: Examples(examples.inputs, numbers[examples.labels]))
        return replace(relabelled, classes=classes, names=())


@dataclass(frozen=True)
class DatasetLoader:
    """Loads a named data set."""

    load: Callable[[Path | None], Dataset]  # from the given folder; else the cache, then a download
    info: DatasetInfo | None = None  # of the official files, so that a run without training needs no download


DATASETS: Registry[DatasetLoader] = Registry("data set", __name__, "SOURCE", "lowtide.datasets")
