"""Whole numbers of a few bits each, as the quantising codecs write them."""

import numpy as np
from numpy.typing import NDArray

from lowtide_core.errors import require


def parse_bits(argument: str, least: int) -> int:
    allowed = [str(bits) for bits in range(least, 9)]
    require(argument in allowed, f"it needs a colon and the bits for each value, from {least} to 8")
    return int(argument)


def packed_size(count: int, bits: int) -> int:
    return bits * -(-count // 8)


def pack_codes(codes: NDArray[np.uint8], bits: int) -> bytes:
    """Every code's lowest bit, then every code's next, and so on: a layout that suits any width."""
    return b"".join(np.packbits(codes & (1 << bit)).data for bit in range(bits))


def unpack_codes(payload: memoryview, count: int, bits: int) -> NDArray[np.uint8]:
    codes = np.zeros(count, np.uint8)
    for plane in np.frombuffer(payload, np.uint8).reshape(bits, -(-count // 8))[::-1]:
        codes += codes
        codes += np.unpackbits(plane, count=count)
    return codes
