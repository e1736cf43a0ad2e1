"""A recorded signal: values that each hold for one period."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lowtide_core.errors import Refused
from lowtide_core.grid.signal import Basis, SignalInfo, Uncovered, format_time

_STEADY_ROWS = 6  # so many equal steps in a row are a coarser interval of the trace, and fewer are gaps


@dataclass(frozen=True, eq=False)
class Series:
    """Periods are sorted and do not overlap. There may be gaps between them."""

    label: str
    starts: NDArray[np.float64]
    ends: NDArray[np.float64]
    values: NDArray[np.float64]

    @classmethod
    def of(
        cls, label: str, starts: NDArray[np.float64], ends: NDArray[np.float64], values: NDArray[np.float64]
    ) -> "Series":
        """From sorted, distinct starts. A period that runs into the next is cut short."""
        return cls(label, starts, np.minimum(ends, np.append(starts[1:], np.inf)), values)

    @classmethod
    def from_periods(cls, label: str, periods: Iterable[tuple[float, float, float]]) -> "Series":
        """From (start, end, value) in any order. Of those with the same start, the last counts."""
        latest = {period[0]: period for period in periods}
        return cls.of(label, *np.array(sorted(latest.values()), float).reshape(-1, 3).T.copy())

    def periods(self) -> list[tuple[float, float, float]]:
        return list(zip(self.starts.tolist(), self.ends.tolist(), self.values.tolist(), strict=True))

    def mean(self, start: float, end: float) -> float:
        if not len(self.starts):
            raise Uncovered(f"{self.label} has no values.")
        end = max(end, start + 1e-3)
        first = int(self.ends.searchsorted(start, side="right"))
        last = int(self.starts.searchsorted(end, side="left"))
        starts, ends = self.starts[first:last], self.ends[first:last]
        weights = np.minimum(ends, end) - np.maximum(starts, start)
        if weights.sum() < end - start - 1e-4:
            reached = np.concatenate([[start], ends])
            gaps = np.flatnonzero(starts > reached[:-1])
            raise Uncovered(
                f"{self.label} has no value for {format_time(reached[gaps[0] if len(gaps) else -1])}; "
                f"it runs from {format_time(self.starts[0])} to {format_time(self.ends[-1])}."
            )
        return float((weights / weights.sum()) @ self.values[first:last])


def usual_periods(starts: NDArray[np.float64]) -> NDArray[np.float64]:
    """How long each row holds, when only starts are given: until the next row, unless that leaves a gap."""
    distinct, places = np.unique(starts, return_inverse=True)
    steps = np.diff(distinct)
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    runs = np.cumsum(np.diff(steps, prepend=0) != 0)
    held = np.where((steps < 1.5 * usual) | (np.bincount(runs)[runs] >= _STEADY_ROWS), steps, 0)
    # A row before a gap, and the last one, hold as long as the latest row that had a successor.
    held = np.concatenate([[usual], held, [0]])
    latest = np.maximum.accumulate(np.where(held > 0, np.arange(len(held)), 0))
    periods: NDArray[np.float64] = held[latest][1:][places]
    return periods


def join(label: str, parts: Sequence[Series]) -> Series:
    """Parts may overlap only where they agree."""
    if len(parts) == 1:
        return replace(parts[0], label=label)
    seen: dict[float, tuple[float, str]] = {}
    for part in parts:
        for start, _, value in part.periods():
            before, other = seen.setdefault(start, (value, part.label))
            if before != value:
                raise Refused(f"{other} and {part.label} differ at {format_time(start)}. Leave one of them out.")
    return Series.from_periods(label, (period for part in parts for period in part.periods()))


@dataclass(frozen=True, eq=False)
class Readings:
    """What one file or one reply holds. None stands for what it does not say."""

    actuals: Series | None
    forecasts: Series | None
    basis: Basis | None = None
    marginal: bool | None = None
    zone: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Trace:
    """A Signal made of recorded actual values and forecasts."""

    info: SignalInfo
    actuals: Series
    forecasts: Series
    short_range: bool = False  # each forecast was made shortly before its time, so nobody may plan far ahead on them
    stale = ""

    def actual(self, start: float, end: float) -> float:
        return self.actuals.mean(start, end)

    def forecast(self, start: float, end: float) -> float:
        return self.forecasts.mean(start, end)
