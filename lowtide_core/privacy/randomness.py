"""The source of keys and noise. Every device knows the experiment's seed, so a live run takes neither from it."""

import hashlib
import math
import os
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lowtide_core.runtime.policy import RunPolicy

SIMULATED = "This is a simulation: its keys and noise come from the seed, so it protects no real data."
MAX_DEVIATIONS = 9.0  # no value of `normal` is further from 0: its radius is at most sqrt(2 ln 2^53)

_BLOCK = 1 << 16  # values drawn at a time


@dataclass(frozen=True)
class SecretSource:
    """Random bytes and noise from the operating system, or in a replay from the seed. It is picklable.

    A label, such as a purpose, a round and a device, matters only in a replay, where equal labels give equal draws.
    """

    seed: int | None = None

    @classmethod
    def of(cls, policy: RunPolicy, seed: int) -> Self:
        """`policy` is the party's own, so no message can make a live device's secrets predictable."""
        return cls(None if policy.real_time else seed)

    def token(self, size: int, *label: object) -> bytes:
        if self.seed is None:
            return os.urandom(size)
        return hashlib.shake_128("/".join(map(str, (self.seed, *label))).encode()).digest(size)

    def normal(self, count: int, *label: object) -> NDArray[np.float64]:
        """Standard normal values, by the Box-Muller transform. NumPy's generators are not cryptographic."""
        values = np.empty(count + count % 2)
        for start in range(0, count, _BLOCK):
            pairs = values[start : start + _BLOCK].reshape(2, -1)
            bits = np.frombuffer(self.token(pairs.nbytes, *label, start), "<u8").reshape(2, -1) >> np.uint64(11)
            radius, angle = np.sqrt(-2 * np.log((bits[0] + 1.0) / 2**53)), bits[1] * (2 * math.pi / 2**53)
            pairs[0], pairs[1] = radius * np.cos(angle), radius * np.sin(angle)
        return values[:count]
