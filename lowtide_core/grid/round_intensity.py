import math
import weakref
from collections.abc import Callable
from datetime import datetime
from typing import ClassVar, TypeVar
from zoneinfo import ZoneInfo

from lowtide_core.accounting.units import DAY_S, HOUR_S
from lowtide_core.grid.clock import GridClock, time_zone
from lowtide_core.grid.past_forecast import PastForecastTrace, as_forecast_in_run
from lowtide_core.grid.signal import Signal, Uncovered
from lowtide_core.grid.timetable import Span, Timetable, joined
from lowtide_core.limits import MAX_ROUNDS

ALL_HOURS = tuple(range(24))
_CACHED_ROUNDS = 4096

Hours = tuple[int, ...]  # of the local day
K = TypeVar("K")
V = TypeVar("V")


class RoundIntensity:
    """A grid's forecast and actual g/kWh in each round, over the hours in which a device may work."""

    _shared: ClassVar[weakref.WeakValueDictionary[object, "RoundIntensity"]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        signal: Signal,
        clock: GridClock,
        zone: ZoneInfo,
        hours: Hours,
        cleanest_hour: bool,
        timetable: Timetable | None = None,
    ) -> None:
        self._source = signal  # held, since `of` knows it by its id
        self.signal, self.clock, self._zone = as_forecast_in_run(signal, clock), clock, zone
        self._past = self.signal if isinstance(self.signal, PastForecastTrace) else None
        self._hours, self._cleanest_hour, self._timetable = frozenset(hours), cleanest_hour, timetable
        self._fixed = signal.info.origin != "service"
        self._spans: dict[int, list[Span]] = {}
        self._forecast_starts: dict[int, int] = {}
        self._forecasts: dict[tuple[int, int], float] = {}  # by round, and the round in which it was made
        self._actuals: dict[int, float] = {}
        self._whole_rounds: dict[int, float] = {}

    @classmethod
    def of(
        cls,
        signal: Signal,
        clock: GridClock,
        zone: str = "UTC",
        hours: Hours = ALL_HOURS,
        cleanest_hour: bool = False,
        timetable: Timetable | None = None,
    ) -> "RoundIntensity":
        """Devices with the same grid and hours get the same object, and so share its cached look-ups."""
        if (shared := cls._shared.get(key := (id(signal), clock, zone, hours, cleanest_hour, timetable))) is None:
            shared = cls._shared[key] = cls(signal, clock, time_zone(zone), hours, cleanest_hour, timetable)
        return shared

    def forecast_rounds(self, round: int) -> range:
        """The rounds that share this round's forecast. That is all of them, unless it is made from a trace's past."""
        return range(MAX_ROUNDS + 1) if self._past is None else self._past.forecast_rounds(self.clock, round)

    def window(self, round: int) -> list[Span]:
        """The hours of the round in which the device would work. Empty if it is unavailable."""
        return self._window(round, self._made_in(round))

    def forecast(self, round: int, as_of: int | None = None) -> float:
        """g/kWh over the window: infinite if there is none, NaN if the forecast does not reach it.

        `as_of` is the round in which it is asked, by default that same round.
        """
        key = round, self._made_in(round if as_of is None else as_of)
        if (known := self._forecasts.get(key)) is not None:
            return known
        try:
            if (spans := self._window(*key)) and self._past is not None:
                self.actual(round)  # work that the ledger could not price is not offered
            value = _mean(self._look_up(key[1]), spans) if spans else math.inf
        except Uncovered:
            return math.nan
        return self._cache(self._forecasts, key, value)

    def actual(self, round: int) -> float:
        """g/kWh over the window, or over the round if there is none. Raises Uncovered."""
        if (known := self._actuals.get(round)) is not None:
            return known
        spans = self.window(round) or [self.clock.interval(round)]
        return self._cache(self._actuals, round, _mean(self.signal.actual, spans))

    def during(self, round: int, seconds: float, end: float | None) -> tuple[float, bool]:
        """g/kWh for work that took this long, and whether it fitted in the window. Raises Uncovered.

        `end` is when it ended, on the wall clock. On any other, work that does not fit began as the window opened.
        """
        if end is not None:
            own_s = sum(b - a for a, b in self.own_hours(end - seconds, end))
            return self.signal.actual(end - seconds, end), own_s > seconds - 1
        spans = self.window(round) if seconds else []
        if not spans or seconds <= sum(b - a for a, b in spans):
            return self.actual(round), True
        return self.signal.actual(spans[0][0], spans[0][0] + seconds), False

    def longest_s(self, round: int, enough_s: float) -> float:
        """The longest that the device can work without a break from some time in the round, up to about `enough_s`."""
        start, end = self.clock.interval(round)
        intervals = joined(self.own_hours(start, end + min(enough_s, 366 * DAY_S) + 1))
        return max((stop - begin for begin, stop in intervals if begin < end), default=0.0)

    def throughout(self, first: int, rounds: int = 1) -> float:
        """g/kWh over whole rounds, day and night. Raises Uncovered."""
        total = 0.0
        for round in range(first, first + rounds):
            if (known := self._whole_rounds.get(round)) is None:
                known = self._cache(self._whole_rounds, round, self.signal.actual(*self.clock.interval(round)))
            total += known
        return total / rounds

    def _made_in(self, round: int) -> int:
        if self._past is None:
            return 0
        if (known := self._forecast_starts.get(round)) is None:
            known = self._cache(self._forecast_starts, round, self.forecast_rounds(round).start)
        return known

    def _look_up(self, made_in: int) -> Callable[[float, float], float]:
        return self.signal.forecast if self._past is None else self._past.made_at(self.clock.interval(made_in)[0]).mean

    def _window(self, round: int, made_in: int) -> list[Span]:
        if (spans := self._spans.get(round)) is None:
            spans = self._cache(self._spans, round, self.own_hours(*self.clock.interval(round)))
        if self._cleanest_hour and spans:
            forecast = self._look_up(made_in)
            return [min(spans, key=lambda span: forecast(*span))]
        return spans

    def own_hours(self, start: float, end: float) -> list[Span]:
        """The parts of that time in which the device may work."""
        whole_day = end - start >= DAY_S
        hours: list[tuple[int, Span]] = []
        while start < end:
            local = datetime.fromtimestamp(start, self._zone)
            stop = min(end, math.floor(start) + HOUR_S - 60 * local.minute - local.second)
            hours.append((local.hour, (start, stop)))
            start = stop
        spans = [span for hour, span in hours if hour in self._hours]
        if not spans and whole_day:  # a change of the clocks skipped its only hour
            spans = [span for hour, span in hours if (hour - 1) % 24 in self._hours]
        return spans if self._timetable is None else [part for span in spans for part in self._timetable.within(*span)]

    def _cache(self, cache: dict[K, V], key: K, value: V) -> V:
        if self._fixed:
            if len(cache) >= _CACHED_ROUNDS:
                cache.clear()
            cache[key] = value
        return value


def _mean(look_up: Callable[[float, float], float], spans: list[Span]) -> float:
    total_s = sum(end - start for start, end in spans)
    return sum(look_up(start, end) * ((end - start) / total_s) for start, end in spans)
