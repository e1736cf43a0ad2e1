"""One measurement, from a meter's start to a cost that says what it is."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from device_agent.meters.base import Meter, MeterError, Unreadable
from device_agent.meters.support.lock import RETRY_S, MeterLock
from lowtide_core.accounting.cost import Cost
from lowtide_core.limits import MAX_TEXT
from lowtide_core.mqtt.suspender import boot_clock

SUSPENDED_S = 1.0
MAX_JOULES = 1e12
TOO_SHORT = "too short for"  # in the note of such a cost


class Measurement:
    """One measurement, which starts at once. The caller holds the meter's lock. A failure is a cost without joules."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._failure: Exception | None = None
        if meter.includes_idle and meter.rest_watts is None:
            with contextlib.suppress(Exception):  # if the meter is broken, the window itself will say how
                meter.seen_idle_watts = meter.watts()
        try:
            meter.start()
        except Exception as error:  # a user's own meter can raise anything
            self._failure = error
        self._began, self._suspended_s = meter.place.clock(), suspended_s()

    @property
    def seconds(self) -> float:
        return self._meter.place.clock() - self._began

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def close(self, calls: int = 1) -> Cost:
        """The cost of one of the `calls` equal pieces of work in the window."""
        meter, seconds = self._meter, self.seconds
        unknown = Cost(None, seconds / calls, "unknown", meter.name, meter.covers, scope=meter.scope)
        if self._failure is not None:
            return replace(unknown, note=reason_of(self._failure))
        try:
            energy = meter.stop(self._began, self._began + seconds)
            if not 0 <= energy.joules < MAX_JOULES:
                raise Unreadable(f"The meter read {energy.joules} J.")
        except Exception as error:
            return replace(unknown, note=self._flaw(seconds) or reason_of(error))
        if flaw := self._flaw(seconds):
            return replace(unknown, note=flaw)
        joules, notes = float(energy.joules) / calls, [energy.note]
        if meter.includes_idle and (idle_watts := meter.rest_watts) is not None:
            if (above := joules - idle_watts * unknown.seconds) < 0:
                meter.seen_idle_watts = None  # something else was at work when it was read, so it is read again
            notes.append(f"{max(0.0, above):.6g} J above idle ({idle_watts:.4g} W)")
            unknown = replace(unknown, idle_watts=idle_watts)
        return replace(unknown, joules=joules, source=meter.source, note="; ".join(filter(None, notes))[:MAX_TEXT])

    def _flaw(self, seconds: float) -> str:
        meter = self._meter
        if seconds < meter.shortest_s:
            return (
                f"{seconds:.3g} s is {TOO_SHORT} {meter.name}, which needs {meter.shortest_s:g} s. "
                "Use a profile instead: `lowtide profile record` repeats the work until it is long enough."
            )
        return "The device was suspended meanwhile." if suspended_s() - self._suspended_s > SUSPENDED_S else ""


def measure(meter: Meter, work: Callable[[], object], *, at_least_s: float | None = None) -> Cost:
    """The cost of one call of `work`, which is repeated for `at_least_s`: by default, as long as the meter needs."""
    wanted_s = meter.shortest_s if at_least_s is None else at_least_s
    turn = MeterLock(meter.shared_as)
    while not turn.take():
        time.sleep(RETRY_S)
    try:
        window, calls = Measurement(meter), 0
        try:
            while calls == 0 or (window.seconds < wanted_s and not window.failed):
                calls += 1
                work()
        finally:
            cost = window.close(max(calls, 1))
    finally:
        turn.release()
    return cost


def suspended_s() -> float:
    """How long the device has slept since it booted. Meters miss that time, and counters may restart."""
    return boot_clock() - time.monotonic()


def reason_of(error: Exception) -> str:
    return (str(error) if isinstance(error, MeterError) else f"{type(error).__name__}: {error}")[:MAX_TEXT]
