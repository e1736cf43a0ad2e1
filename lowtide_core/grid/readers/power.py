"""Reads a trace of power, such as a site's solar production."""

import math
from pathlib import Path

from lowtide_core.errors import Refused, require
from lowtide_core.grid.readers.sheet import read_sheet, read_text
from lowtide_core.grid.readers.table import words
from lowtide_core.grid.series import Series, join
from lowtide_core.grid.spec import SignalSpec

_WATTS = {"w": 1.0, "watts": 1.0, "kw": 1e3, "kilowatts": 1e3, "mw": 1e6, "megawatts": 1e6, "gw": 1e9}


def read_series(source: str, default_unit: str | None = None) -> Series:
    """Watts. `source` is a path with the options of a grid's, as in `site.csv#solar#unit=kW`."""
    parsed = SignalSpec.parse(source)
    require(parsed.files(), f"There is no file '{parsed.name}'.")
    parsed.allow_only("column", "unit", "scale", "tz", "day_first", "decimal_mark", kind="a trace of power")
    return join(Path(parsed.name).name, [_read(path, parsed, default_unit) for path in parsed.files()])


def _read(path: Path, source: SignalSpec, default_unit: str | None) -> Series:
    sheet = read_sheet(path.name, read_text(path)[1], source)
    units = {column: set(words(name).split()) & set(_WATTS) for column, name in enumerate(sheet.table.names)}
    if sheet.source.column:
        column = sheet.find(sheet.source.column)
    else:
        column = sheet.only([column for column in sheet.numeric if units[column]] or sheet.numeric)
    unit = source.unit or min(units[column], default=default_unit)
    if unit is None or unit.lower() not in _WATTS:
        raise Refused(
            f"The unit of '{sheet.name(column)}' in {path.name} is {'unstated' if unit is None else repr(unit)}. "
            "Add #unit=W, #unit=kW or #unit=MW to the file's name."
        )
    return sheet.series(column, path.name, _WATTS[unit.lower()], (-math.inf, math.inf))
