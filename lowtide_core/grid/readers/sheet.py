import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lowtide_core.accounting.units import HOUR_S
from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.files import decode_text, read_bytes
from lowtide_core.grid.readers.numbers import is_number_cell, read_numbers
from lowtide_core.grid.readers.table import CsvTable, read_table, words
from lowtide_core.grid.readers.timestamps import BadCell, read_moments, read_zone, to_instants
from lowtide_core.grid.series import Series, usual_periods
from lowtide_core.grid.signal import format_time
from lowtide_core.grid.spec import SignalSpec

MAX_TRACE_BYTES = 64 << 20

_ZONE_NAMES = ("zone id", "zone key", "zonekey", "zone", "region", "region id", "regionid", "shortname", "ba")
_END = re.compile(r"\b(to|end|ending|until)\b")
_ASIDE = re.compile(r"updated|created|generated|issued|published")
_ZONE_IN_NAME = re.compile(
    r"(?:Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific|US)/[\w/-]+"
    r"|(?i:(?<![a-z])(?:utc|gmt)(?: ?[+-]\d\d?(?::?\d\d)?)?(?![a-z]))"
)
_LOCAL = re.compile(r"\b(local|[a-z]{1,2}[sd]t|[cew]es?t|pt|et)\b")
_NOT_ZONES = re.compile(r"\b(last|cost|post|test|list)\b")
_TZ_CURE = "Add the time zone to the file's name, such as #tz=Europe/Berlin or #tz=UTC."


def read_text(path: Path) -> tuple[bytes, str]:
    content = read_bytes(path, MAX_TRACE_BYTES)
    return content, decode_text(content, path)


@dataclass(frozen=True, eq=False)
class Sheet:
    """A table whose rows have been given their periods, so that any column can be read as a series."""

    table: CsvTable
    source: SignalSpec  # without its column, if that chose the rows of a zone
    zone: str | None
    starts: NDArray[np.float64]
    ends: NDArray[np.float64]
    notes: tuple[str, ...]  # what was assumed

    @functools.cached_property
    def numeric(self) -> list[int]:
        """The columns of numbers. One without a name counts only if all are so: it is usually a row number."""
        names, rows = self.table.names, self.table.rows
        probed = rows[:: len(rows) // 200 + 1]
        columns = [
            index
            for index, name in enumerate(names)
            if index not in self.table.time_columns
            and words(name) not in (*_ZONE_NAMES, "hour")
            and any(is_number_cell(row.cells[index]) for row in probed)
        ]
        return [index for index in columns if names[index]] or columns

    def name(self, column: int) -> str:
        return self.table.names[column] or f"column {column + 1}"

    def find(self, wanted: str) -> int:
        """The column of that name, or the only one whose name has those words."""
        names = {index: words(self.name(index)) for index in range(len(self.table.names))}
        found = [index for index, name in names.items() if name == words(wanted)]
        found = found or [index for index in self.numeric if f" {words(wanted)} " in f" {names[index]} "]
        hint = suggestion(wanted, map(self.name, self.numeric))
        require(found, f"{self.table.file} has no column '{wanted}'. {hint}")
        return self.only(found)

    def only(self, columns: Sequence[int]) -> int:
        file, names = self.table.file, [self.name(column) for column in columns]
        require(columns, f"{file} has no column of numbers.")
        require(
            len(columns) == 1,
            f"{file} has several columns that could be meant: {', '.join(names)}. Name one: '{file}#{names[0]}'.",
        )
        return columns[0]

    def series(self, column: int, label: str, factor: float, bounds: tuple[float, float]) -> Series:
        """The column times `factor`. Empty cells are gaps, and a value outside `bounds` is refused."""
        table, texts = self.table, self.table.column(column)
        with _blaming(table, texts):
            values = np.array(read_numbers(texts, self.source.decimal_mark, semicolons=table.separator == ";"))
            values *= factor * (self.source.scale or 1)
            for index in np.flatnonzero((values < bounds[0]) | (values > bounds[1]))[:1]:
                reason = "is out of range. Check the unit (#unit=), or empty the cell if it stands for no value."
                raise BadCell(int(index), reason)
            order = np.argsort(self.starts, kind="stable")
            order = order[~np.isnan(values[order])]
            require(len(order), f"{table.file} has no values in its column '{self.name(column)}'.")
            repeated = np.diff(self.starts[order]) == 0
            for place in np.flatnonzero(repeated & (np.diff(values[order]) != 0))[:1]:
                first, second = order[place : place + 2]
                raise BadCell(
                    int(second),
                    f"is a second value for {format_time(self.starts[first])}: line {table.rows[first].line} has "
                    f"'{texts[first]}'. Delete one; or, if daylight saving repeats a local hour, add #tz=ZONE.",
                )
        order = order[np.concatenate([[True], ~repeated])]
        return Series.of(label, self.starts[order], self.ends[order], values[order])


def read_sheet(file: str, text: str, source: SignalSpec) -> Sheet:
    table, zone, source = _rows_of_zone(read_table(file, text), source)
    keys = {column: words(table.names[column]) for column in table.time_columns}
    # A column in UTC, or with offsets, is preferred to a local one beside it.
    ranked = sorted(keys, key=lambda c: (bool(_ASIDE.search(keys[c])), not _is_absolute(table, c)))
    begins = [column for column in ranked if not _END.search(keys[column])]
    closes = [column for column in ranked if _END.search(keys[column])]
    starts, notes = _instants(table, (begins or closes)[0], source)
    if begins and closes:
        ends, _ = _instants(table, closes[0], source)
        with _blaming(table, table.column(closes[0])):
            for index in np.flatnonzero(ends <= starts)[:1]:
                raise BadCell(int(index), "ends a period, but is not after its start. Give the times in UTC.")
    else:
        require(np.ptp(starts) > 0, f"{file} has only one time, so how long a value holds is unknown.")
        starts, ends = (starts, starts + usual_periods(starts)) if begins else (starts - usual_periods(-starts), starts)
    return Sheet(table, source, zone, starts, ends, notes)


def _rows_of_zone(table: CsvTable, source: SignalSpec) -> tuple[CsvTable, str | None, SignalSpec]:
    keys = [words(name) for name in table.names]
    column = next((keys.index(name) for name in _ZONE_NAMES if name in keys), None)
    if column is None:
        return table, None, source
    key_of = {zone: words(zone) for zone in dict.fromkeys(table.column(column)) if zone}
    zones = {key: zone for zone, key in reversed(key_of.items())}
    if (wanted := words(source.column or "")) in zones:
        rows = [row for row in table.rows if key_of.get(row.cells[column]) == wanted]
        return replace(table, rows=rows), zones[wanted], replace(source, column=None)
    names = sorted(zones.values())
    if len(names) > 1:
        raise Refused(
            f"{table.file} holds several zones: {', '.join(names[:40])}. Name one: '{table.file}#{names[0]}'."
        )
    return table, next(iter(names), None), source


def _is_absolute(table: CsvTable, column: int) -> bool:
    has_offset = re.search(r":\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d:?\d\d)$", table.rows[0].cells[column])
    return bool(has_offset or _ZONE_IN_NAME.search(table.names[column]))


def _instants(table: CsvTable, column: int, source: SignalSpec) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    texts, name = _with_time_of_day(table, column)
    with _blaming(table, texts):
        read = read_moments(texts, source.day_first)
        zone: tzinfo = UTC
        notes = [read.note] if read.note else []
        if any(moment.tzinfo is None for moment in read.moments):
            if source.tz:
                zone = read_zone(source.tz)
            elif stated := _ZONE_IN_NAME.search(name):
                zone = read_zone(stated[0])
            else:
                _refuse_local_times(table.file, name, read.moments)
                notes.append("its times name no zone, and are taken as UTC (#tz= says otherwise)")
        return np.array(to_instants(read.moments, zone, [row.cells for row in table.rows])), tuple(notes)


def _with_time_of_day(table: CsvTable, column: int) -> tuple[list[str], str]:
    """The cells and the name of a column of times, joined with the hours if those have a column of their own."""
    texts = table.column(column)
    if not any(":" in text for text in texts):
        for other, (name, cell) in enumerate(zip(table.names, table.rows[0].cells, strict=True)):
            if re.fullmatch(r"\d\d?:\d\d.*", cell) or (words(name) == "hour" and "0" in table.column(other)):
                joined = [f"{day} {hour}" for day, hour in zip(texts, table.column(other), strict=True)]
                return joined, f"{table.names[column]} {name}"
    return texts, table.names[column]


def _refuse_local_times(file: str, name: str, moments: Sequence[datetime]) -> None:
    """Times without a zone pass for UTC only while nothing shows that they are local."""
    local = _LOCAL.search(_NOT_ZONES.sub("", words(name)))
    require(not local, f"{file} has local times ('{name}'), and does not say exactly where. {_TZ_CURE}")
    if any(moment.tzinfo for moment in moments):
        raise Refused(f"{file} gives some times with an offset from UTC and some without. {_TZ_CURE}")
    ordered = sorted(set(moments))
    steps = np.diff([moment.replace(tzinfo=UTC).timestamp() for moment in ordered])
    for index in np.flatnonzero(steps == HOUR_S + np.median(steps)) if len(steps) > 2 else ():
        after = ordered[index + 1]
        require(
            not (after.weekday() == 6 and after.month in (3, 4, 9, 10) and 1 <= after.hour <= 4),
            f"{file} skips the hour before {after:%Y-%m-%d %H:%M}, as local time does when daylight saving "
            f"begins. {_TZ_CURE}",
        )


@contextlib.contextmanager
def _blaming(table: CsvTable, texts: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except BadCell as error:
        line, text = table.rows[error.index].line, texts[error.index][:60]
        raise Refused(f"{table.file}, line {line}: {text!r} {error}") from None
