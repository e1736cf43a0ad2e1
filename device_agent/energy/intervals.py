"""Splits what a whole-device meter counted into ledger rows that add up to it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from device_agent.meters import Meter
from device_agent.meters.support.counter import Count
from lowtide_core.accounting.cost import Cost
from lowtide_core.accounting.ledger import METER_FAILED, ON_SHELF, Activity, Boundary, Entry
from lowtide_core.accounting.power import DevicePower
from lowtide_core.limits import MAX_TEXT

_UNREAD = "the meter was not read, and has no counter that kept running: the agent was stopped, or the device suspended"


@dataclass(frozen=True, slots=True)
class CounterReading:
    """One reading of the meter's counter, with the joules of traffic and work that the ledger held by then."""

    count: Count
    traffic_joules: float
    work_joules: float  # above idle


@dataclass(frozen=True)
class Interval:
    """The interval between two readings of the counter, and what was counted in it."""

    start: CounterReading
    end: CounterReading

    @property
    def seconds(self) -> float:
        return self.end.count.at - self.start.count.at

    @property
    def unread_s(self) -> float:
        return self.end.count.unread_s - self.start.count.unread_s

    @property
    def away_s(self) -> float:
        return self.end.count.away_s - self.start.count.away_s

    @property
    def watched(self) -> bool:
        """Whether the meter was read all through it."""
        return self.seconds > 0 and not (self.unread_s or self.away_s)

    @property
    def traffic_joules(self) -> float:
        return self.end.traffic_joules - self.start.traffic_joules

    @property
    def work_joules(self) -> float:
        return self.end.work_joules - self.start.work_joules

    @property
    def fine_joules(self) -> float:
        return self.end.count.fine_joules - self.start.count.fine_joules

    @property
    def joules_without_traffic(self) -> float:
        return self.fine_joules - self.traffic_joules

    def as_cost(self, meter: Meter, idle_watts: float) -> Cost:
        """The cost of a piece of work that took the whole interval."""
        joules, note = max(0.0, self.joules_without_traffic), f"idle is {idle_watts:.4g} W"
        return Cost(joules, self.seconds, meter.source, meter.name, meter.covers, note, idle_watts, meter.scope)


@dataclass(slots=True)
class MeterTotals:
    """The running totals of a whole-device meter, which the device keeps across a restart."""

    leads: bool  # whether it reports the meter's total. Of the devices behind one meter, one does
    meter: str
    settled: CounterReading | None = None  # the ledger adds up to the counter as far as here
    latest: CounterReading | None = None
    working_since: CounterReading | None = None
    traffic_joules: float = 0.0  # in the ledger's rows so far
    work_joules: float = 0.0
    tail_joules: float = 0.0  # of the radio, and not yet in a row
    unattributed_joules: float = 0.0
    quiet_watts: list[float] = field(default_factory=list)  # of the latest intervals without work
    short_joules: float = 0.0  # above idle, of all work that was too short for the meter and has been measured in bulk
    short_s: float = 0.0
    pool: CounterReading | None = None  # where the window began that holds the short work below
    held: list[Entry] = field(default_factory=list)  # short work, kept from the ledger until that window closes
    held_until: float = 0.0  # when the last of it ended
    unseen_joules: float = 0.0  # of work while a failed counter stood still, which may yet count it


class Share(NamedTuple):
    """A part of an interval's energy that is neither work nor traffic."""

    activity: Activity
    joules: float
    seconds: float = 0.0
    measured: bool = True
    note: str = ""
    boundary: Boundary = "wall"

    def as_entry(self, round: int, meter: Meter) -> Entry:
        entry = Entry(round, self.activity, joules=self.joules, seconds=self.seconds, boundary=self.boundary)
        source = meter.source if self.measured else "modelled"
        return replace(entry, source=source, meter=meter.name, covers=meter.covers, note=self.note)


def shares_of(interval: Interval, idle_watts: float, power: DevicePower, failure: str = "") -> Iterator[Share]:
    """With the interval's work and traffic, the measured shares add up to the counter. Each second is in one share."""
    start, end = interval.start.count, interval.end.count
    unread_s, read_s = interval.unread_s, max(0.0, interval.seconds - interval.unread_s)
    shares = []
    if asleep_s := min(read_s, interval.away_s) * power.suspends:
        shares.append(Share("sleep", max(0.0, end.away_joules - start.away_joules), asleep_s))
    shares += _awake(read_s - asleep_s, idle_watts, power)
    yield from shares
    if read_s > 1e-3 or not unread_s:
        explained = interval.work_joules + interval.traffic_joules * (read_s / interval.seconds if unread_s else 1)
        yield Share("unattributed", end.joules - start.joules - explained - sum(share.joules for share in shares))
    if unread_s:
        asleep = power.suspends and not failure
        guesses = (
            [Share("sleep", power.rest_watts * unread_s, unread_s)] if asleep else _awake(unread_s, idle_watts, power)
        )
        note = failure_note(failure) if failure else _UNREAD
        yield from (share._replace(measured=False, note=note) for share in guesses)


def failure_note(cause: str) -> str:
    return f"{METER_FAILED}: {cause}"[:MAX_TEXT]


def share_of_member(interval: Interval) -> Share:
    """The leader's `unattributed` holds this device's work and traffic, so this takes them out again."""
    read = 1 - interval.unread_s / interval.seconds if interval.unread_s else 1
    return Share("unattributed", -interval.work_joules - interval.traffic_joules * read, measured=False, note=ON_SHELF)


def _awake(seconds: float, idle_watts: float, power: DevicePower) -> list[Share]:
    """A wake lock is the run's doing, so its part of the idle power is extra."""
    lock_watts = min(idle_watts, power.awake_watts) * power.wake_lock
    lock = Share("wake", lock_watts * seconds, measured=False, note="the wake lock's part of idle", boundary="extra")
    return [Share("idle", (idle_watts - lock_watts) * seconds, seconds), lock]
