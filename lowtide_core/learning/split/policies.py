"""How a device chooses its cut. The rules are fitted to the examples of Frohlich et al. (arXiv 2608.14242).

Costs come in the order of their cuts, the whole model last. Ties go to the later cut.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lowtide_core.learning.split.costs import CutCost


@dataclass(frozen=True)
class Choice:
    """A policy's cut, and whether that meets the policy's limit."""

    cut: int
    complies: bool = True


def least_carbon(
    costs: Sequence[CutCost], device_grams_per_kwh: float, server_grams_per_kwh: float, *, bill_idle: bool
) -> Choice:
    """Counts the device, the server and the network."""
    intensities = device_grams_per_kwh, server_grams_per_kwh
    cheapest = min(reversed(costs), key=lambda cost: cost.grams(*intensities, bill_idle=bill_idle))
    return Choice(cheapest.cut)


def within_budget(costs: Sequence[CutCost], joules: float) -> Choice:
    """The most work that the device can do within the budget, or else the least that it can do at all."""
    if fitting := [cost for cost in reversed(costs) if cost.joules <= joules]:
        return Choice(max(fitting, key=lambda cost: cost.joules).cut)
    return Choice(min(reversed(costs), key=lambda cost: cost.joules).cut, complies=False)


def reduced_by(costs: Sequence[CutCost], share: float) -> Choice:
    """Demand response: the device's energy falls by that share of what the whole model takes."""
    return within_budget(costs, (1 - share) * costs[-1].joules) if share else Choice(costs[-1].cut)


def break_even(split: CutCost, whole: CutCost, server_grams_per_kwh: float, *, bill_idle: bool) -> float | None:
    """The device's g/kWh at which the two emit the same. None if one of them emits less on every grid."""
    saved = whole.device_joules - split.device_joules
    added = split.server_joules(bill_idle=bill_idle) - whole.server_joules(bill_idle=bill_idle)
    return server_grams_per_kwh * added / saved if saved * added > 0 else None
