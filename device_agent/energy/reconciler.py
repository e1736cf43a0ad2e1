"""Reads a meter that sees the whole device through a whole run, and makes the device's ledger add up to it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from device_agent.config.device_config import DeviceConfig
from device_agent.energy.calibration import QUIET_S, Baseline, Calibration
from device_agent.energy.ledger import DeviceLedger
from device_agent.energy.radio import RadioTail
from device_agent.energy.seat import Seat
from device_agent.energy.tally import Mark, Stretch, Tally, share_of_member, shares_of
from device_agent.meters import ContinuousMeter
from device_agent.meters.cpu_time import assumed_core_watts
from device_agent.meters.support.counter import Count, EnergyCounter
from device_agent.meters.support.window import TOO_SHORT
from device_agent.runtime.state import RunState
from lowtide_core.accounting.cost import WHOLE_DEVICE, Cost
from lowtide_core.accounting.units import HOUR_S
from lowtide_core.runtime.coroutines import Cancelled, Condition, Coroutine, compute, wait_until
from lowtide_core.runtime.machine import Machine

_SAVE_S = 600.0  # saving each count would wear out an SD card
_MOST_UNATTRIBUTED = 0.05
_STOPPED = "the agent was stopped; this is what the meter counted above idle until it came back"


class Reconciler:
    """Work is what the counter rose by above idle and traffic. Rest and the remainder are recorded as the run goes."""

    def __init__(
        self, machine: Machine, device: DeviceConfig, run: RunState, ledger: DeviceLedger, meter: ContinuousMeter
    ) -> None:
        assert ledger.power is not None
        self._machine, self._run, self._ledger, self._meter, self._power = machine, run, ledger, meter, ledger.power
        self._profile = device.estimator.profile
        self._seat = Seat(meter, run.run, device.shares_details, run.tally.leads if run.tally else None)
        self._tally = run.tally = run.tally or Tally(self._seat.leads, meter.name)
        self._calibration = Calibration(self._tally, meter.shortest_s, meter.idle_watts, self._power.rest_watts)
        ledger.radio = RadioTail(self._tally, ledger.link, ledger.table, lambda: machine.port.now)
        self._counter: EnergyCounter | None = None
        self._changed, self._ready, self._working = Condition(), False, False
        self._on_closed: Callable[[], None] | None = None
        self.stood_in = False  # whether the latest work was recorded as expected, and not as read
        self._round, self._began = run.round, 0.0
        self._handle = machine.scheduler.start(self._follow())

    def ready(self) -> Coroutine[None]:
        """Waits until the idle power is known."""
        yield from wait_until(self._changed, lambda: self._ready)

    def close(self, then: Callable[[], None]) -> None:
        """Takes the last count, and records the last rows."""
        self._on_closed = then
        self._changed.notify_all()

    def cancel(self) -> None:
        self._handle.cancel()

    def reading(self, expected: Cost) -> Self:
        """A measurement of one piece of work. `expected` stands in where the meter cannot tell."""
        self._expected = expected
        return self

    def start(self, machine: Machine) -> Coroutine[None]:
        assert self._counter is not None
        self._working = self._counter.working = True
        self._tally.working_since = self._mark((yield from compute(self._counter.read)))
        self._calibration.close_pool(self._tally.working_since, alone=self._seat.alone)
        self._began, self._ledger.changed = machine.port.now, True

    def stop(self, machine: Machine) -> Coroutine[Cost]:
        tally, meter, counter, expected = self._tally, self._meter, self._counter, self._expected
        seconds = machine.port.now - self._began
        assert counter is not None and tally.working_since is not None
        stretch = Stretch(tally.working_since, self._mark((yield from compute(counter.read))))
        self._working, counter.working, tally.working_since = False, False, None
        short, self.stood_in = False, bool(counter.failure or stretch.unread_s or meter.shelf)
        if counter.failure or stretch.unread_s:
            cost = replace(expected, source="modelled", note=counter.failure or "the meter missed a part of it")
        elif meter.shelf:
            cost = expected
        elif short := stretch.seconds < meter.shortest_s:
            cost = self._cost_of_short(seconds)
        else:
            cost = stretch.as_cost(self._meter, self._calibration.idle_watts)
        joules = self._ledger.as_recorded(cost).joules or 0.0
        if short:
            self._calibration.note_short_work(stretch, joules)
        if not (stretch.unread_s and tally.leads):
            tally.work_joules += joules
        self._settle(self._mark(stretch.end.count))
        return cost

    def _follow(self) -> Coroutine[None]:
        tally, earlier = self._tally, self._tally.latest
        last = earlier.count if earlier else None
        if last is not None and tally.meter != self._meter.name:  # its owner has changed the meter
            last, tally.meter = replace(last, readout=None), self._meter.name
        counter = self._counter = yield from compute(lambda: EnergyCounter(self._meter, last))
        try:
            self._resume(earlier, self._mark((yield from compute(counter.read))))
            if not self._calibration.knows_idle:
                yield from self._measure_baseline(counter)
            self._ready = True
            self._changed.notify_all()
            while self._on_closed is None:
                yield from self._rest(counter, max(QUIET_S, self._meter.shortest_s))
        except Cancelled:
            yield from compute(counter.close)
        else:
            count = yield from compute(counter.close)
            self._ledger.record_traffic_and_idle(last_round := max(0, self._run.round - 1))
            self._settle(self._mark(count), last_round)
            if tally.leads and abs(tally.unattributed_joules) > _MOST_UNATTRIBUTED * count.joules and self._seat.alone:
                self._machine.notify(
                    f"{tally.unattributed_joules:.3g} J of the {count.joules:.3g} J that {self._meter.name} counted "
                    "are unattributed. Other programs may be at work, or the idle power or the link may be wrong."
                )
            self._on_closed()
        self._seat.leave()

    def _resume(self, earlier: Mark | None, mark: Mark) -> None:
        """Accounts for the time since the agent was stopped, and for the work that it was stopped in."""
        tally, run = self._tally, self._run
        if earlier is None:  # the traffic of joining came before the first count, and is no cause for a warning
            tally.settled, tally.unattributed_joules = Mark(mark.count, 0.0, 0.0), mark.traffic_joules
        elif tally.working_since is None:
            self._settle(earlier)
        if (entry := run.running) is not None:
            stretch = Stretch(tally.working_since or mark, mark)
            if stretch.seconds and not stretch.unread_s and not self._meter.shelf:
                cost = self._ledger.as_recorded(stretch.as_cost(self._meter, self._calibration.idle_watts))
                cost = replace(cost, seconds=0.0, source="modelled", note=_STOPPED)  # nobody knows when it ended
                tally.work_joules += cost.joules or 0.0
                self._ledger.record_work(entry.round, entry.activity, entry.attempt, cost)
            else:
                self._ledger.record(entry)
        if earlier is not None:
            self._settle(self._mark(mark.count), awake=entry is not None)
        run.running = tally.working_since = None
        self._ledger.changed = True

    def _measure_baseline(self, counter: EnergyCounter) -> Coroutine[None]:
        assert self._tally.latest is not None
        self._machine.notify("Resting, so that the meter can read the idle power. That takes a minute at most.")
        baseline = Baseline(self._tally.latest, self._meter.shortest_s)
        while pause_s := baseline.pause_s():
            if (yield from wait_until(self._changed, lambda: self._on_closed, self._machine.port.now + pause_s)):
                return
            baseline.note(self._mark((yield from compute(counter.read))))
        self._calibration.note_rest(baseline.stretch, alone=self._seat.alone)

    def _rest(self, counter: EnergyCounter, seconds: float) -> Coroutine[None]:
        """Waits, and then takes a count unless the device is at work."""
        tally, port = self._tally, self._machine.port
        if (yield from wait_until(self._changed, lambda: self._on_closed, port.now + seconds)) or self._working:
            return
        count = yield from compute(counter.read)
        if self._working or tally.latest is None or tally.settled is None:
            return
        stretch, alone = Stretch(tally.latest, self._mark(count)), self._seat.alone
        if stretch.seconds >= 0.9 * seconds:
            self._calibration.note_rest(stretch, alone=alone)
        self._calibration.close_pool(stretch.end, alone=alone)
        if self._run.round != self._round or count.at - tally.settled.count.at >= HOUR_S:
            self._settle(stretch.end)
        elif count.at // _SAVE_S != stretch.start.count.at // _SAVE_S:
            self._ledger.changed = True

    def _mark(self, count: Count) -> Mark:
        tally = self._tally
        if not self._power.on_shelf and self._seat.on_shelf:
            self._power = self._ledger.power = replace(self._power, on_shelf=True)
        tally.latest = Mark(count, tally.traffic_joules + self._ledger.unrecorded_joules(), tally.work_joules)
        return tally.latest

    def _cost_of_short(self, seconds: float) -> Cost:
        meter, profile, idle_watts = self._meter, self._profile, self._calibration.idle_watts
        if (watts := self._calibration.short_watts) is not None:
            basis = "as the meter read over earlier work"
        elif profile is not None and profile.scope in WHOLE_DEVICE:
            watts, basis = max(0.0, profile.active_watts - profile.idle_watts), f"as in the profile {profile.name}"
        else:
            watts, basis = assumed_core_watts(meter.place), "assumed"
        note = f"{TOO_SHORT} {meter.name}: its time at {watts:.4g} W above idle, {basis}"
        joules = (idle_watts + watts) * seconds
        return Cost(joules, seconds, "modelled", meter.name, meter.covers, note, idle_watts, meter.scope)

    def _settle(self, mark: Mark, round: int | None = None, *, awake: bool = False) -> None:
        """Records the rest and the remainder up to this mark. `awake`: no gap in the counts was a suspend."""
        tally, meter, run = self._tally, self._meter, self._run
        assert tally.settled is not None and self._counter is not None
        stretch, tally.settled, self._round = Stretch(tally.settled, mark), mark, run.round
        shares = [share_of_member(stretch)]
        if tally.leads:
            power = replace(self._power, suspends=False) if awake else self._power
            shares = list(shares_of(stretch, self._calibration.idle_watts, power, self._counter.failure))
        round = min(run.round, run.config.rounds - 1) if round is None else round
        for share in shares:
            tally.unattributed_joules += share.joules * (share.activity == "unattributed")
            if share.joules or share.seconds:
                self._ledger.record_throughout(share.as_entry(round, meter), stretch.seconds)
        self._ledger.changed = True
