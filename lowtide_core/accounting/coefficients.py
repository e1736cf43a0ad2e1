"""The figures that the accounting rests on, each with its range and its source."""

import functools
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lowtide_core import seeds
from lowtide_core.errors import Refused, require, suggestion

# "physical" follows published measurements. "savazzi" is the scenario of Savazzi et al. (arXiv 2206.10380).
Accounting: TypeAlias = Literal["physical", "savazzi"]
Overrides: TypeAlias = Mapping[str, float | tuple[float, ...]]  # a central value, or (low, central, high)

DRAWS = 4000
GRID = "grid"  # a coefficient only where the grid is a guess
OVERRIDDEN = "Set in the experiment"


@dataclass(frozen=True)
class Coefficient:
    """An uncertain figure."""

    low: float
    central: float
    high: float
    source: str = ""

    def draws(self, name: str) -> NDArray[np.float64]:
        """Triangular in its logarithm. They depend on the name alone, so every run is judged on the same draws."""
        if self.low == self.high:
            return np.full(DRAWS, float(self.central))
        low, mode, high = map(math.log, (self.low, self.central, self.high))
        return np.exp(seeds.stream(0, f"coefficient {name}").triangular(low, mode, high, DRAWS))

    def factors(self, name: str) -> NDArray[np.float64]:
        """The draws over the central value."""
        return self.draws(name) / self.central if self.central else np.ones(DRAWS)


Coefficients: TypeAlias = Mapping[str, Coefficient]


@functools.cache
def _defaults() -> Coefficients:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {name: Coefficient(*row) for name, row in table.items()}


def load_coefficients(overrides: Overrides | None = None) -> Coefficients:
    """A central value alone keeps the default's range in proportion."""
    table = dict(_defaults()) if overrides else _defaults()
    for name, given in (overrides or {}).items():
        require(name in table, f"There is no coefficient '{name}'. {suggestion(name, table)}")
        values, most = given if isinstance(given, tuple) else (given,), 1 if name.endswith("_efficiency") else math.inf
        if len(values) not in (1, 3) or list(values) != sorted(values) or values[-1] > most:
            raise Refused(
                f"{name} takes a number, or [low, central, high]{'; an efficiency is 1 at most' * (most == 1)}."
            )
        may_be_zero = not name.endswith(("_up", "_down", "_mbps", "_efficiency", "_years", "_factor"))
        require(values[0] > 0 or (may_be_zero and not any(values)), f"{name} must be above 0.")
        table = {**table, name: _overridden(table[name], values, most)}
    return table


def _overridden(default: Coefficient, values: tuple[float, ...], most: float) -> Coefficient:
    if len(values) == 1:
        low, high = (end / default.central if default.central else 1 for end in (default.low, default.high))
        values = values[0] * low, values[0], min(values[0] * high, most)
    return replace(default, low=values[0], central=values[1], high=values[2], source=OVERRIDDEN)
