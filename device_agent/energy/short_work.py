"""Work that is too short for a whole-device meter is measured in bulk, over a pool: one window that holds it all."""

from collections.abc import Iterator
from dataclasses import replace

from device_agent.energy.intervals import CounterReading, Interval, MeterTotals
from device_agent.meters import Meter
from device_agent.meters.cpu_time import assumed_core_watts
from device_agent.meters.support.window import TOO_SHORT
from lowtide_core.accounting.cost import WHOLE_DEVICE, Cost
from lowtide_core.accounting.ledger import ASSUMED_POWER, Entry
from lowtide_profiles.profile import Profile

_LONGEST_POOL = 10  # in the meter's shortest windows
_MAX_HELD = 16  # rows; the coordinator remembers only so many that are owed, and budgets wait for them


class ShortWork:
    """Holds back the rows of short work until their pool closes, and then prices them from its count.

    Together they never get more than the meter counted above idle in the pool.
    """

    def __init__(self, totals: MeterTotals, meter: Meter, profile: Profile | None) -> None:
        self._totals, self._meter, self._profile = totals, meter, profile
        self._note = f"{TOO_SHORT} {meter.name}"

    def add(self, interval: Interval, seconds: float, idle_watts: float) -> Cost:
        """The cost is provisional. The ledger knows it by its note, and holds its row."""
        totals, meter = self._totals, self._meter
        totals.pool, totals.held_until = totals.pool or interval.start, interval.end.count.at
        joules = (idle_watts + self._power()[0]) * seconds
        return Cost(joules, seconds, "modelled", meter.name, meter.covers, self._note, idle_watts, meter.scope)

    def is_due(self, reading: CounterReading) -> bool:
        """Once a meter that lags has caught up, or the pool is so long that its lag matters little."""
        totals, shortest_s = self._totals, self._meter.shortest_s
        return totals.pool is not None and (
            reading.count.at - totals.held_until >= shortest_s
            or Interval(totals.pool, reading).seconds >= _LONGEST_POOL * shortest_s
            or len(totals.held) >= _MAX_HELD
        )

    def close(self, reading: CounterReading, idle_watts: float, *, alone: bool) -> Iterator[Entry]:
        """The rows that were held. Where the meter saw other devices too, its count is only their upper bound."""
        totals = self._totals
        pool, held, totals.pool, totals.held = Interval(totals.pool or reading, reading), totals.held, None, []
        seconds = sum(row.seconds for row in held)
        away_joules = min(
            idle_watts * pool.away_s, reading.count.away_joules - pool.start.count.away_joules
        )  # or asleep
        rest_joules = idle_watts * (pool.seconds - pool.away_s) + away_joules
        counted = pool.joules_without_traffic - rest_joules - pool.work_joules
        if measured := alone and pool.watched:
            totals.short_joules, totals.short_s = totals.short_joules + counted, totals.short_s + seconds
        watts, basis = self._power()
        if not pool.unread_s and watts * seconds > max(0.0, counted):
            watts = max(0.0, counted) / seconds
            basis = "all that the meter counted" if measured else f"{basis}, cut to all that the meter counted"
        for row in held:
            scale = watts * row.seconds / row.joules if row.joules else 0.0
            note = row.note.replace(self._note, f"{self._note}: {watts:.3g} W above idle, {basis}", 1)
            yield replace(row, joules=scale * (row.joules or 0.0), grams=row.grams and scale * row.grams, note=note)

    def _power(self) -> tuple[float, str]:
        """Above idle, and where that figure is from."""
        totals, profile = self._totals, self._profile
        if totals.short_s and totals.short_joules > 0:
            return totals.short_joules / totals.short_s, "as the meter read over longer windows"
        if profile is not None and profile.scope in WHOLE_DEVICE and profile.active_watts > profile.idle_watts:
            return profile.active_watts - profile.idle_watts, f"as in the profile {profile.name}"
        return assumed_core_watts(self._meter.place), ASSUMED_POWER
