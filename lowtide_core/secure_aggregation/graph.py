"""Who shares masks with whom: everyone in a small cohort, and in a large one the Harary graph of Bell et al."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

_MIN_NEIGHBOURS = 32
_COLLUDING = _DROPPING = 0.1  # the shares of a cohort that the graph is sized for
_EXPOSURE, _FAILURE = 2.0**-40, 2.0**-20  # the chances that are allowed, for one sum


def threshold_of(holders: int) -> int:
    """The shares that give a secret. It is a majority, so no two sets of holders can each reveal one of a pair."""
    return holders // 2 + 1


@functools.cache
def degree_for(size: int) -> int:
    """The neighbours that each device of a cohort needs, by union bounds over a ring in random order."""
    colluding, dropping = math.ceil(_COLLUDING * size), math.ceil(_DROPPING * size)
    for degree in range(_MIN_NEIGHBOURS, size - 1, 2):
        threshold = threshold_of(degree + 1)
        reconstructed = size * _tail(size - 1, colluding, degree, threshold)
        cut_in_two = size**2 / 2 * _tail(size, colluding + dropping, degree, degree)  # by two runs of degree / 2
        unrecoverable = size * _tail(size, dropping, degree + 1, degree + 2 - threshold)
        if reconstructed + cut_in_two <= _EXPOSURE and unrecoverable <= _FAILURE:
            return degree
    return size - 1


def _tail(population: int, marked: int, drawn: int, least: int) -> float:
    """The chance that a draw without replacement holds at least so many marked ones."""
    ways = (math.comb(marked, k) * math.comb(population - marked, drawn - k) for k in range(least, drawn + 1))
    return sum(ways) / math.comb(population, drawn)


@dataclass(frozen=True)
class Ring:
    """Positions from 0, each of them a neighbour of the nearest on both sides."""

    size: int

    def neighbours(self, position: int) -> list[int]:
        if (degree := degree_for(self.size)) == self.size - 1:
            return [other for other in range(self.size) if other != position]
        return sorted((position + step) % self.size for step in range(-degree // 2, degree // 2 + 1) if step)

    def is_connected(self, positions: Collection[int]) -> bool:
        """Otherwise the masks of each part would cancel within it, and show that part's sum."""
        ordered, degree = sorted(positions), degree_for(self.size)
        gaps = ((after - before) % self.size for before, after in zip(ordered, ordered[1:] + ordered[:1], strict=True))
        return degree == self.size - 1 or sum(gap > degree // 2 for gap in gaps) <= 1
