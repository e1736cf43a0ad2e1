"""Only the largest values travel (Aji and Heafield, arXiv 1704.05021)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from lowtide_core.compression.codecs.base import Codec, Vector
from lowtide_core.compression.codecs.half import Half
from lowtide_core.errors import require
from lowtide_core.protocol.records import Malformed


@dataclass(frozen=True)
class TopK(Codec):
    """The payload is the kept indices, ascending, then their values in half precision."""

    share: float
    sparse = True

    @classmethod
    def parse(cls, argument: str) -> Self:
        try:
            share = float(argument)
        except ValueError:
            share = math.nan
        require(0 < share <= 0.5, "it needs a colon and the share of values to keep, above 0 and up to 0.5")
        return cls(share)

    def size(self, count: int) -> int:
        return 6 * self._kept(count)

    def encode(self, vector: Vector, rng: np.random.Generator) -> bytes:
        if not (kept := self._kept(len(vector))):
            return b""
        indices = np.sort(np.abs(vector).argpartition(-kept)[-kept:])
        return indices.astype("<u4").tobytes() + Half().encode(vector[indices], rng)

    def decode(self, payload: memoryview, count: int) -> Vector:
        indices = np.frombuffer(payload, "<u4", self._kept(count))
        if (indices >= count).any():
            raise Malformed("the update names a parameter that the model does not have")
        vector = np.zeros(count, np.float32)
        vector[indices] = Half().decode(payload[indices.nbytes :], len(indices))
        return vector

    def _kept(self, count: int) -> int:
        return math.ceil(self.share * count)


CODEC = TopK
