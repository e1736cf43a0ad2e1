"""The interface of a codec."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lowtide_core.errors import require

Vector: TypeAlias = NDArray[np.float32]


class Codec(ABC):
    """Compresses a vector. The encoded size depends only on the vector's length, so a dry run can compute it."""

    sparse: ClassVar[bool] = False  # it drops values, which an update can bear and a model cannot

    @classmethod
    def parse(cls, argument: str) -> Self:
        """From the text after the colon in "blocks:4". Raises Refused."""
        require(not argument, "it takes nothing after its name")
        return cls()

    @property
    def coarse(self) -> bool:
        """If so, small tensors such as biases skip it and get 8 bits. `Layered` says which are small."""
        return False

    @abstractmethod
    def size(self, count: int) -> int:
        """The bytes for that many values."""

    @abstractmethod
    def encode(self, vector: Vector, rng: np.random.Generator) -> bytes:
        """Exactly `size(len(vector))` bytes. Any randomness must come from `rng`, so that a run repeats."""

    @abstractmethod
    def decode(self, payload: memoryview, count: int) -> Vector:
        """`payload` has the right size. Raises Malformed; the caller checks that the values are finite."""
