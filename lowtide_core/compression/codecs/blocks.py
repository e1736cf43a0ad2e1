"""Block quantisation with stochastic rounding, after QSGD (Alistarh et al., arXiv 1610.02132)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lowtide_core.compression.codecs._bits import pack_codes, packed_size, parse_bits, unpack_codes
from lowtide_core.compression.codecs.base import Codec, Vector

_BLOCK = 256
_MIN_BITS = 3  # with fewer, the error can outweigh the values, and error feedback would diverge


@dataclass(frozen=True)
class Blocks(Codec):
    """Each block has even steps from its least value to its greatest. On average a value arrives as it was."""

    bits: int

    @classmethod
    def parse(cls, argument: str) -> Self:
        return cls(parse_bits(argument, _MIN_BITS))

    @property
    def coarse(self) -> bool:
        return self.bits < 8

    def size(self, count: int) -> int:
        return 8 * -(-count // _BLOCK) + packed_size(count, self.bits)

    def encode(self, vector: Vector, rng: np.random.Generator) -> bytes:
        top = 2**self.bits - 1
        blocks = np.append(vector, vector[-1:].repeat(-len(vector) % _BLOCK)).reshape(-1, _BLOCK)
        lows = blocks.min(axis=1, keepdims=True)
        steps = blocks.max(axis=1, keepdims=True) / top - lows / top
        places = (blocks - lows) / np.where(steps > 0, steps, 1) + rng.random(blocks.shape, np.float32)
        codes = places.clip(0, top).astype(np.uint8).ravel()[: len(vector)]
        return np.hstack([lows, steps]).astype("<f4").tobytes() + pack_codes(codes, self.bits)

    def decode(self, payload: memoryview, count: int) -> Vector:
        ranges = np.frombuffer(payload, "<f4", 2 * -(-count // _BLOCK))
        codes = unpack_codes(payload[ranges.nbytes :], count, self.bits)
        blocks = np.pad(codes, (0, -count % _BLOCK)).reshape(-1, _BLOCK)
        values: Vector = ranges[0::2, None] + ranges[1::2, None] * blocks
        return values.ravel()[:count]


CODEC = Blocks
