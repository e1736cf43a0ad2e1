"""The built-in grids: typical hours where there is hourly data, and a yearly mean elsewhere.

scripts/make_typical_grids.py computes the tables.
"""

import csv
import functools
import hashlib
import math
import re
import tomllib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from lowtide_core.accounting.units import HOUR_S
from lowtide_core.errors import Refused
from lowtide_core.grid.signal import BASIS_NAMES, Basis, SignalInfo
from lowtide_profiles.typical.time_zones import country_names, main_time_zone

WORLD = "world"

_FOLDER = Path(__file__).parent
_YEARLY_FILES: dict[str, tuple[Basis, str]] = {
    "yearly-egrid.csv": ("direct", "the US EPA's eGRID, which counts generation and no imports"),
    "yearly-ember.csv": ("lifecycle", "Ember, which counts generation and no imports"),
    "yearly-electricitymaps.csv": ("lifecycle", "Electricity Maps"),
}


@dataclass(frozen=True, eq=False)
class TypicalGrid:
    """A Signal of a zone's mean intensity by month and hour (UTC)."""

    info: SignalInfo
    table: list[list[float]]
    stale = ""

    @property
    def grams_per_kwh(self) -> float:
        """The mean of its months."""
        return fmean(map(fmean, self.table))

    def actual(self, start: float, end: float) -> float:
        end = max(end, start + 1e-3)
        mean = 0.0
        for hour in range(math.floor(start / HOUR_S), math.ceil(end / HOUR_S)):
            overlap_s = min(end, (hour + 1) * HOUR_S) - max(start, hour * HOUR_S)
            month = datetime.fromtimestamp(hour * HOUR_S, UTC).month
            mean += self.table[month - 1][hour % 24] * (overlap_s / (end - start))
        return mean

    def forecast(self, start: float, end: float) -> float:
        return self.actual(start, end)


@dataclass(frozen=True)
class YearlyMean:
    """A Signal of a zone's mean intensity over a year, which is the same at every hour."""

    info: SignalInfo
    grams_per_kwh: float
    stale = ""

    def actual(self, start: float, end: float) -> float:
        return self.grams_per_kwh

    def forecast(self, start: float, end: float) -> float:
        return self.grams_per_kwh


class _Mean(NamedTuple):
    name: str
    grams_per_kwh: float
    source: str


def typical_zones() -> tuple[str, ...]:
    """The zones that have typical hours."""
    return tuple(_hourly_tables())


@functools.cache
def zone_names() -> dict[str, str]:
    """The name of every built-in zone, by its id."""
    names = {zone: mean.name for zone, means in _yearly_means().items() for mean in means.values()}
    return dict(sorted((country_names() | names).items())) | {WORLD: "World"}


def load_zone(zone: str, basis: Basis | None = None) -> TypicalGrid | YearlyMean:
    """Direct values where there are any, unless `basis` says which. A country without data has the world's mean."""
    if zone in _hourly_tables():
        return load_typical(zone, basis)
    if (means := _yearly_means().get(zone)) is None:
        return _world_mean(zone, basis)
    basis = _choose_basis(zone, list(means), basis)
    mean = means[basis]
    return _yearly_mean(zone, "yearly mean", basis, mean.grams_per_kwh, mean.source)


def load_typical(zone: str, basis: Basis | None = None) -> TypicalGrid:
    text = _hourly_tables()[zone]
    tables = tomllib.loads(text)
    basis = _choose_basis(zone, [each for each in BASIS_NAMES if each in tables], basis)
    info = SignalInfo(
        f"{zone} (typical)", "typical", basis, zone=zone, sha256=_sha256(text), time_zone=main_time_zone(zone)
    )
    return TypicalGrid(info, tables[basis])


def _world_mean(zone: str, basis: Basis | None) -> YearlyMean:
    world = tomllib.loads(_read("world.toml"))
    low, high = map(float, world["range"])
    source = "it is the world's mean, from Ember" + f", since no table has {zone_names()[zone]}" * (zone != WORLD)
    kind = "yearly mean" if zone == WORLD else "world's yearly mean"
    return _yearly_mean(zone, kind, _choose_basis(zone, ["lifecycle"], basis), world["mean"], source, (low, high))


def _yearly_mean(
    zone: str, kind: str, basis: Basis, grams_per_kwh: float, source: str, range: tuple[float, float] | None = None
) -> YearlyMean:
    info = SignalInfo(
        f"{zone} ({kind})",
        "yearly",
        basis,
        zone=zone,
        sha256=_sha256(f"{basis} {grams_per_kwh:g}"),
        time_zone=main_time_zone(zone),
        notes=(source,),
        range=range,
    )
    return YearlyMean(info, float(grams_per_kwh))


def _choose_basis(zone: str, available: list[Basis], wanted: Basis | None) -> Basis:
    if wanted is not None and wanted not in available:
        raise Refused(
            f"The grid {zone} has no {wanted} values, only {BASIS_NAMES[available[0]]} ones. "
            f'Use those, as with fleet.basis = "{available[0]}", or give a trace.'
        )
    return wanted or ("direct" if "direct" in available else "lifecycle")


@functools.cache
def _hourly_tables() -> dict[str, str]:
    """Each zone's part of the file, unparsed. A run records the hash of that part alone, so zones can be added."""
    _, *parts = re.split(r"^\[(.+)\]\n", _read("hourly.toml"), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@functools.cache
def _yearly_means() -> dict[str, dict[Basis, _Mean]]:
    means: dict[str, dict[Basis, _Mean]] = {}
    for file, (basis, provider) in _YEARLY_FILES.items():
        for row in csv.DictReader(_read(file).splitlines()):
            source = f"it is of {row['year']}, from {provider}"
            means.setdefault(row["zone"], {})[basis] = _Mean(row["name"], float(row["grams_per_kwh"]), source)
    return means


def _read(file: str) -> str:
    return (_FOLDER / file).read_text(encoding="utf-8")


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
