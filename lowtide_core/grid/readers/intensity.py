"""The units in which a carbon intensity is given."""

import re

from lowtide_core.errors import Refused
from lowtide_core.grid.readers.table import words

# NESO's regional archive goes a little below 0. Far outside this range lie wrong units and marks for "no value".
PLAUSIBLE_GRAMS_PER_KWH = (-90.0, 5000.0)

_GRAMS = {"g": 1.0, "gram": 1.0, "kg": 1e3, "t": 1e6, "tonne": 1e6, "lb": 453.59237, "pound": 453.59237}
_KWH = {"kwh": 1.0, "mwh": 1e3}
_UNIT = re.compile(rf"\b({'|'.join(_GRAMS)})s? ?(?:co ?[2?]? ?)?(?:e|eq)? ?(?:per )?({'|'.join(_KWH)})\b")


def stated_factor(name: str) -> float | None:
    """What turns the unit that `name` mentions, such as lbs_co2_per_mwh, into g/kWh."""
    match = _UNIT.search(words(name))
    return None if match is None else _GRAMS[match[1]] / _KWH[match[2]]


def unit_factor(unit: str) -> float:
    factor = stated_factor(unit)
    if factor is None:
        raise Refused(f"The unit '{unit}' is not a carbon intensity, as g/kWh, kg/kWh, kg/MWh and lb/MWh are.")
    return factor
