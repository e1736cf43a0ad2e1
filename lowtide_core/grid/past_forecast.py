"""Forecasts a trace from its own past, so that no strategy sees the future."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from lowtide_core.accounting.units import DAY_S
from lowtide_core.grid.clock import GridClock
from lowtide_core.grid.series import Series, Trace
from lowtide_core.grid.signal import Signal

DESCRIPTION = "the mean of its past week, by time of day"

_DAYS = 7
_SLOTS = 96  # of a day
_SLOT_S = DAY_S / _SLOTS
_CACHED_FORECASTS = 256


class MeanDay:
    """A forecast that repeats every day: the mean of the week before an instant, by quarter of an hour.

    A time of day that the week lacks takes the mean of the others, and in a gap of days the week before the gap counts.
    With no past at all, every time takes the value at the instant, and Uncovered is raised if there is none.
    """

    def __init__(self, actuals: Series, instant: float) -> None:
        self._origin = instant - _DAYS * DAY_S
        if (last := actuals.starts.searchsorted(instant)) == 0:
            means = np.full(_SLOTS, actuals.mean(instant, instant))
        else:
            self._origin -= max(0, (instant - float(actuals.ends[last - 1])) // DAY_S) * DAY_S
            first = actuals.ends.searchsorted(self._origin, side="right")
            # Running totals at each period's start and end, from which any slot's share can be read.
            bounds = np.column_stack([actuals.starts[first:last], actuals.ends[first:last]]).ravel()
            lengths, edges = np.diff(bounds)[::2], self._origin + _SLOT_S * np.arange(_DAYS * _SLOTS + 1)
            seconds, totals = (
                np.diff(np.interp(edges, bounds, np.append(0, np.cumsum(each)).repeat(2)[1:-1]))
                .reshape(_DAYS, _SLOTS)
                .sum(axis=0)
                for each in (lengths, lengths * actuals.values[first:last])
            )
            overall = np.full(_SLOTS, totals.sum() / seconds.sum())
            means = np.divide(totals, seconds, out=overall, where=seconds > 1e-3)
        self._means: list[float] = means.tolist()
        self._totals = [0.0, *itertools.accumulate(self._means)]

    def mean(self, start: float, end: float) -> float:
        """g/kWh over [start, end). It is rounded, so that equal forecasts tie whatever their times."""
        first, last = (start - self._origin) / _SLOT_S, (end - self._origin) / _SLOT_S
        if last <= math.floor(first) + 1:
            return round(self._means[math.floor(first) % _SLOTS], 6)
        return round((self._total(last) - self._total(first)) / (last - first), 6)

    def _total(self, slots: float) -> float:
        days, slot = divmod(math.floor(slots), _SLOTS)
        return days * self._totals[-1] + self._totals[slot] + slots % 1 * self._means[slot]


@dataclass(frozen=True, eq=False)
class PastForecastTrace(Trace):
    """A Trace that is forecast from its own past, and not from its `forecasts`."""

    _made: dict[float, MeanDay] = field(default_factory=dict, init=False, repr=False)

    def forecast(self, start: float, end: float) -> float:
        self.actual(start, end)  # a time that the trace does not cover has no forecast either
        return self.made_at(start).mean(start, end)

    def made_at(self, instant: float) -> MeanDay:
        if (known := self._made.get(instant)) is None:
            if len(self._made) >= _CACHED_FORECASTS:
                self._made.clear()
            known = self._made[instant] = MeanDay(self.actuals, instant)
        return known

    def forecast_rounds(self, clock: GridClock, round: int) -> range:
        """The rounds that share this round's forecast, which is made as the first of them opens.

        A new forecast wakes every device. So there is one in each `clock.forecast_every` rounds, and one each when a
        trace that began with the run has its first day and its first week.
        """
        first, every = round - round % clock.forecast_every, clock.forecast_every
        begins_s = float(self.actuals.starts[0]) - clock.start
        made_in = [first, first + every, *(math.ceil((begins_s + days * DAY_S) / clock.round_s) for days in (1, _DAYS))]
        return range(max(each for each in made_in if each <= round), min(each for each in made_in if each > round))


def as_forecast_in_run(signal: Signal, clock: GridClock) -> Signal:
    """The signal, with the forecast that a run on this clock gives it."""
    if isinstance(signal, PastForecastTrace) and clock.foresight:
        return Trace(signal.info, signal.actuals, signal.forecasts)
    if isinstance(signal, Trace) and signal.short_range and clock.plans_ahead and not clock.foresight:
        return PastForecastTrace(signal.info, signal.actuals, signal.forecasts)
    return signal
