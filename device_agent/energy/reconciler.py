"""Reads a meter that sees the whole device through a whole run, and makes the device's ledger add up to it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from device_agent.config.device_config import DeviceConfig
from device_agent.energy.calibration import QUIET_S, Baseline, Calibration
from device_agent.energy.intervals import (
    CounterReading,
    Interval,
    MeterTotals,
    failure_note,
    share_of_member,
    shares_of,
)
from device_agent.energy.ledger import DeviceLedger
from device_agent.energy.radio import RadioTail
from device_agent.energy.sharing import MeterSharing
from device_agent.energy.short_work import ShortWork
from device_agent.meters import ContinuousMeter
from device_agent.meters.support.counter import Count, EnergyCounter
from device_agent.runtime.state import RunState
from lowtide_core.accounting.cost import Cost
from lowtide_core.accounting.units import HOUR_S
from lowtide_core.runtime.coroutines import Cancelled, Condition, Coroutine, compute, wait_until
from lowtide_core.runtime.machine import Machine

_SAVE_S = 600.0  # saving each count would wear out an SD card
_MAX_UNATTRIBUTED = 0.05
_STOPPED = "the agent was stopped; this is what the meter counted above idle until it came back"


class Reconciler:
    """Divides a whole-device meter's count among work, traffic, idle time and an `unattributed` remainder.

    Work is what the counter rose by above idle and traffic. Idle time and the remainder are recorded as the run goes.
    """

    def __init__(
        self, machine: Machine, device: DeviceConfig, run: RunState, ledger: DeviceLedger, meter: ContinuousMeter
    ) -> None:
        assert ledger.power is not None
        self._machine, self._run, self._ledger, self._meter, self._power = machine, run, ledger, meter, ledger.power
        self._sharing = MeterSharing(meter, run.run, device.shares_details, run.tally.leads if run.tally else None)
        self._totals = run.tally = run.tally or MeterTotals(self._sharing.leads, meter.name)
        self._calibration = Calibration(self._totals, meter.idle_watts, self._power.rest_watts)
        self._short_work = ShortWork(self._totals, meter, device.estimator.profile)
        self._told_failure, self._told_of_sharing = "", False
        ledger.radio = RadioTail(self._totals, ledger.link, ledger.table, lambda: machine.port.now)
        self._counter: EnergyCounter | None = None
        self._changed, self._ready, self._working = Condition(), False, False
        self._on_closed: Callable[[], None] | None = None
        self.stood_in = False  # whether the latest work was recorded as expected, and not as read
        self._round, self._began = run.round, 0.0
        self._handle = machine.scheduler.start(self._read_through_run())

    def ready(self) -> Coroutine[None]:
        """Waits until the idle power is known."""
        yield from wait_until(self._changed, lambda: self._ready)

    def close(self, then: Callable[[], None]) -> None:
        """Takes the last count, and records the last rows."""
        self._on_closed = then
        self._changed.notify_all()

    def cancel(self) -> None:
        if self._totals.latest is not None:
            self._close_pool(self._totals.latest, early=True)
        self._handle.cancel()

    def measurement(self, expected: Cost) -> Self:
        """A measurement of one piece of work. `expected` stands in where the meter cannot tell."""
        self._expected = expected
        return self

    def start(self, machine: Machine) -> Coroutine[None]:
        assert self._counter is not None
        self._working = self._counter.working = True
        self._totals.working_since = self._close_pool(self._reading((yield from compute(self._counter.read))))
        self._began, self._ledger.changed = machine.port.now, True

    def stop(self, machine: Machine) -> Coroutine[Cost]:
        totals, meter, counter, expected = self._totals, self._meter, self._counter, self._expected
        seconds = machine.port.now - self._began
        assert counter is not None and totals.working_since is not None
        interval = Interval(totals.working_since, self._reading((yield from compute(counter.read))))
        self._working, counter.working, totals.working_since = False, False, None
        short, self.stood_in = False, bool(counter.failure or interval.unread_s or meter.shelf)
        if counter.failure or interval.unread_s:
            note = failure_note(counter.last_failure) if counter.last_failure else "the meter missed a part of it"
            cost = replace(expected, source="modelled", note=note)
        elif meter.shelf:
            cost = expected
        elif short := interval.seconds < meter.shortest_s:
            cost = self._short_work.add(interval, seconds, self._calibration.idle_watts)
        else:
            cost = interval.as_cost(self._meter, self._calibration.idle_watts)
        joules = self._ledger.as_recorded(cost).joules or 0.0
        if counter.failure and not interval.unread_s:
            totals.unseen_joules += joules
        elif not (short or interval.unread_s):
            totals.work_joules += joules
        self._settle(self._reading(interval.end.count))
        return cost

    def _read_through_run(self) -> Coroutine[None]:
        totals, earlier = self._totals, self._totals.latest
        last = earlier.count if earlier else None
        if last is not None and totals.meter != self._meter.name:  # its owner has changed the meter
            last, totals.meter = replace(last, readout=None), self._meter.name
        counter = self._counter = yield from compute(lambda: EnergyCounter(self._meter, last))
        try:
            self._resume(earlier, self._reading((yield from compute(counter.read))))
            if not self._calibration.knows_idle:
                yield from self._measure_baseline(counter)
            self._ready = True
            self._changed.notify_all()
            while self._on_closed is None:
                yield from self._count_while_idle(counter, max(QUIET_S, self._meter.shortest_s))
        except Cancelled:
            yield from compute(counter.close)
        else:
            count = yield from compute(counter.close)
            self._ledger.record_traffic_and_idle(last_round := max(0, self._run.round - 1))
            self._settle(self._close_pool(self._reading(count), early=True), last_round)
            if (
                totals.leads
                and abs(totals.unattributed_joules) > _MAX_UNATTRIBUTED * count.joules
                and self._sharing.alone
            ):
                self._machine.notify(
                    f"{totals.unattributed_joules:.3g} J of the {count.joules:.3g} J that {self._meter.name} counted "
                    "are unattributed. Other programs may be at work, or the idle power or the link may be wrong."
                )
            self._on_closed()
        self._sharing.leave()

    def _resume(self, earlier: CounterReading | None, reading: CounterReading) -> None:
        """Accounts for the time since the agent was stopped, and for the work that it was stopped in."""
        totals, run = self._totals, self._run
        if earlier is None:  # the traffic of joining came before the first count, and is no cause for a warning
            totals.settled, totals.unattributed_joules = CounterReading(reading.count, 0.0, 0.0), reading.traffic_joules
        elif totals.working_since is None:
            self._settle(earlier)
        if (entry := run.running) is not None:
            interval = Interval(totals.working_since or reading, reading)
            if interval.seconds and not interval.unread_s and not self._meter.shelf:
                cost = self._ledger.as_recorded(interval.as_cost(self._meter, self._calibration.idle_watts))
                cost = replace(cost, seconds=0.0, source="modelled", note=_STOPPED)  # nobody knows when it ended
                totals.work_joules += cost.joules or 0.0
                self._ledger.record_work(entry.round, entry.activity, entry.attempt, cost)
            else:
                self._ledger.record(entry)
        if earlier is not None:
            self._settle(self._reading(reading.count), awake=entry is not None)
        run.running = totals.working_since = None
        self._ledger.changed = True

    def _measure_baseline(self, counter: EnergyCounter) -> Coroutine[None]:
        assert self._totals.latest is not None
        self._machine.notify("Resting, so that the meter can read the idle power. That takes a minute at most.")
        baseline = Baseline(self._totals.latest, self._meter.shortest_s)
        while pause_s := baseline.pause_s():
            if (yield from wait_until(self._changed, lambda: self._on_closed, self._machine.port.now + pause_s)):
                return
            baseline.note(self._reading((yield from compute(counter.read))))
        self._calibration.note_rest(baseline.interval, alone=self._sharing.alone)

    def _count_while_idle(self, counter: EnergyCounter, seconds: float) -> Coroutine[None]:
        """Waits, and then takes a count unless the device is at work."""
        totals, port = self._totals, self._machine.port
        if (yield from wait_until(self._changed, lambda: self._on_closed, port.now + seconds)) or self._working:
            return
        count = yield from compute(counter.read)
        if self._working or totals.latest is None or totals.settled is None:
            return
        interval, alone = Interval(totals.latest, self._reading(count)), self._sharing.alone
        if interval.seconds >= 0.9 * seconds:
            self._calibration.note_rest(interval, alone=alone)
        reading = self._close_pool(interval.end)
        if self._run.round != self._round or count.at - totals.settled.count.at >= HOUR_S:
            self._settle(reading)
        elif count.at // _SAVE_S != interval.start.count.at // _SAVE_S:
            self._ledger.changed = True

    def _reading(self, count: Count) -> CounterReading:
        totals = self._totals
        if not self._power.on_shelf and self._sharing.on_shelf:
            self._power = self._ledger.power = replace(self._power, on_shelf=True)
        if totals.unseen_joules and totals.latest is not None and count.at > totals.latest.count.at:
            totals.work_joules += totals.unseen_joules * (count.unread_s == totals.latest.count.unread_s)
            totals.unseen_joules = 0.0
        self._notify_once()
        totals.latest = CounterReading(
            count, totals.traffic_joules + self._ledger.unrecorded_joules(), totals.work_joules
        )
        return totals.latest

    def _close_pool(self, reading: CounterReading, *, early: bool = False) -> CounterReading:
        """Records the pooled short work, if that is due. Returns the reading, updated to include that work."""
        if not (self._short_work.is_due(reading) or (early and self._totals.pool)):
            return reading
        for row in self._short_work.close(reading, self._calibration.idle_watts, alone=self._sharing.alone):
            self._totals.work_joules += row.joules or 0.0
            self._ledger.record(row)
        self._ledger.changed = True
        return self._reading(reading.count)

    def _notify_once(self) -> None:
        """Tells the owner that the meter is shared, and of each new cause of its failure."""
        name, failure = self._meter.name, self._counter.last_failure if self._counter else ""
        if failure and failure != self._told_failure:
            self._told_failure = failure
            self._machine.notify(f"The meter {name} failed, and what it misses is modelled. {failure}")
        if not self._told_of_sharing and self._sharing.shared:
            self._told_of_sharing, who = True, "This one" if self._sharing.leads else "The other"
            self._machine.notify(
                f"Another agent on this machine is behind the same meter, {name}. {who} reports its total. "
                "If the meters are separate, give each a shared_as of its own."
            )

    def _settle(self, reading: CounterReading, round: int | None = None, *, awake: bool = False) -> None:
        """Records idle, sleep and the remainder up to this reading. `awake`: no gap in the counts was a suspend."""
        totals, meter, run, counter = self._totals, self._meter, self._run, self._counter
        assert totals.settled is not None and counter is not None
        interval = Interval(totals.settled, reading)
        if counter.failure and not interval.unread_s:  # its count stands still, and the next readout makes up for it
            return
        failure = counter.failure or ("" if self._power.suspends and not awake else counter.last_failure)
        totals.settled, self._round, counter.last_failure = reading, run.round, counter.failure
        shares = [share_of_member(interval)]
        if totals.leads:
            power = replace(self._power, suspends=False) if awake else self._power
            shares = list(shares_of(interval, self._calibration.idle_watts, power, failure))
        round = min(run.round, run.config.rounds - 1) if round is None else round
        for share in shares:
            totals.unattributed_joules += share.joules * (share.activity == "unattributed")
            if share.joules or share.seconds:
                self._ledger.record_throughout(share.as_entry(round, meter), interval.seconds)
        self._ledger.changed = True
