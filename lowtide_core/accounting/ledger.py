"""A row of the ledger, with the activities and notes that devices and the coordinator both use."""

import operator
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Literal, TypeAlias, get_args

from lowtide_core.accounting import units
from lowtide_core.accounting.link import Direction
from lowtide_core.errors import Refused
from lowtide_core.grid.signal import STALE

Activity: TypeAlias = Literal[
    "training", "evaluation", "collection", "masking", "upload", "download", "peer", "network", "wake", "supply",
    "server", "idle", "sleep", "unattributed", "infrastructure",
]  # fmt: skip
# "extra" rows are what the run causes on hardware that is on anyway, and "wall" rows are that hardware's baseline.
# The total at the wall is the sum of both.
Boundary: TypeAlias = Literal["extra", "wall"]
Provenance: TypeAlias = Literal["measured", "replayed", "modelled", "unknown"]

COMPUTING: tuple[Activity, ...] = ("training", "evaluation", "collection", "masking")
TRANSFERS: tuple[Direction, ...] = get_args(Direction)
COMMUNICATION: tuple[Activity, ...] = (*TRANSFERS, "network")
CONNECTION = "connection"  # the detail of a `wake` row for connecting once
WAKE_LOCK = "wake lock"  # that of one for the seconds that a phone's lock was held, where the phone times it
TAIL = "tail"  # that of one for the time that a radio stayed up after its packets
CPU_TIME_MODEL = "cpu-time model"  # the meter of a row that is modelled from CPU time
ON_SERVER_GRID = "on the coordinator's grid"  # begins the note of a row whose device's grid is not known
ON_SHELF = "its work and traffic are in the total of a meter that another device reports"
METER_FAILED = "the meter failed"  # begins the note of a row that is modelled for that reason
ASSUMED_POWER = "at an assumed power"  # in the note of work that was too short for its meter, and has no profile
STOPPED = "the agent was stopped"
OVERRAN = "it did not fit in the device's hours, and is priced over all the time that it took"
BLURRED = "blurred, and not yet corrected"
# The detail of what a device adds to each blurred row as the run ends. Its note, one of these two, replaces BLURRED.
CORRECTION = "correction"
CORRECTED = "blurred, and scaled to the device's total"
ROUNDED = f"{CORRECTED}, which is rounded at random"

_PUBLIC_NOTES = (METER_FAILED, ASSUMED_POWER, STALE, OVERRAN, STOPPED)
_ABSURD = 1e15  # keeps sums of many rows finite, and within SQLite's integers
_LAST_INSTANT = 4e10  # in the year 3237


@dataclass(frozen=True, slots=True)
class Entry:
    """One row of the ledger. `grams` is None when it is unknown, and `joules` also when the device keeps it private."""

    round: int
    activity: Activity
    device: str = ""  # empty for the server, and for traffic summed over the fleet
    attempt: int = 0
    detail: str = ""  # the activity's sub-type, such as payload, connection or averaging
    joules: float | None = None
    grams: float | None = None
    bytes: int = 0
    seconds: float = 0.0
    rounds: int = 1  # an interval of sleep covers this many, ending with `round`
    source: Provenance = "modelled"
    meter: str = ""
    covers: str = ""
    note: str = ""
    boundary: Boundary = "extra"
    start: float | None = None  # seconds since 1970, where it is known more closely than its rounds say
    end: float | None = None

    def __post_init__(self) -> None:
        if not (
            0 <= self.bytes < _ABSURD
            and 0 <= self.seconds < _ABSURD
            and (-_ABSURD if self.activity in ("unattributed", "supply") else 0) <= (self.joules or 0) < _ABSURD
            and 0 <= (self.start or 0) <= (self.end or 0) < _LAST_INSTANT
            and abs(self.grams or 0) < _ABSURD
            and 1 <= self.rounds <= self.round + 1
        ):
            raise Refused("a ledger entry is out of range")

    @property
    def grams_per_kwh(self) -> float | None:
        """The intensity that it was priced at, if it tells."""
        return self.grams / units.grams(self.joules, 1) if self.joules and self.grams is not None else None

    def with_device(self, device: str) -> "Entry":
        # dataclasses.replace takes five times as long, and this runs for every row.
        return Entry(
            self.round, self.activity, device, self.attempt, self.detail, self.joules, self.grams, self.bytes,
            self.seconds, self.rounds, self.source, self.meter, self.covers, self.note, self.boundary, self.start,
            self.end,
        )  # fmt: skip

    def without_details(self) -> "Entry":
        """What leaves a device that does not share its details.

        Computing gives its grams alone. The rest gives only its amount, for the coordinator to price,
        because grams beside a known number of bytes or seconds would give the intensity away.
        """
        if self.activity in COMPUTING and self.activity != "masking":  # whose seconds anyone can work out
            note = "; ".join(known for known in _PUBLIC_NOTES if known in self.note)
            note = note or "the device's own ledger.csv says why" * (self.source == "unknown")
            return Entry(self.round, self.activity, "", self.attempt, grams=self.grams, source=self.source, note=note)
        seconds = self.seconds if self.detail == WAKE_LOCK or self.activity == "masking" else 0.0
        return Entry(
            self.round, self.activity, detail=self.detail, bytes=self.bytes, seconds=seconds, rounds=self.rounds
        )


def as_iso(instant: float | None) -> str:
    return "" if instant is None else datetime.fromtimestamp(instant, UTC).isoformat(timespec="milliseconds")


COLUMNS = tuple(field.name for field in fields(Entry))
as_row = operator.attrgetter(*COLUMNS)
