"""The score at which variants are compared."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from lowtide import formats
from lowtide_coordinator.config.monitoring import no_goal
from lowtide_coordinator.storage.summary import Summary
from lowtide_coordinator.storage.summary.scores import Score
from lowtide_core.errors import Refused, require
from lowtide_core.learning.scores import reaches

MIXED_METRICS = "These runs differ in their metric, so they are not ranked on their scores or on carbon to a target."
_COMPETITIVE = 0.1  # how far short of the best variant's score another may fall, as a share of that score


@dataclass(frozen=True)
class ChosenTarget:
    """A target as the user gave it."""

    value: float
    is_accuracy: bool  # otherwise it is for the runs' own metric


@dataclass(frozen=True)
class Target:
    """A value of a score that has a goal."""

    score: Score
    value: float
    is_own: bool = True  # whether that score is the runs' own metric

    def __str__(self) -> str:
        if self.score.is_share:
            return formats.target(self.value) + f" {self.score.short}" * (not self.is_own)
        return f"{self.score.short} {self.value:g}"

    def is_reached_by(self, value: float | None) -> bool:
        return value is not None and self.score.goal is not None and reaches(value, self.value, self.score.goal)


def parse_target(accuracy: str | float | None = None, own: str | float | None = None) -> ChosenTarget | None:
    """From a target accuracy, such as 0.8, or from one for the runs' own metric. "80%" is always an accuracy."""
    require(accuracy is None or own is None, "Give either a target or a target accuracy, not both.")
    if accuracy is None and own is None:
        return None
    text = str(own if accuracy is None else accuracy).strip()
    if accuracy is None and not text.endswith("%"):
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(text)):
                return ChosenTarget(value, is_accuracy=False)
        raise Refused(f"The target is a value of the runs' metric, such as 0.8, not {text!r}.")
    with contextlib.suppress(ValueError):
        if 0 < (share := round(float(text.removesuffix("%")) / (100 if text.endswith("%") else 1), 10)) <= 1:
            return ChosenTarget(share, is_accuracy=True)
    raise Refused(f"The target accuracy is a share above 0 and up to 1, such as 0.8 or 80%, not {text!r}.")


def common_score(runs: Iterable[Summary]) -> Score | None:
    """Of the runs that were scored. None if their metrics differ."""
    return Score.common(run.score for run in runs if run.metric)


def find_target(variants: Sequence[Sequence[Summary]], chosen: ChosenTarget | None) -> Target | None:
    """From each variant's runs. Raises Refused if they cannot be judged by the chosen one."""
    runs = [run for seeds in variants for run in seeds if run.metric]
    if not runs:
        return None
    if chosen and chosen.is_accuracy:
        accuracies = [[s for s in (run.score, *run.other_scores) if s.is_share] for run in runs]
        require(any(accuracies), f"There is no accuracy to reach. Give --target as a value of '{runs[0].metric}'.")
        score = Score.common(score for own in accuracies for score in own) if all(accuracies) else None
    else:
        score = common_score(runs)
    if score is None:
        return None
    if chosen is None:
        return default_target(score, ([run.best_score for run in seeds] for seeds in variants))
    require(score.goal, no_goal(score.metric, "A target"))
    if score.is_share:
        parse_target(chosen.value)
    return Target(score, chosen.value, all(run.metric == score.metric for run in runs))


def default_target(score: Score, variants: Iterable[Iterable[float | None]]) -> Target | None:
    """From each variant's best scores by seed: the hardest round figure that all competitive ones reached.

    A variant that falls far short of the best has no say, or it would set a target that nobody wants.
    """
    sign = 1 if score.goal == "max" else -1
    scored = [known for seeds in variants if (known := [sign * best for best in seeds if best is not None])]
    if not (floors := [min(seeds) for seeds in scored]):
        return None
    lowest = min(floor for floor in floors if floor >= max(floors) - _COMPETITIVE * abs(max(floors)))
    return Target(score, rounded_to_easier(score, sign * lowest))


def rounded_to_easier(score: Score, value: float, digits: int = 3) -> float:
    """A share to a whole percent, and any other score to that many significant digits."""
    if score.is_share:
        return whole_percent(value) / 100
    return float(Context(digits, ROUND_FLOOR if score.goal == "max" else ROUND_CEILING).create_decimal(repr(value)))


def whole_percent(share: float) -> int:
    return max(percent for percent in range(101) if percent / 100 <= share)  # 100 * 0.29 is under 29
