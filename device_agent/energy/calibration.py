"""Learns a device's idle power from the run itself."""

from itertools import pairwise, starmap
from statistics import fmean, pstdev

from device_agent.energy.intervals import CounterReading, Interval, MeterTotals

QUIET_S = 30.0  # the shortest interval that tells the idle power, unless that is steady

_STEADY_S = (2.0, 5.0)  # the least and the most that a meter's window can ask of a steady baseline
_STEADY = 0.004  # its standard error, as a share, if each second tells something new
_PAUSES_S = (0.2, 0.27, 0.23, 0.3)  # unequal, or a counter's equal steps could pass for a steady power
_MEAN_PAUSE_S = fmean(_PAUSES_S)
_QUIET_INTERVALS = 16
_NOISE = 0.1  # a quiet interval that is further from the lower quartile was disturbed
_MAX_TRAFFIC = 0.02  # of a quiet interval's energy


class Baseline:
    """The first measurement of idle power, before a run's work. It is short if the power is steady.

    Give it a reading after each pause that it asks for. Some runs never rest again, so an error here stays in all their
    work.
    """

    def __init__(self, first: CounterReading, shortest_s: float) -> None:
        self._readings, self._least_s = [first], min(max(shortest_s, _STEADY_S[0]), _STEADY_S[1])
        self._pauses = 0

    @property
    def interval(self) -> Interval:
        """From the counter's first step to its last, since a step may be a large part of the whole."""
        steps = [interval.end for interval in self._intervals() if interval.fine_joules]
        ends = steps if len(steps) > 1 else self._readings
        return Interval(ends[0], ends[-1])

    def pause_s(self) -> float:
        """0 once it is long enough."""
        watts = [
            interval.joules_without_traffic / interval.seconds for interval in self._intervals() if interval.watched
        ]
        seconds = _MEAN_PAUSE_S * (len(self._readings) - 1)
        steady = not watts or pstdev(watts) < _STEADY * fmean(watts) * seconds**0.5
        enough = seconds >= (self._least_s if steady else QUIET_S)
        return 0.0 if enough else _PAUSES_S[self._pauses % len(_PAUSES_S)]

    def note(self, reading: CounterReading) -> None:
        """It begins afresh while the radio is still up from joining, whose energy is only modelled."""
        latest, self._pauses = Interval(self._readings[-1], reading), self._pauses + 1
        if latest.traffic_joules > _STEADY * latest.fine_joules and _MEAN_PAUSE_S * self._pauses < QUIET_S:
            self._readings.clear()
        self._readings.append(reading)

    def _intervals(self) -> list[Interval]:
        return list(starmap(Interval, pairwise(self._readings)))


class Calibration:
    """The running estimate of a device's idle power, from the intervals in which it does no work.

    `given_watts` is an idle power that the owner has set. `assumed_watts` holds until one is measured.
    """

    def __init__(self, totals: MeterTotals, given_watts: float | None, assumed_watts: float) -> None:
        self._totals = totals
        self._given_watts, self._assumed_watts = given_watts, assumed_watts

    @property
    def knows_idle(self) -> bool:
        return self._given_watts is not None or bool(self._totals.quiet_watts)

    @property
    def idle_watts(self) -> float:
        """The mean of the quiet intervals near their lower quartile, since other programs can only add to one."""
        if self._given_watts is not None:
            return self._given_watts
        if not (quiet := sorted(self._totals.quiet_watts)):
            return self._assumed_watts
        return fmean(watts for watts in quiet if abs(watts / quiet[len(quiet) // 4] - 1) <= _NOISE)

    def note_rest(self, interval: Interval, *, alone: bool) -> None:
        """Of an interval without work. Where other devices may have worked in it, it can only lower the idle power."""
        joules = interval.joules_without_traffic
        if not interval.watched or joules <= 0 or self._totals.pool is not None:
            return
        quiet = interval.traffic_joules <= _MAX_TRAFFIC * joules
        if not self.knows_idle or (quiet and (alone or joules / interval.seconds < self.idle_watts)):
            self._totals.quiet_watts = [*self._totals.quiet_watts, joules / interval.seconds][-_QUIET_INTERVALS:]
