"""One cumulative energy counter, from any meter that can be read without a break."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from device_agent.meters.base import Unreadable
from device_agent.meters.support.polling import ContinuousMeter, Poller, Readout, increase
from device_agent.meters.support.window import SUSPENDED_S, reason_of, suspended_s

_RESTING_PERIOD_S = 1.0  # a sample costs energy, so there are fewer between pieces of work
_SILENCE_S = 60.0  # two samples that lie this much further apart than they should say nothing of the time between


@dataclass(frozen=True, slots=True)
class Count:
    """The counter at one instant. Only the difference between two counts means anything."""

    at: float  # seconds since 1970
    joules: float = 0.0  # held to the meter's own counter, if it has one
    fine_joules: float = 0.0  # from the power where that is finer than the counter: for short windows
    unread_s: float = 0.0  # time whose energy is in neither
    away_s: float = 0.0  # time in which nobody read the meter, and its own counter went on
    away_joules: float = 0.0
    readout: Readout | None = None  # the latest
    drift_joules: float = 0.0  # of `joules` from the meter's own counter; one step of it at most

    def unread_until(self, now: float) -> "Count":
        return replace(self, at=now, unread_s=self.unread_s + now - self.at, readout=None)

    def advanced(self, meter: ContinuousMeter, readout: Readout, now: float, *, away: bool) -> "Count":
        """`away`: nobody watched the meter since this count, so it may have been reset, and its power is stale."""
        last, seconds = self.readout or Readout(), now - self.at
        counted = integrated = None
        if last.counters_joules and len(last.counters_joules) == len(readout.counters_joules):
            counted = increase(last.counters_joules, readout.counters_joules, () if away else meter.ranges_joules)
        if last.watts is not None and readout.watts is not None and not (away and counted is None):
            integrated = seconds * (last.watts + readout.watts) / 2
        if counted is None:
            if integrated is None:
                return replace(self.unread_until(now), readout=readout)
            joules, drift = integrated, self.drift_joules
        else:
            drift = self.drift_joules + (0.0 if integrated is None else integrated - counted)
            drift = max(-meter.step_joules, min(drift, meter.step_joules))
            joules = counted + drift - self.drift_joules
        fine = joules if away or integrated is None else integrated
        away_s, away_joules = self.away_s + away * seconds, self.away_joules + away * joules
        return Count(
            now, self.joules + joules, self.fine_joules + fine, self.unread_s, away_s, away_joules, readout, drift
        )


class EnergyCounter:
    """Polls a meter until it is closed. It never raises: time that could not be read is counted as unread.

    `earlier` is the last count of an earlier process, from which this one carries on.
    """

    def __init__(self, meter: ContinuousMeter, earlier: Count | None) -> None:
        self._meter, self._guard, self._line = meter, threading.Lock(), contextlib.ExitStack()
        self._read: Callable[[], Readout] | None = None
        self.working = False
        self.failure = ""  # why the latest readout failed, if it did
        self.last_failure = ""  # that stays, until its user clears it
        self._connect()
        self._suspended_s = suspended_s()
        # The time of day may jump, so it is asked only once, to bridge a restart.
        self._origin = max(meter.place.wall_clock(), earlier.at if earlier else 0.0) - meter.place.clock()
        self._count, self._away = earlier or Count(self._now()), True
        self.read()
        if earlier is None:
            self._count = Count(self._count.at, readout=self._count.readout)
        self._poller = Poller(self._poll, meter.period_s)

    def read(self) -> Count:
        """While a meter with a counter of its own fails, the count stands still: the next readout makes up for it."""
        with self._guard:
            if (slept_s := suspended_s() - self._suspended_s) > SUSPENDED_S:
                self._origin, self._suspended_s, self._away = self._origin + slept_s, self._suspended_s + slept_s, True
            readout, count = self._readout(), self._count
            now = max(count.at, self._now())
            if readout is not None:
                away = self._away or now - count.at > self._meter.period_s + _SILENCE_S
                self._count, self._away = count.advanced(self._meter, readout, now, away=away), False
            elif count.readout is None or not count.readout.counters_joules:
                self._count = count.unread_until(now)
            return self._count

    def close(self) -> Count:
        self._poller.stop()
        count = self.read()
        if self.failure:
            count = self._count = count.unread_until(max(count.at, self._now()))
        self._read = _closed
        with contextlib.suppress(Exception):
            self._line.close()
        return count

    def _now(self) -> float:
        return self._origin + self._meter.place.clock()

    def _connect(self) -> None:
        try:
            self._read = self._line.enter_context(self._meter.readouts())
        except Exception as error:  # a user's own meter can raise anything
            self.failure = self.last_failure = reason_of(error)

    def _readout(self) -> Readout | None:
        if self._read is None:
            return None
        try:
            readout = self._read().checked()
        except Exception as error:
            self.failure = self.last_failure = reason_of(error)
            return None
        self.failure = ""
        return readout

    def _poll(self) -> None:
        if self._read is None:
            self._connect()
        if self.working or self._now() - self._count.at >= _RESTING_PERIOD_S:
            self.read()


def _closed() -> Readout:
    raise Unreadable("The run has ended.")
