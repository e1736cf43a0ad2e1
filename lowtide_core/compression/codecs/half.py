from dataclasses import dataclass

import numpy as np

from lowtide_core.compression.codecs.base import Codec, Vector

_LARGEST = 65504.0


@dataclass(frozen=True)
class Half(Codec):
    """IEEE half precision."""

    def size(self, count: int) -> int:
        return 2 * count

    def encode(self, vector: Vector, rng: np.random.Generator) -> bytes:
        return vector.clip(-_LARGEST, _LARGEST).astype("<f2").tobytes()

    def decode(self, payload: memoryview, count: int) -> Vector:
        return np.frombuffer(payload, "<f2").astype(np.float32)


CODEC = Half
