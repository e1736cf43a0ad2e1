"""Selection by statistical utility and speed, with exploration."""

import math
from collections.abc import Mapping
from statistics import fmean

from lowtide_coordinator.selection.base import FleetView, Strategy
from lowtide_coordinator.selection.support.sampling import draw_weighted

# The defaults of Oort's own code.
_EXPLORATION, _DECAY, _MIN_EXPLORATION = 0.9, 0.95, 0.2
_PACER_ROUNDS, _PACER_STEP, _FIRST_PERCENTILE = 20, 5, 10
_CLIP_QUANTILE = 0.98
_CUT = 0.7
_SHORTLIST = 5  # untried devices for each free place


class Oort(Strategy):
    """Oort (Lai et al., OSDI 2021), without over-selection. It reads the losses of trainings, and never probes."""

    needs_details = True  # each device's duration
    needs_losses = True

    def utilities(self, fleet: FleetView) -> dict[int, float]:
        """Of each device that may be chosen."""
        return {device: statistical_utility(fleet, device) for device in fleet.available}

    def select(self, fleet: FleetView) -> list[int]:
        utilities, limit_s = self.utilities(fleet), preferred_seconds(fleet)
        tried = scores(fleet, utilities, limit_s)
        untried = {d: fleet.devices[d].samples * _penalty(fleet, d, limit_s) for d in utilities if d not in tried}
        exploration = max(_EXPLORATION * _DECAY ** (fleet.round + 1), _MIN_EXPLORATION) if untried else 0.0

        chosen = _exploit(fleet, tried, math.floor(fleet.per_round * (1 - exploration)))
        fleet.memory["exploited"] = list(chosen)
        chosen += _explore(fleet, untried, fleet.per_round - len(chosen))
        return chosen + fleet.draw(sorted(utilities.keys() - chosen), fleet.per_round - len(chosen))


def statistical_utility(fleet: FleetView, device: int) -> float:
    """Samples times the root mean square of their losses. Until a device has trained, its samples."""
    view = fleet.devices[device]
    return view.samples if view.latest is None else view.latest.utility or 0.0


def scores(fleet: FleetView, utilities: Mapping[int, float], limit_s: float) -> dict[int, float]:
    """Of the devices that have trained: their utility, a bonus that grows while they wait, and a slowness penalty."""
    ranked = sorted(utilities.values()) or [0.0]
    clip = ranked[min(math.floor(len(ranked) * _CLIP_QUANTILE), len(ranked) - 1)]
    low = 0.999 * ranked[0]
    span = max(ranked[-1] - low, 1e-4)
    return {
        device: ((min(utility, clip) - low) / span + math.sqrt(0.1 * math.log(fleet.round + 1) / (latest.round + 1)))
        * _penalty(fleet, device, limit_s)
        for device, utility in utilities.items()
        if (latest := fleet.devices[device].latest) is not None
    }


def preferred_seconds(fleet: FleetView) -> float:
    """Oort's pacer, called once a round: it admits slower devices when utility stalls, and fewer when it leaps."""
    exploited = [statistical_utility(fleet, int(device)) for device in fleet.memory.get("exploited", ())]
    gains = fleet.memory["gains"] = [*fleet.memory.get("gains", ()), fmean(exploited or [0.0])][-2 * _PACER_ROUNDS :]
    (percentile,) = fleet.memory.get("percentile", [_FIRST_PERCENTILE])
    if len(gains) == 2 * _PACER_ROUNDS and (fleet.round + 1) % _PACER_ROUNDS == 0:
        before, latest = sum(gains[:_PACER_ROUNDS]), sum(gains[_PACER_ROUNDS:])
        if abs(latest - before) <= 0.1 * before:
            percentile = min(100, percentile + _PACER_STEP)
        elif abs(latest - before) >= 5 * before:
            percentile = max(_PACER_STEP, percentile - _PACER_STEP)
    fleet.memory["percentile"] = [percentile]
    durations = sorted(view.details.seconds for view in fleet.devices if view.details)
    return [*durations, math.inf][math.floor(len(durations) * percentile / 100)]


def _penalty(fleet: FleetView, device: int, limit_s: float) -> float:
    details = fleet.devices[device].details
    return (limit_s / details.seconds) ** 2 if details and details.seconds > limit_s else 1.0


def _exploit(fleet: FleetView, tried: Mapping[int, float], count: int) -> list[int]:
    least = _CUT * sorted(tried.values(), reverse=True)[count] if count < len(tried) else -math.inf
    return draw_weighted(fleet.rng, {device: score for device, score in tried.items() if score >= least}, count)


def _explore(fleet: FleetView, untried: Mapping[int, float], count: int) -> list[int]:
    shortlist = sorted(untried, key=lambda device: -untried[device])[: _SHORTLIST * count]
    return draw_weighted(fleet.rng, {device: untried[device] for device in shortlist}, count)


STRATEGY = Oort
