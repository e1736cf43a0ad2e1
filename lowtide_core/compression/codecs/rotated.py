"""Quantisation after a random rotation, after EDEN (Vargaftik et al., arXiv 2108.08842).

Rotated values are close to normal whatever they were before, so one fixed quantiser suits them, and the
error comes back as a faint even noise. That is what lets a model bear two or three bits a value.
"""

import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lowtide_core.compression.codecs._bits import pack_codes, packed_size, parse_bits, unpack_codes
from lowtide_core.compression.codecs.base import Codec, Vector

_ROWS, _COLUMNS = 16, 32
_BLOCK = _ROWS * _COLUMNS
_KEY_BYTES = 8
# For 1 to 8 bits, the even step that gives a standard normal value the least squared error.
_STEPS = (1.596, 0.9957, 0.5860, 0.3352, 0.1881, 0.1041, 0.0569, 0.0308)


@dataclass(frozen=True)
class Rotated(Codec):
    """The payload is the rotation's key, a scale for each block, and the codes."""

    bits: int

    @classmethod
    def parse(cls, argument: str) -> Self:
        return cls(parse_bits(argument, 1))

    @property
    def coarse(self) -> bool:
        return self.bits < 8

    def size(self, count: int) -> int:
        return _KEY_BYTES + -(-count // _BLOCK) * (4 + packed_size(_BLOCK, self.bits))

    def encode(self, vector: Vector, rng: np.random.Generator) -> bytes:
        key, levels = rng.bytes(_KEY_BYTES), 2**self.bits
        padded = np.pad(vector, (0, -len(vector) % _BLOCK))
        blocks = _mix(padded * _signs(key, len(padded)))
        peaks = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
        blocks /= peaks  # so that squares neither overflow nor vanish
        energies = _dots(blocks, blocks)
        steps = _STEPS[self.bits - 1] * np.sqrt(np.maximum(energies, 1e-6) / _BLOCK)
        codes = (blocks / steps + levels / 2).clip(0, levels - 1).astype(np.uint8)
        # This scale leaves an error at right angles to the block, which averages out over rotations.
        scales = peaks * energies / np.maximum(_dots(blocks, self._centred(codes)), 1e-6)
        return b"".join((key, scales.astype("<f4").data, pack_codes(codes.ravel(), self.bits)))

    def decode(self, payload: memoryview, count: int) -> Vector:
        scales = np.frombuffer(payload, "<f4", -(-count // _BLOCK), _KEY_BYTES)
        codes = unpack_codes(payload[_KEY_BYTES + scales.nbytes :], len(scales) * _BLOCK, self.bits)
        blocks = _mix(self._centred(codes))
        blocks *= scales[:, None]
        return blocks.ravel()[:count] * _signs(bytes(payload[:_KEY_BYTES]), count)

    def _centred(self, codes: NDArray[np.uint8]) -> Vector:
        return codes.astype(np.float32) - np.float32((2**self.bits - 1) / 2)


def _signs(key: bytes, count: int) -> Vector:
    """From a hash, since numpy's random streams may differ between the versions on two machines."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(key).digest(packed_size(count, 1)), np.uint8), count=count)
    return 1 - 2 * bits.astype(np.float32)


def _mix(values: Vector) -> Vector:
    """Each block's Walsh-Hadamard transform, as two small products. It is its own inverse."""
    mixed = _hadamard(_ROWS) @ values.reshape(-1, _ROWS, _COLUMNS) @ _hadamard(_COLUMNS)
    return mixed.reshape(-1, _BLOCK)


@functools.cache
def _hadamard(size: int) -> Vector:
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1))
    return np.array(signs / math.sqrt(size), np.float32)


def _dots(first: Vector, second: Vector) -> Vector:
    dots: Vector = np.einsum("ij,ij->i", first, second)
    return dots[:, None]


CODEC = Rotated
