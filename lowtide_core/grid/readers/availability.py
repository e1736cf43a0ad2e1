"""An availability trace: for each device, the periods in which it may work."""

import math
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowtide_core.accounting.units import DAY_S
from lowtide_core.errors import Refused, require
from lowtide_core.grid.clock import GridClock
from lowtide_core.grid.readers.layouts import layout_of
from lowtide_core.grid.readers.periods import read_periods
from lowtide_core.grid.readers.table import CsvTable, read_table
from lowtide_core.grid.signal import format_time
from lowtide_core.grid.spec import SignalSpec
from lowtide_core.grid.timetable import Span, Timetable
from lowtide_core.spreadsheets.names import spaced, words
from lowtide_core.spreadsheets.numbers import is_missing_cell
from lowtide_core.spreadsheets.text import read_text

_DEVICE = re.compile(r"((device|client|phone|node|user)( (id|name))?|id|guid|name)")
_STATE = re.compile(r"(is )?(available|availability|online|state|status)")
_FORM = "An availability trace has the headings device,start,end, and rows like 0,2024-01-02T22:00Z,2024-01-03T06:00Z."


@dataclass(frozen=True)
class AvailabilityTrace:
    """The timetables of a file's devices, in the natural order of their names."""

    timetables: dict[str, Timetable]

    def indices_in(self, devices: int) -> list[int] | None:
        """Its devices' places in a simulated fleet of that size. None unless all its names are the fleet's own."""
        matches = (re.fullmatch(r"device-(\d{1,9})", name) for name in self.timetables)
        indices = [int(match[1]) for match in matches if match]
        return indices if len(set(indices)) == len(self.timetables) and max(indices) < devices else None

    def describe(self, devices: int) -> str:
        """How its devices are dealt to a fleet of that size."""
        count = len(self.timetables)
        if self.indices_in(devices) is not None:
            rest = f" The other {devices - count} are never available." * (count < devices)
            return f"The availability trace names {count} of the fleet's devices.{rest}"
        rest = "" if count == devices else " and reused" if count < devices else f"; {count - devices} are left over"
        return f"The availability trace has {count} device(s), which are dealt in turn to the fleet's {devices}{rest}."

    def check_covers(self, clock: GridClock, rounds: int) -> None:
        """Raises Refused if a round lies wholly before or after the trace."""
        tables = self.timetables.values()
        first, last = min(table.spans[0][0] for table in tables), max(table.spans[-1][1] for table in tables)
        require(
            first < clock.interval(0)[1] and clock.interval(rounds - 1)[0] < last,
            f"The run lasts from {' to '.join(map(format_time, clock.interval(0, rounds)))}, but fleet.availability "
            f"only from {format_time(first)} to {format_time(last)}. Move clock.start, lower rounds or clock.round, "
            "or set fleet.repeat_availability = true.",
        )


def read_availability(source: str, *, repeat: bool = False) -> AvailabilityTrace:
    """`source` is a path with the options of a grid's. It repeats after the fewest whole days that hold it."""
    parsed = SignalSpec.parse(source)
    parsed.allow_only("tz", "day_first", kind="an availability trace")
    path = Path(parsed.name)
    text = read_text(path)[1]
    try:
        table = read_table(path.name, text)
        column = _device_column(table)
        periods = read_periods(table, parsed, layout_of(table.names))
    except Refused as error:  # its example is of a grid's trace
        cause = str(error).partition(" A trace is")[0].replace("a time and a number", "a date and a time")
        raise Refused(f"{cause} {_FORM}") from None
    require(periods.has_both, f"{path.name} has no column of ends that are written as a date and a time. {_FORM}")
    periods.require_real(table, np.full(len(table.rows), True))
    require(
        not periods.notes,
        f"The periods in {path.name} could be misread: {'; '.join(periods.notes)}. Write times like "
        "2024-01-02T17:00+01:00, or add an option such as #tz=Europe/Berlin or #day-first to the file's name.",
    )
    spans = defaultdict[str, list[Span]](list)
    for row, start, end in zip(table.rows, periods.starts.tolist(), periods.ends.tolist(), strict=True):
        require(not is_missing_cell(row.cells[column]), f"{path.name}, line {row.line}: it names no device.")
        spans[_name(row.cells[column])].append((start, end))
    period_s = DAY_S * math.ceil((periods.ends.max() - periods.starts.min()) / DAY_S) if repeat else 0.0
    return AvailabilityTrace({name: Timetable.of(spans[name], period_s) for name in sorted(spans, key=_naturally)})


def _device_column(table: CsvTable) -> int:
    names = [words(spaced(name)) for name in table.names]
    for column, name in enumerate(names):
        require(
            not _STATE.fullmatch(name) or len(set(table.column(column))) == 1,
            f"{table.file} has a column '{table.names[column]}'. Keep only the rows in which a device is available.",
        )
    found = [column for column, name in enumerate(names) if _DEVICE.fullmatch(name)]
    require(found, f"{table.file} has no column 'device'.")
    return min(found, key=lambda column: names[column] in ("id", "name"))  # those may be the row's own


def _name(cell: str) -> str:
    """A spreadsheet may capitalise a name, and write the number 10 as 10.0 or 1.0E+01."""
    name = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", cell))).casefold()
    return f"{float(name):.15g}" if re.fullmatch(r"\d+\.0+|\d(\.\d+)?e\+\d+", name) else name


def _naturally(name: str) -> list[tuple[int, str]]:
    """So that device-2 comes before device-10."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", name)
    ]
