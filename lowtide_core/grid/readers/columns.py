"""Decides which columns of a sheet are the carbon intensity and its forecast, and what kind of intensity it is."""

import re
from pathlib import Path

from lowtide_core.errors import Refused, require
from lowtide_core.grid.readers.sheet import Sheet
from lowtide_core.grid.readers.units import PLAUSIBLE_GRAMS_PER_KWH, mentions_unit, stated_factor, unit_factor
from lowtide_core.grid.series import Readings, Series
from lowtide_core.grid.signal import Basis
from lowtide_core.spreadsheets.names import spaced, words
from lowtide_core.spreadsheets.numbers import is_missing_cell

_CARBON = re.compile(r"carbon|co2|intensity|emission|\b([am]oer|ci)\b")
_PLAIN = re.compile(r"(actual|forecast|value|rating|marginal|average|direct|lca|life ?cycle)s?")
_SOMETHING_ELSE = re.compile(r"%|\b(percent\w*|share|free|low carbon|renewable|index|price|rank|estimat\w+)\b")
_OTHER_QUANTITY = re.compile(
    r"\b(demand|load|generation|production|consumption|power|energy|output|wind|solar|pv|temp|temperature|cost"
    r"|eur|usd|gbp|aud|voltage|frequency|irradiance|ghi)\b"
)
_POLLUTANT = re.compile(
    r"\b(?:[km]?g|lbs?)?(nox|so ?[2x]|pm ?(?:2 ?5|10)|ch4|n2o|nh3|sf6|hg|(?:nm)?vocs?|sul(?:f|ph)ur|nitr(?:ogen|ous)"
    r"|methane|mercury|particulates?|monoxide|black carbon|water (?:use|intensity|consumption|withdrawal))\b"
)
_POLLUTANT_OR_ZONE = re.compile(r"(?<![\w-])(?:CO|NO[2₂])\b(?![ _-]?[2?])(?=.)")  # also Colombia, and southern Norway
_CO2 = re.compile(r"co ?2|(?<!black )carbon(?! monoxide)|ghg|greenhouse")
_AMOUNT = re.compile(r"\b(emissions?|emitted|total)\b")
_RATE = re.compile(r"intensit|\b(rate|factor|specific|marginal|average|[am]oer)")
_HAS_DIGIT = re.compile(r"\d")
_FORECAST = re.compile(r"\b(forecast|predict)\w*")
_MARGINAL = re.compile(r"\b(marginal|moer)\b")
_WATTTIME = re.compile(r"\b([am]oer|point time)\b")
_MAX_POUNDS_PER_KWH = 4.0  # above any power station's
_NEAR_ZERO_GRAMS_PER_KWH = 50.0  # a grid that really dips below 0 also has values below this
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
    if (column := sheet.chosen()) is None:
        if candidates and all(_is_something_else(sheet, column) for column in candidates):
            names = ", ".join(f"'{sheet.name(column)}'" for column in candidates[:10])
            per_energy = any(_CO2.search(keys[column]) and "wh" in keys[column] for column in candidates)
            cure = " If that is one, add its unit to the file's name, as in #unit=t/MWh." * per_energy
            raise Refused(f"{sheet.table.file} has no column of carbon intensity, only {names}.{cure}")
        column = sheet.only(actuals or forecasts)
    texts = (sheet.name(column), " ".join(sheet.table.rows[0].cells), sheet.table.remarks)
    if pollutant := _pollutant(*texts):
        raise Refused(
            f"'{sheet.name(column)}' in {sheet.table.file} seems to be of {pollutant.upper()}, and not of carbon. "
            "If it is a carbon intensity, put CO2 in the column's name."
        )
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

    notes = list(sheet.periods.notes)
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
    others = [column for column in sheet.numeric if not _is_something_else(sheet, column)]
    named = [
        column
        for column, key in enumerate(keys)
        if (_CARBON.search(key) or stated_factor(sheet.name(column)) or _PLAIN.fullmatch(key))
        and not _is_something_else(sheet, column)
        and column not in sheet.table.time_columns
    ]
    # An intensity column that is empty or spoilt still counts, so that a neighbour is never read in its place.
    filled = [
        column
        for column in named
        if _basis(keys[column]) or "actual" in keys[column] or any(map(_HAS_DIGIT.search, sheet.table.column(column)))
    ]
    if all(_FORECAST.search(keys[column]) for column in filled):
        filled += [
            column
            for column in named
            if column not in filled
            and (stated_factor(sheet.name(column)) or all(map(is_missing_cell, sheet.table.column(column))))
        ]
    columns = filled if any(not _FORECAST.search(keys[column]) for column in filled) else others or sheet.numeric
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


def _pollutant(*texts: str) -> str | None:
    """What is emitted, if that is not CO2, by the first of the texts that says."""
    for text in texts:
        spellings = f"{words(text)} {words(spaced(text))}"
        if _CO2.search(spellings):
            break
        if found := _POLLUTANT.search(spellings):
            return found[1]
    return None


def _is_something_else(sheet: Sheet, column: int) -> bool:
    """Whether its name shows another quantity than an intensity: a share, a price, a power, tonnes an hour."""
    name = sheet.name(column)
    if _SOMETHING_ELSE.search(words(name)) or _pollutant(name):
        return True
    if _POLLUTANT_OR_ZONE.search(name) and not _CO2.search(words(name)):
        others = [sheet.name(other) for other in sheet.numeric if other != column]
        if all(_pollutant(other) or _CO2.search(words(other)) for other in others):  # so there is no other zone
            return True
    if stated_factor(name) or _RATE.search(words(name)) or sheet.source.unit:
        return False
    return mentions_unit(name) or bool(_OTHER_QUANTITY.search(words(spaced(name))) and not _CARBON.search(words(name)))


def _factor(sheet: Sheet, column: int) -> float | None:
    """What turns the column into g/kWh, if its unit is stated anywhere."""
    if sheet.source.unit:
        return unit_factor(sheet.source.unit)
    for text in sheet.unit_texts(column):
        if factor := stated_factor(text):
            return factor
        require(
            sheet.source.scale or not (mentions_unit(text) or "%" in text),
            f"'{sheet.name(column)}' in {sheet.table.file} is not in a known unit of carbon intensity, such as g/kWh "
            f"or lb/MWh{'' if text == sheet.name(column) else f': it is in {text!r}'}. "
            "If it is an intensity, add its unit to the file's name, as in #unit=kg/MWh.",
        )
    in_remarks = set(filter(None, map(stated_factor, sheet.table.remarks.splitlines())))
    require(len(in_remarks) <= 1, f"The notes in {sheet.table.file} give several units. Add #unit= to the file's name.")
    return next(iter(in_remarks), None)


def _series(sheet: Sheet, keys: list[str], column: int, main: int) -> Series:
    file, source = sheet.table.file, sheet.source
    factor = _factor(sheet, column) or _factor(sheet, main)
    unstated = f"{file} does not state the unit of '{sheet.name(column)}'"
    require(
        factor or not (_WATTTIME.search(keys[column]) or sheet.layout.provider == "WattTime"),
        f"{unstated}, and WattTime's own is lb/MWh. Add #unit=lb/MWh or #unit=g/kWh to the file's name.",
    )
    label = file if column == main else f"The forecast in {file}"
    name, settled = words(spaced(sheet.name(main))), factor or source.scale or source.legacy
    require(
        settled or not _AMOUNT.search(name) or _RATE.search(name),
        f"{unstated}, which may be an amount and not an intensity. If it is an intensity, add #unit=g/kWh or its "
        "own unit to the file's name.",
    )
    series = sheet.series(column, label, factor or 1.0, PLAUSIBLE_GRAMS_PER_KWH)
    require(
        settled or series.values.max() >= _MAX_POUNDS_PER_KWH or not (series.values % 1).any(),
        f"{unstated}, and its values look like kg/kWh or lb/kWh. Add #unit=kg/kWh, #unit=lb/kWh or #unit=g/kWh to "
        "the file's name.",
    )
    negative, rest = set(series.values[series.values < 0]), series.values[series.values >= 0]
    require(
        source.legacy or len(negative) != 1 or not rest.size or rest.min() < _NEAR_ZERO_GRAMS_PER_KWH,
        f"'{sheet.name(column)}' in {file} has one value below 0, far from all the others, which may stand for no "
        "value. Empty those cells to leave gaps.",
    )
    return series
