"""Spares a model's small tensors from a coarse codec.

Biases and normalisation scales cost few bytes and matter much, and their values can be a hundred times
those of the weights that lie beside them.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lowtide_core.compression.codecs.base import Codec, Vector
from lowtide_core.compression.codecs.blocks import Blocks

_LARGE_TENSOR = 8192
_FINE = Blocks(8)


@dataclass(frozen=True)
class Layered(Codec):
    """The payload is the large tensors by the coarse codec, then the small ones at 8 bits."""

    codec: Codec
    tensors: tuple[int, ...]  # their sizes, in order

    def size(self, count: int) -> int:
        large = self._large_values()
        return self.codec.size(large) + _FINE.size(count - large)

    def encode(self, vector: Vector, rng: np.random.Generator) -> bytes:
        large = self._is_large()
        return self.codec.encode(vector[large], rng) + _FINE.encode(vector[~large], rng)

    def decode(self, payload: memoryview, count: int) -> Vector:
        large, values = self._is_large(), self._large_values()
        vector, cut = np.empty(count, np.float32), self.codec.size(values)
        vector[large] = self.codec.decode(payload[:cut], values)
        vector[~large] = _FINE.decode(payload[cut:], count - values)
        return vector

    def _large_values(self) -> int:
        return sum(size for size in self.tensors if size >= _LARGE_TENSOR)

    def _is_large(self) -> NDArray[np.bool_]:
        sizes = np.array(self.tensors, np.intp)
        return (sizes >= _LARGE_TENSOR).repeat(sizes)
