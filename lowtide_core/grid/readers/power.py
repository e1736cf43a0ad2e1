"""Reads a trace of production, such as a site's solar panels': of power, or of each period's energy."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from lowtide_core.accounting.units import DAY_S, HOUR_S
from lowtide_core.errors import Refused, require
from lowtide_core.grid.readers.sheet import Sheet, read_sheet
from lowtide_core.grid.readers.table import NoYear
from lowtide_core.grid.readers.units import PowerUnit, power_unit
from lowtide_core.grid.series import Series, join
from lowtide_core.grid.spec import SignalSpec
from lowtide_core.spreadsheets.names import spaced, words
from lowtide_core.spreadsheets.text import read_text

_MAX_WATTS = 1e15  # far above the world's generation
_SUNLIGHT = re.compile(r"\b(ghi|dni|dhi|gti|poa|m2|irradia\w+|radiation|insolation)\b")
_NOT_PRODUCTION = re.compile(r"\b(consum\w+|load|demand|usage|import\w*|capacity|installed|verbrauch)\b")
_COUNTER = re.compile(r"\b(ac)?cumul\w*|\b(lifetime|counter|reading|today|to date|so far|zählerstand)\b")
_UNITS = "Add #unit=W, #unit=kW or #unit=MW to the file's name, or #unit=Wh or #unit=kWh for each row's energy."


@dataclass(frozen=True)
class TypicalYear:
    """A trace with months and days but no year, as PVWatts gives. It holds in every year."""

    in_year: Callable[[int], Series]

    def mean(self, start: float, end: float) -> float:
        first, last = (datetime.fromtimestamp(at, UTC).year for at in (start - DAY_S, end + DAY_S))
        years = [self.in_year(year) for year in range(first, last + 1)]
        return join(years[0].label, years).mean(start, end)


def read_series(source: str) -> Series | TypicalYear:
    """Watts. `source` is a path with the options of a grid's, as in `site.csv#solar#unit=kW`."""
    parsed = SignalSpec.parse(source)
    require(parsed.files(), f"There is no file '{parsed.name}'.")
    parsed.allow_only("unit", "scale", "times", "year", *SignalSpec.OF_ANY_TABLE, kind="a trace of power")
    texts = {path: read_text(path)[1] for path in parsed.files()}

    @functools.cache
    def in_year(year: int | None) -> Series:
        sheets = (read_sheet(path.name, text, replace(parsed, year=year)) for path, text in texts.items())
        return join(Path(parsed.name).name, [_watts(sheet) for sheet in sheets])

    try:
        return in_year(parsed.year)
    except NoYear:
        in_year(2024)  # so that a fault in the file is refused now
        return TypicalYear(in_year)


def _watts(sheet: Sheet) -> Series:
    column, file = _column(sheet), sheet.table.file
    unit = _unit(sheet, column)
    factor = unit.factor or (1e6 if sheet.source.legacy else None)
    if factor is None:
        raise Refused(
            f"The unit '{unit.text}' of '{sheet.name(column)}' in {file} may mean milli or mega. "
            f"Add #unit=mW{'h' * unit.is_energy} or #unit=MW{'h' * unit.is_energy} to the file's name."
        )
    series = sheet.series(column, file, factor, (-_MAX_WATTS, _MAX_WATTS))
    if not unit.is_energy:
        return series
    require(
        sheet.source.unit or not _is_counter(words(spaced(sheet.name(column))), series),
        f"'{sheet.name(column)}' in {file} is an energy, not a power, and looks like a running total. Export the "
        f"power, or each period's own energy. If it is that already, add #unit={unit.text} to the file's name.",
    )
    return replace(series, values=series.values * HOUR_S / (series.ends - series.starts))


def _column(sheet: Sheet) -> int:
    if (chosen := sheet.chosen()) is not None:
        return chosen
    units = {column: power_unit(sheet.name(column)) for column in sheet.numeric}
    produced = [
        column
        for column, unit in units.items()
        if not (unit and unit.is_ratio)
        and not any(mark.search(words(spaced(sheet.name(column)))) for mark in (_SUNLIGHT, _NOT_PRODUCTION))
    ]
    powers = [column for column in produced if (unit := units[column]) and not unit.is_energy]
    column = sheet.only(powers or [column for column in produced if units[column]] or produced or sheet.numeric)
    file, name = sheet.table.file, sheet.name(column)
    require(
        sheet.source.legacy or not _NOT_PRODUCTION.search(words(spaced(name))),
        f"{file} has no column of production. If '{name}' is one, name it: '{file}#{name}'.",
    )
    return column


def _unit(sheet: Sheet, column: int) -> PowerUnit:
    source, what = sheet.source, f"'{sheet.name(column)}' in {sheet.table.file}"
    stated = next(filter(None, map(power_unit, sheet.unit_texts(column))), None)
    if _SUNLIGHT.search(words(spaced(sheet.name(column)))):
        require(
            source.scale,
            f"{what} is an irradiance, not what a panel produces. Name a column of power, or add the panel's area in "
            "m2 times its efficiency, as in #scale=0.02.",
        )
    elif stated and stated.is_ratio:
        require(source.scale, f"{what} is not a power or an energy: its {stated.text} is part of another unit.")
    unit = power_unit(source.unit) if source.unit else stated
    if unit is None or (source.unit and unit.is_ratio and not source.scale):
        raise Refused(f"The unit of {what} is {repr(source.unit) if source.unit else 'unstated'}. {_UNITS}")
    if stated and stated.is_energy != unit.is_energy and not source.legacy:
        kinds = "an energy, not a power" if stated.is_energy else "a power, not an energy"
        raise Refused(f"{what} is {kinds}. Remove #unit={source.unit}, and it is read by its own unit.")
    return unit


def _is_counter(name: str, series: Series) -> bool:
    """A counter only rises, or is reset to about 0. So does a morning's production, so more must point to it."""
    values, steps = series.values, np.diff(series.values)
    falls_gradually = ((steps < 0) & (values[1:] > values[:-1] / 100)).any()
    if falls_gradually or np.count_nonzero(steps > 0) < 2:
        return bool(_COUNTER.search(name)) and not falls_gradually
    is_long, starts_high = series.ends[-1] - series.starts[0] > DAY_S / 2, values[0] > 50 * steps.max()
    return bool(_COUNTER.search(name) or re.search(r"\b(total|day|daily)\b", name) or is_long or starts_high)
