"""Which variants no other beats on both the time and the carbon to a target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from lowtide import formats
from lowtide.comparison.target import Target
from lowtide.comparison.verdict import TIE, Candidate, on_common_seeds

_MAX_LISTED = 6


class Point(NamedTuple):
    """A variant's means over the seeds."""

    seconds: float
    grams: float

    def beats(self, other: "Point") -> bool:
        """Whether it is no worse in either, and better in one. Figures that differ by a trifle count as equal."""
        better = [a < b for a, b in zip(self, other, strict=True) if not math.isclose(a, b, rel_tol=TIE)]
        return bool(better) and all(better)


@dataclass(frozen=True)
class TradeOff:
    """The Pareto front, from its quickest variant to its cleanest."""

    sentence: str
    labels: list[str]
    settings: list[dict[str, Any]]


def trade_off(candidates: Sequence[Candidate], target: Target | None) -> TradeOff | None:
    """Among the variants that reached the target under every seed. None unless there are two, counted alike."""
    variants = [(each, costs) for each, costs in on_common_seeds(candidates) if costs]
    if target is None or len(variants) < 2 or len({cost.rules for _, costs in variants for cost in costs}) > 1:
        return None
    points = [(Point(fmean(c.seconds for c in costs), fmean(c.grams for c in costs)), each) for each, costs in variants]
    unbeaten = [(point, each) for point, each in points if not any(other.beats(point) for other, _ in points)]
    front = sorted(unbeaten, key=lambda pair: pair[0])
    named = [f"{each} ({formats.duration(point.seconds)}, {formats.mass(point.grams)})" for point, each in front]
    listed = ", ".join(named[:_MAX_LISTED]) + " and others" * (len(named) > _MAX_LISTED)
    sentence = f"On both time and carbon to reach {target}, no variant beats {listed}."
    if len(front) == 1:
        sentence = f"To reach {target}, {listed} is best on both time and carbon."
    return TradeOff(sentence, [each.label for _, each in front], [each.settings for _, each in front])
