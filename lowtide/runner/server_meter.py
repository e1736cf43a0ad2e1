"""Measures the coordinator's computations with one of the agent's meters: `server.meter`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from device_agent.energy.calibration import QUIET_S, Baseline, Calibration
from device_agent.energy.intervals import CounterReading, Interval, MeterTotals, failure_note, shares_of
from device_agent.meters import ContinuousMeter, Measurement, Meter
from device_agent.meters.cpu_time import CpuTime
from device_agent.meters.support.counter import EnergyCounter
from device_agent.meters.support.factory import open_working_meter
from device_agent.meters.support.window import TOO_SHORT
from lowtide_coordinator.accounting.server_meter import ServerReading
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_core.accounting.cost import WHOLE_DEVICE, Cost
from lowtide_core.accounting.power import DevicePower
from lowtide_core.errors import require

T = TypeVar("T")

_ALWAYS_ON = DevicePower("pc", 1.0, 0.0)


class WorkMeter:
    """Reads a window for each computation. One that gives no figure is modelled from its CPU time."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._cpu_time = meter, CpuTime(meter.place)
        self._work: dict[tuple[str, str], Cost] = {}  # summed, by source and meter
        self._joules = 0.0  # of all its work so far

    def measure(self, call: Callable[[], T]) -> T:
        close, cpu_time = self._open(), Measurement(self._cpu_time)
        try:
            return call()
        finally:
            modelled, cost = cpu_time.close(), close().as_recorded("physical")
            if cost.joules is None:
                short = cost.seconds < self._meter.shortest_s and (TOO_SHORT in cost.note or not cost.note)
                why = f"{TOO_SHORT} {self._meter.name}" if short else failure_note(cost.note)
                cost = replace(modelled, note=f"{why}; {modelled.note}")
            else:  # the meter's own note is of this window alone
                cost = replace(cost, note=cost.note if cost.source == "modelled" else "")
            self._add(cost)

    def read(self, round: int) -> ServerReading:
        work, self._work = list(self._work.values()), {}
        return ServerReading(work, [])

    def _open(self) -> Callable[[], Cost]:
        """Starts a window, and returns what closes it."""
        return Measurement(self._meter).close

    def _add(self, cost: Cost) -> None:
        joules, key = cost.joules or 0.0, (cost.source, cost.meter)
        self._joules += joules
        if (before := self._work.get(key)) is not None:
            cost = replace(cost, joules=joules + (before.joules or 0.0), seconds=cost.seconds + before.seconds)
        self._work[key] = cost


class WholeServerMeter(WorkMeter):
    """Reads one counter through the whole run. `alone`: no agent runs behind it, so its rest is the server's."""

    def __init__(self, meter: ContinuousMeter, counter: EnergyCounter, *, alone: bool) -> None:
        super().__init__(meter)
        self._counter, self._alone = counter, alone
        self._calibration = Calibration(MeterTotals(True, meter.name), meter.idle_watts, 0.0)
        self._settled = self._reading()
        if not self._calibration.knows_idle:
            baseline = Baseline(self._settled, meter.shortest_s)
            while pause_s := baseline.pause_s():
                time.sleep(pause_s)
                baseline.note(self._reading())
            self._calibration.note_rest(baseline.interval, alone=True)
        require(self._calibration.knows_idle, f"The meter {meter.name} read nothing at rest. {counter.failure}")

    def read(self, round: int) -> ServerReading:
        meter, interval = self._meter, Interval(self._settled, self._reading())
        if self._counter.failure and not interval.unread_s:  # the next readout makes up for it
            return super().read(round)
        self._settled, failure = interval.end, self._counter.last_failure
        shares = shares_of(interval, self._calibration.idle_watts, _ALWAYS_ON, failure)
        rest = [replace(share.as_entry(round, meter), detail="server") for share in shares if share.joules]
        return super().read(round)._replace(rest=rest if self._alone else [])

    def _open(self) -> Callable[[], Cost]:
        meter, counter, quiet = self._meter, self._counter, Interval(self._latest, self._reading())
        if quiet.seconds >= max(QUIET_S, meter.shortest_s):
            self._calibration.note_rest(quiet, alone=self._alone)
        counter.working = True

        def close() -> Cost:
            interval, counter.working = Interval(quiet.end, self._reading()), False
            if (failed := bool(counter.failure or interval.unread_s)) or interval.seconds < meter.shortest_s:
                return Cost(None, interval.seconds, "unknown", meter.name, note=counter.last_failure * failed)
            return interval.as_cost(meter, self._calibration.idle_watts)

        return close

    def _reading(self) -> CounterReading:
        self._latest = CounterReading(self._counter.read(), 0.0, self._joules)
        return self._latest


@contextlib.contextmanager
def open_server_meter(resolved: ResolvedExperiment) -> Iterator[WorkMeter | None]:
    """It reads the idle power at once, so open it before anything else begins to work. A replay reads no meter."""
    if (words := resolved.experiment.server.meter) is None or not resolved.policy.real_time:
        yield None
        return
    meter = open_working_meter(words)
    require(not meter.shelf, "server.meter must see the server alone, so it cannot be a shelf's.")
    require(meter.cheap, f"The meter {meter.name} is too slow to read for each of the server's computations.")
    if isinstance(meter, ContinuousMeter) and meter.scope in WHOLE_DEVICE:
        with contextlib.closing(EnergyCounter(meter, None)) as counter:
            yield WholeServerMeter(meter, counter, alone=resolved.policy.real_devices)
    else:
        Measurement(meter).close()  # which reads the idle power
        yield WorkMeter(meter)
