import math
import weakref
from collections.abc import Callable
from datetime import datetime
from typing import ClassVar
from zoneinfo import ZoneInfo

from lowtide_core.accounting.units import DAY_S, HOUR_S
from lowtide_core.grid.clock import GridClock, time_zone
from lowtide_core.grid.signal import Signal, Uncovered

ALL_HOURS = tuple(range(24))
_CACHED_ROUNDS = 4096

Span = tuple[float, float]
Hours = tuple[int, ...]  # of the local day


class RoundIntensity:
    """A grid's forecast and actual g/kWh in each round, over the hours in which a device may work."""

    _shared: ClassVar[weakref.WeakValueDictionary[object, "RoundIntensity"]] = weakref.WeakValueDictionary()

    def __init__(self, signal: Signal, clock: GridClock, zone: ZoneInfo, hours: Hours, cleanest_hour: bool) -> None:
        self.signal, self.clock, self._zone = signal, clock, zone
        self._hours, self._cleanest_hour = frozenset(hours), cleanest_hour
        self._fixed = signal.info.origin != "service"
        self._forecasts: dict[int, float] = {}
        self._actuals: dict[int, float] = {}
        self._whole_rounds: dict[int, float] = {}

    @classmethod
    def of(
        cls, signal: Signal, clock: GridClock, zone: str = "UTC", hours: Hours = ALL_HOURS, cleanest_hour: bool = False
    ) -> "RoundIntensity":
        """Devices with the same grid and hours get the same object, and so share its cached look-ups."""
        if (shared := cls._shared.get(key := (id(signal), clock, zone, hours, cleanest_hour))) is None:
            shared = cls._shared[key] = cls(signal, clock, time_zone(zone), hours, cleanest_hour)
        return shared

    def window(self, round: int) -> list[Span]:
        """The hours of the round in which the device would work. Empty if it is unavailable."""
        start, end = self.clock.stretch(round)
        hours: list[tuple[int, Span]] = []
        while start < end:
            local = datetime.fromtimestamp(start, self._zone)
            stop = min(end, math.floor(start) + HOUR_S - 60 * local.minute - local.second)
            hours.append((local.hour, (start, stop)))
            start = stop
        spans = [span for hour, span in hours if hour in self._hours]
        if not spans and self.clock.round_s >= DAY_S:  # a change of the clocks skipped its only hour
            spans = [span for hour, span in hours if (hour - 1) % 24 in self._hours]
        if self._cleanest_hour and spans:
            return [min(spans, key=lambda span: self.signal.forecast(*span))]
        return spans

    def forecast(self, round: int) -> float:
        """g/kWh over the window: infinite if there is none, NaN if the forecast does not reach it."""
        if (known := self._forecasts.get(round)) is not None:
            return known
        try:
            spans = self.window(round)
            value = _mean(self.signal.forecast, spans) if spans else math.inf
        except Uncovered:
            return math.nan
        return self._cache(self._forecasts, round, value)

    def actual(self, round: int) -> float:
        """g/kWh over the window, or over the round if there is none. Raises Uncovered."""
        if (known := self._actuals.get(round)) is not None:
            return known
        spans = self.window(round) or [self.clock.stretch(round)]
        return self._cache(self._actuals, round, _mean(self.signal.actual, spans))

    def throughout(self, first: int, rounds: int = 1) -> float:
        """g/kWh over whole rounds, day and night. Raises Uncovered."""
        total = 0.0
        for round in range(first, first + rounds):
            if (known := self._whole_rounds.get(round)) is None:
                known = self._cache(self._whole_rounds, round, self.signal.actual(*self.clock.stretch(round)))
            total += known
        return total / rounds

    def _cache(self, cache: dict[int, float], round: int, value: float) -> float:
        if self._fixed:
            if len(cache) >= _CACHED_ROUNDS:
                cache.clear()
            cache[round] = value
        return value


def _mean(look_up: Callable[[float, float], float], spans: list[Span]) -> float:
    total_s = sum(end - start for start, end in spans)
    return sum(look_up(start, end) * ((end - start) / total_s) for start, end in spans)
