"""A total's range, from draws of the coefficients that its rows rest on.

Each coefficient is drawn once for the whole run, since its error does not average out over the rows.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowtide_coordinator.storage.record import OriginTotals
from lowtide_core import seeds
from lowtide_core.accounting.coefficients import DRAWS, GRID, Coefficient, Coefficients
from lowtide_core.accounting.ledger import COMPUTING, CPU_TIME_MODEL
from lowtide_core.accounting.link import MEASURED_LINKS

CLEAR_WIN = 0.9  # the share of the draws in which a winner must emit least

_BY_LINK = {"upload": "up", "peer": "up", "download": "down", "wake": "connection"}
_BY_HARDWARE = {"wake": "awake_watts", "idle": "rest_watts", "sleep": "rest_watts"}


def total_draws(origins: Sequence[OriginTotals], table: Coefficients) -> NDArray[np.float64]:
    """The sum of these rows' grams, under each draw."""
    on_devices, elsewhere, supplies = defaultdict[str, float](float), defaultdict[str, float](float), []
    work = [origin for origin in origins if origin.activity == "server" and origin.meter != "server.pue"]
    for origin in origins:
        if origin.activity == "supply":
            supplies += [origin] if origin.grams else []
        elif origin.meter == "server.pue" and work:  # it is a multiple of the server's work
            elsewhere[_coefficient_of(max(work, key=lambda each: each.joules), table)] += origin.grams or 0.0
        else:
            sums = elsewhere if origin.activity in ("server", "network", "infrastructure") else on_devices
            sums[_coefficient_of(origin, table)] += origin.grams or 0.0

    def drawn(sums: dict[str, float]) -> NDArray[np.float64]:
        total = np.zeros(DRAWS)
        for name, grams in sums.items():
            total += grams * table[name].factors(name) if name else grams
        return total

    devices, total = drawn(on_devices), drawn(elsewhere)
    for supply in supplies:  # the loss follows both the efficiency and what was supplied
        efficiency = table[name := f"{supply.meter}_efficiency"]
        loss = (1 / efficiency.draws(name) - 1) / (1 / efficiency.central - 1) if efficiency.central < 1 else 1
        total += (supply.grams or 0.0) * loss * devices / (sum(on_devices.values()) or 1)
    return (total + devices) * (_grid_factors(table[GRID]) if GRID in table else 1)


def _grid_factors(grid: Coefficient) -> NDArray[np.float64]:
    """From the countries' 5th to their 95th percentile, with the world's mean in the middle."""
    shares = seeds.stream(0, f"coefficient {GRID}").random(DRAWS)
    return np.interp(shares, (0.05, 0.5, 0.95), (grid.low, grid.central, grid.high)) / grid.central


def range_of(draws: NDArray[np.float64]) -> list[float]:
    """From 5 to 95%."""
    return [float(value) for value in np.percentile(draws, (5, 95))]


def win_share(draws: ArrayLike, field: Sequence[ArrayLike]) -> float:
    """The share of the draws in which none of the field emits less. A tie counts for both."""
    return float(np.mean(np.asarray(draws) <= np.min(np.array(field), axis=0) * (1 + 1e-9)))


def _coefficient_of(origin: OriginTotals, table: Coefficients) -> str:
    """Empty for rows that are taken as certain."""
    activity, meter = origin.activity, origin.meter
    if activity in COMPUTING or origin.source == "measured":
        name = f"{origin.source}_factor"
    elif meter in MEASURED_LINKS:
        name = MEASURED_LINKS[meter] if activity == "network" else f"{meter}_{_BY_LINK.get(activity)}"
    elif activity == "infrastructure":
        name = "infrastructure_watts"
    elif activity == "server":
        name = "modelled_factor" if meter == CPU_TIME_MODEL else meter
    else:
        name = f"{meter}_{_BY_HARDWARE.get(activity)}"
    return name if name in table else ""
