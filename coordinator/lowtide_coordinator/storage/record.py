"""Reads a run's record. It may be read while the run goes on, by any number of processes."""

import contextlib
import json
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from lowtide_coordinator.accounting.cohort_rows import for_each_device
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.devices.registry import Cohorts, places_of, simulated_names
from lowtide_coordinator.storage.migration import upgrade_tables
from lowtide_coordinator.storage.progress import Progress, RoundRecord
from lowtide_core.accounting.coefficients import Accounting, Coefficient, Coefficients, load_coefficients
from lowtide_core.accounting.cost import Hardware
from lowtide_core.accounting.ledger import COMPUTING, Boundary, Entry
from lowtide_core.errors import Refused, require
from lowtide_core.grid.clock import GridClock, parse_duration
from lowtide_core.protocol import records
from lowtide_core.protocol.records import Malformed
from lowtide_core.runtime.policy import RunKind

FORMAT = 2
DATABASE = "run.sqlite"

# A run that is under way is unfinished, and so is one whose coordinator was killed.
Status: TypeAlias = Literal["finished", "unfinished", "cancelled", "failed"]

_BY_ROUND = """
SELECT min(round, ?), total(grams) FILTER (WHERE activity = 'training'), total(grams) FILTER (WHERE boundary = 'extra'),
       total(bytes) FILTER (WHERE activity = 'upload'), total(bytes) FILTER (WHERE activity = 'download'),
       total(bytes) FILTER (WHERE activity = 'peer')
FROM ledger WHERE round >= ? AND round < ? GROUP BY 1
"""
_BY_ORIGIN = """
SELECT activity, source, meter, covers, note, boundary, count(*), sum(grams), total(joules), total(seconds)
FROM ledger WHERE round < ? GROUP BY 1, 2, 3, 4, 5, 6
"""
_BY_DEVICE = f"""
SELECT device, total(joules), total(seconds) FILTER (WHERE activity IN {COMPUTING})
FROM ledger WHERE activity != 'server' GROUP BY device
"""
_TRAININGS = """
SELECT round, device, sum(grams), CASE count(joules) WHEN count(grams) THEN sum(joules) END
FROM ledger WHERE activity = 'training' AND device != '' GROUP BY round, device, attempt
"""


@dataclass(frozen=True)
class Description:
    """What a run is, fixed when it starts. It is also the run folder's experiment.json."""

    format: int
    kind: RunKind
    experiment: dict[str, Any]
    hashes: dict[str, str]  # of the data, the model's layout, and each trace, profile and file of code
    grids: list[dict[str, Any]]
    clock_start: float
    notes: list[str]
    versions: dict[str, str]
    mode_info: dict[str, Any] = field(default_factory=dict)
    stage_starts: list[int] = field(default_factory=list)  # rounds, in continual learning
    accounting: Accounting = "savazzi"
    coefficients: dict[str, list[float]] = field(default_factory=dict)  # low, central and high
    assumed_devices: list[tuple[Hardware, float]] = field(default_factory=list)  # each with a training's seconds

    @property
    def clock(self) -> GridClock:
        return GridClock(self.clock_start, parse_duration(self.experiment["clock"]["round"]))

    def coefficient_table(self) -> Coefficients:
        """Those that the run was priced with. Format 1 has none, and takes today's ranges."""
        return {
            n: Coefficient(low, mid, high) for n, (low, mid, high) in self.coefficients.items()
        } or load_coefficients()


class RoundTotals(NamedTuple):
    """The sums of one round's ledger rows."""

    grams_training: float = 0.0
    grams_total: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    bytes_peer: int = 0


class OriginTotals(NamedTuple):
    """The ledger's rows that were obtained in one and the same way."""

    activity: str
    source: str
    meter: str
    covers: str
    note: str
    boundary: Boundary
    rows: int
    grams: float | None
    joules: float
    seconds: float


class DeviceTotals(NamedTuple):
    """The sums of one device's ledger rows."""

    joules: float = 0.0
    computing_s: float = 0.0


class Record:
    """A run's SQLite database. Every total in the summary, the CSV files and the report is a query here."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    @classmethod
    def open(cls, folder: Path) -> Self:
        path = folder / DATABASE
        require(path.is_file(), f"{folder} is not a run's folder: it has no {DATABASE}.")
        with contextlib.ExitStack() as on_error:
            database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
            on_error.push(record := cls(database))
            try:
                if (found := record.format) == 1:
                    upgrade_tables(database, "temp")
            except (sqlite3.DatabaseError, Malformed) as error:
                raise Refused(f"{path} cannot be read: {error}.") from error
            require(1 <= found <= FORMAT, f"{path} has format {found}, and this Lowtide reads up to {FORMAT}.")
            on_error.pop_all()
        return record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    @property
    def format(self) -> int:
        return int(self.database.execute("PRAGMA user_version").fetchone()[0])

    def value(self, key: str) -> Any:
        row = self.database.execute("SELECT value FROM properties WHERE key = ?", (key,)).fetchone()
        return None if row is None else row[0]

    def description(self) -> Description:
        return Description(**json.loads(self.value("description")))

    def progress(self) -> Progress:
        return records.unpack(self.value("progress"), Progress)

    def status(self) -> tuple[Status, str]:
        """With why it ended, or whom it waits for."""
        if self.value("exported"):
            return "finished", self.progress().ended
        progress, stopped = self.progress(), self.value("stopped")
        if progress.aborted and (progress.finished or stopped):
            return progress.aborted, progress.ended
        return (stopped, self.value("cause")) if stopped else ("unfinished", progress.waiting)

    def can_resume(self) -> bool:
        """False once it has finished, has been aborted, or has come to its end with nothing trained."""
        untrained = self.progress().finished and not any(round.merged for round in self.rounds())
        return not (self.value("exported") or untrained or (self.progress().aborted and self.progress().finished))

    def devices(self) -> list[DeviceRecord]:
        """One record stands for all that are left of a cohort."""
        rows = self.database.execute("SELECT record FROM devices ORDER BY device_index")
        return [records.unpack(record, DeviceRecord) for (record,) in rows]

    def cohorts(self) -> Cohorts | None:
        """None if every device was simulated, or was real."""
        stored = self.value("cohorts")
        return None if stored is None else np.frombuffer(stored, "<u4").astype(np.intp)

    def fleet(self, devices: list[DeviceRecord] | None = None) -> dict[str, DeviceRecord]:
        """Every device that has joined, in order, with its record or its cohort's. `devices` saves reading them."""
        devices = self.devices() if devices is None else devices
        if (cohorts := self.cohorts()) is None or not devices:
            return {device.name: device for device in devices if device.name}
        places = places_of(devices, cohorts).tolist()
        return dict(zip(simulated_names(len(cohorts)), map(devices.__getitem__, places), strict=True))

    def rounds(self, first: int = 0) -> list[RoundRecord]:
        rows = self.database.execute("SELECT record FROM committed_rounds WHERE round >= ? ORDER BY round", (first,))
        return [records.unpack(record, RoundRecord) for (record,) in rows]

    def ledger_rows(self) -> Iterator[tuple[Any, ...]]:
        """In the order of Entry's fields. Far quicker than `ledger` for a large run."""
        return self.database.execute("SELECT * FROM ledger ORDER BY round, device, activity, attempt, detail")

    def ledger(self) -> Iterator[Entry]:
        return (Entry(*row) for row in self.ledger_rows())

    def ledger_by_device(self) -> Iterator[Entry]:
        """With each row of a cohort divided among its devices, as if all had been simulated."""
        if (cohorts := self.cohorts()) is None:
            return self.ledger()
        return for_each_device(self.ledger(), self.fleet(), cohorts)

    def total_grams(self) -> float:
        return float(self.database.execute("SELECT total(grams) FROM ledger WHERE boundary = 'extra'").fetchone()[0])

    def totals_by_round(self, first: int, end: int) -> list[RoundTotals]:
        """What was spent on a round that never ran, such as a sleeper's waking, counts in the last one that did."""
        progress = self.progress()
        last = max(0, progress.round - 1) if progress.ended else end
        rows = self.database.execute(_BY_ROUND, (last, first, math.inf if last < end else end))
        found = {round: RoundTotals(training, total, *map(int, sizes)) for round, training, total, *sizes in rows}
        return [found.get(round, RoundTotals()) for round in range(first, end)]

    def totals_by_origin(self, before_round: float = math.inf) -> list[OriginTotals]:
        return [OriginTotals(*row) for row in self.database.execute(_BY_ORIGIN, (before_round,))]

    def device_totals(self) -> defaultdict[str, DeviceTotals]:
        return defaultdict(
            DeviceTotals, {name: DeviceTotals(*sums) for name, *sums in self.database.execute(_BY_DEVICE)}
        )

    def totals_by_source(self) -> tuple[dict[tuple[str, str], list[float]], Counter[str], Counter[str]]:
        """Each extra row's grams by activity and source, to sum exactly; then unknown rows and bytes by activity."""
        grams, unknown, sent = defaultdict(list), Counter[str](), Counter[str]()
        query = "SELECT activity, source, grams, bytes FROM ledger WHERE boundary = 'extra' OR grams IS NULL"
        for activity, source, value, size in self.database.execute(query):
            sent[activity] += size
            if value is None:
                unknown[activity] += 1
            else:
                grams[activity, source].append(value)
        return grams, unknown, sent

    def rows_noting(self, text: str) -> int:
        return int(self.database.execute("SELECT count(*) FROM ledger WHERE instr(note, ?)", (text,)).fetchone()[0])

    def trainings(self) -> Iterator[tuple[int, str, float | None, float | None]]:
        """The round, device, grams and joules of each attempt."""
        return self.database.execute(_TRAININGS)
