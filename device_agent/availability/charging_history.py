"""When a device is usually on its charger. The history lies in its own folder, and is never sent."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from statistics import fmean

from device_agent.runtime.state_dir import load_stored
from lowtide_core.files import write_atomically
from lowtide_core.grid.round_intensity import ALL_HOURS
from lowtide_core.protocol import records

FORMAT = 1
_KEPT_DAYS = 28
_MIN_DAYS = 3  # on which an hour was seen, before it is judged
_USUAL = 0.7


@dataclass
class Hour:
    """How often the device was seen charging in one hour of one day."""

    day: int  # the local date's ordinal
    hour: int
    looks: int = 0
    charging: int = 0


@dataclass
class ChargingHistory:
    """The recent hours in which the device charged, from which its availability is learnt."""

    format: int
    seen: list[Hour] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "ChargingHistory":
        return load_stored(path, cls, FORMAT, "the hours are learnt afresh")

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(path, records.pack(self), durable=True, mode=0o600)

    def note(self, local: datetime, charging: bool) -> None:
        day = local.toordinal()
        if not self.seen or (self.seen[-1].day, self.seen[-1].hour) != (day, local.hour):
            # Counted in hours seen, not by date, since a Pi may boot with a clock that is years out.
            self.seen = [*self.seen[1 - 24 * _KEPT_DAYS :], Hour(day, local.hour)]
        self.seen[-1].looks += 1
        self.seen[-1].charging += charging

    def hours(self) -> tuple[int, ...]:
        """Those mostly spent charging, or else the likeliest. All of them, until there is something to go by."""
        by_hour = {hour: [seen for seen in self.seen if seen.hour == hour] for hour in ALL_HOURS}
        known = {hour: days for hour, days in by_hour.items() if len(days) >= _MIN_DAYS}
        shares = {hour: fmean(seen.charging / max(1, seen.looks) for seen in days) for hour, days in known.items()}
        best = max(shares.values(), default=0.0)
        return tuple(hour for hour, share in shares.items() if share >= min(_USUAL, best)) if best else ALL_HOURS
