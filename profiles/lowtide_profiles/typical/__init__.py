"""Typical grids: mean g/kWh by month and hour (UTC). scripts/make_typical_grids.py computes the tables."""

import functools
import hashlib
import math
import tomllib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from lowtide_core.accounting.units import HOUR_S
from lowtide_core.errors import require
from lowtide_core.grid.signal import Basis, SignalInfo

_FOLDER = Path(__file__).parent


@dataclass(frozen=True, eq=False)
class TypicalGrid:
    """A Signal of a zone's mean intensity by month and hour."""

    info: SignalInfo
    table: list[list[float]]
    stale = ""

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


@functools.cache
def typical_zones() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


def load_typical(zone: str, basis: Basis | None = None) -> TypicalGrid:
    """Direct values where there are any, unless `basis` says which."""
    content = (_FOLDER / f"{zone}.toml").read_bytes()
    tables = tomllib.loads(content.decode())
    basis = basis or ("direct" if "direct" in tables else "lifecycle")
    require(basis in tables, f'The typical grid {zone} has no {basis} values. Set fleet.basis = "lifecycle".')
    info = SignalInfo(f"{zone} (typical)", "typical", basis, zone=zone, sha256=hashlib.sha256(content).hexdigest())
    return TypicalGrid(info, tables[basis])
