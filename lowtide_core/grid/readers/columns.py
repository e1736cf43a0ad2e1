"""Decides which columns of a sheet are the carbon intensity and its forecast, and what kind of intensity it is."""

import re
from pathlib import Path

from lowtide_core.errors import Refused, require
from lowtide_core.grid.readers.intensity import PLAUSIBLE_GRAMS_PER_KWH, stated_factor, unit_factor
from lowtide_core.grid.readers.sheet import Sheet
from lowtide_core.grid.readers.table import words
from lowtide_core.grid.series import Readings, Series
from lowtide_core.grid.signal import Basis

_CARBON = re.compile(r"carbon|co2|intensity|emission|\b([am]oer|ci)\b")
_PLAIN = re.compile(r"(actual|forecast|value|marginal|average|direct|lca|life ?cycle)s?")
_SOMETHING_ELSE = re.compile(r"%|\b(percent\w*|share|free|low carbon|renewable|index|price|rank|estimat\w+)\b")
_HAS_DIGIT = re.compile(r"\d")
_FORECAST = re.compile(r"\b(forecast|predict)\w*")
_MARGINAL = re.compile(r"\b(marginal|moer)\b")
_WATTTIME = re.compile(r"\b([am]oer|point time)\b")
_BASES: dict[Basis, re.Pattern[str]] = {
    "direct": re.compile(r"\bdirect\b"),
    "lifecycle": re.compile(r"\b(lca|life ?cycle)\b"),
}


def read_intensities(sheet: Sheet) -> Readings:
    source, file = sheet.source, words(Path(sheet.table.file).stem)
    keys = [words(name) for name in sheet.table.names]
    candidates = _candidates(sheet, keys)
    forecasts = [column for column in candidates if _FORECAST.search(keys[column])]
    actuals = [column for column in candidates if column not in forecasts]
    column = sheet.find(source.column) if source.column else sheet.only(actuals or forecasts)
    if not source.column and _SOMETHING_ELSE.search(keys[column]):
        raise Refused(f"{sheet.table.file} has no column of carbon intensity, only '{sheet.name(column)}'.")
    if source.forecast not in (None, "actual", "yesterday"):
        forecasts = [sheet.find(source.forecast or "")]
    elif source.forecast or column in forecasts:
        forecasts = []
    elif actuals != [column]:  # among several zones, a forecast belongs to the one that it names
        forecasts = [other for other in forecasts if set(keys[column].split()) - {"actual"} <= set(keys[other].split())]
    require(
        len(forecasts) <= 1,
        f"{sheet.table.file} has several forecasts: {', '.join(map(sheet.name, forecasts))}. "
        "Name one with #forecast=COLUMN.",
    )

    notes = list(sheet.notes)
    regional = "north scotland" in keys
    from_neso = regional or ("index" in keys and any("actual" in key for key in keys))
    if regional or _FORECAST.search(keys[column]):
        notes.append("it holds only forecasts, which also serve as the actual values")
    basis = _basis(keys[column]) or ("direct" if from_neso else None)
    if basis is None and (basis := _basis(file)):
        notes.append("its basis is taken from the file's name")
    marginal = None
    if _MARGINAL.search(keys[column]) or re.search(r"\b(average|aoer)\b", keys[column]):
        marginal = bool(_MARGINAL.search(keys[column]))
    elif source.marginal is None and (_MARGINAL.search(file) or "watttime" in file or "point time" in keys):
        marginal = "aoer" not in file
        notes.append("it is taken as marginal or average from its name (#marginal or #average says otherwise)")
    zone = "GB" if from_neso else sheet.zone
    heading = words(source.column or sheet.name(column))
    if zone is None and re.fullmatch(r"[a-z]{2}( [a-z0-9]{1,4})*", heading) and not _CARBON.search(heading):
        zone = heading.upper().replace(" ", "-")
    series = [_series(sheet, keys, chosen, column) for chosen in (column, *forecasts)]
    return Readings(series[0], series[1] if forecasts else None, basis, marginal, zone, tuple(notes))


def _candidates(sheet: Sheet, keys: list[str]) -> list[int]:
    others = [column for column in sheet.numeric if not _SOMETHING_ELSE.search(keys[column])]
    # An intensity column that is empty or spoilt still counts, so that a neighbour is never read in its place.
    named = [
        column
        for column, key in enumerate(keys)
        if (_CARBON.search(key) or stated_factor(key) or _PLAIN.fullmatch(key))
        and not _SOMETHING_ELSE.search(key)
        and column not in sheet.table.time_columns
        and (_basis(key) or "actual" in key or any(map(_HAS_DIGIT.search, sheet.table.column(column))))
    ]
    columns = named if any(not _FORECAST.search(keys[column]) for column in named) else others or sheet.numeric
    basis, marginal = sheet.source.basis or "direct", sheet.source.marginal
    if any(_basis(keys[column]) == basis for column in columns):
        columns = [
            column
            for column in columns
            if _basis(keys[column]) == basis or (_FORECAST.search(keys[column]) and not _basis(keys[column]))
        ]
    if marginal is not None:
        columns = [column for column in columns if bool(_MARGINAL.search(keys[column])) == marginal] or columns
    return columns


def _basis(key: str) -> Basis | None:
    return next((basis for basis, mark in _BASES.items() if mark.search(key)), None)


def _series(sheet: Sheet, keys: list[str], column: int, main: int) -> Series:
    file, unit = sheet.table.file, sheet.source.unit
    factor = unit_factor(unit) if unit else stated_factor(keys[column]) or stated_factor(keys[main])
    if factor is None and (cell := next((c for c, key in enumerate(keys) if key in ("unit", "units")), None)):
        factor = unit_factor(sheet.table.rows[0].cells[cell])
    unstated = f"{file} does not state the unit of '{sheet.name(column)}'"
    require(
        factor or not (_WATTTIME.search(keys[column]) or "point time" in keys),
        f"{unstated}, and WattTime's own is lb/MWh. Add #unit=lb/MWh or #unit=g/kWh to the file's name.",
    )
    label = file if column == main else f"The forecast in {file}"
    series = sheet.series(column, label, factor or 1.0, PLAUSIBLE_GRAMS_PER_KWH)
    require(
        factor or sheet.source.scale or series.values.max() >= 1.5 or not (series.values % 1).any(),
        f"{unstated}, and its values look like kg/kWh. Add #unit=kg/kWh or #unit=g/kWh to the file's name.",
    )
    return series
