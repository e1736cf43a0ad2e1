"""Converts joules to grams, at a grid's intensity, and makes the ledger's rows."""

from dataclasses import dataclass, replace

from lowtide_core.accounting import units
from lowtide_core.accounting.cost import Cost
from lowtide_core.accounting.ledger import COMPUTING, CONNECTION, OVERRAN, WAKE_LOCK, Activity, Entry, Provenance
from lowtide_core.accounting.link import Direction, Link
from lowtide_core.accounting.power import DevicePower
from lowtide_core.grid.round_intensity import RoundIntensity
from lowtide_core.grid.signal import Uncovered


@dataclass(frozen=True)
class CarbonAccountant:
    """Prices work, traffic and sleep on one grid.

    `instant` is the real time, given only on the wall clock; otherwise the device's hours in the round apply.
    """

    intensity: RoundIntensity
    pue: float

    def traffic(
        self, round: int, activity: Direction, detail: str, size: int, link: Link, instant: float | None = None
    ) -> Entry:
        cost = Cost(link.joules(activity, size, self.pue), 0.0, "modelled", link.name)
        return self.price_work(round, activity, cost, instant, detail=detail, size=size)

    def connection(self, round: int, link: Link, instant: float | None = None) -> Entry:
        return self.price_work(
            round, "wake", Cost(link.connection_joules, 0.0, "modelled", link.name), instant, detail=CONNECTION
        )

    def wake_lock(self, round: int, power: DevicePower, seconds: float, instant: float | None) -> Entry:
        joules = power.awake_watts * seconds
        entry = Entry(round, "wake", detail=WAKE_LOCK, joules=joules, seconds=seconds, meter=power.hardware)
        return self.price_continuous(entry, seconds, instant)

    def price_continuous(self, entry: Entry, seconds: float, instant: float | None) -> Entry:
        """Prices energy that was drawn all through the last `seconds`, whatever the device's hours."""
        try:
            if instant is None:
                rate = self.intensity.throughout(entry.round)
            else:
                entry = replace(entry, start=max(0.0, instant - seconds), end=instant)
                rate = self.intensity.signal.actual(instant - seconds, instant)
        except Uncovered as error:
            return replace(entry, source="unknown", note=str(error))
        return replace(entry, grams=units.grams(entry.joules or 0.0, rate))

    def price_work(
        self,
        round: int,
        activity: Activity,
        cost: Cost,
        instant: float | None = None,
        *,
        attempt: int = 0,
        detail: str = "",
        size: int = 0,
    ) -> Entry:
        """Makes the row for a cost: its joules times the grid's intensity while they were drawn."""
        signal = self.intensity.signal
        grams, note = None, f"{cost.note} {stale}".strip() if (stale := signal.stale) else cost.note
        try:
            if cost.joules is not None:
                rate, fits = self.intensity.during(round, cost.seconds if activity in COMPUTING else 0.0, instant)
                grams, note = units.grams(cost.joules, rate), note if fits else f"{note} {OVERRAN}".strip()
        except Uncovered as error:
            note = str(error)
        source = "unknown" if grams is None else cost.source
        return Entry(
            round, activity, "", attempt, detail, cost.joules, grams, size, cost.seconds, 1,
            source, cost.meter, cost.covers, note, "extra", instant and instant - cost.seconds, instant,
        )  # fmt: skip

    def sleep(self, first: int, rounds: int, watts: float) -> Entry:
        seconds = rounds * self.intensity.clock.round_s
        grams, note = None, self.intensity.signal.stale
        try:
            grams = units.grams(watts * seconds, self.intensity.throughout(first, rounds))
        except Uncovered as error:
            note = str(error)
        last, joules = first + rounds - 1, watts * seconds
        source: Provenance = "unknown" if grams is None else "modelled"
        return Entry(
            last, "sleep", joules=joules, grams=grams, seconds=seconds, rounds=rounds, source=source, note=note
        )
