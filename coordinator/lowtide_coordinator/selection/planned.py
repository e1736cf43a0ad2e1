import math

import numpy as np
from numpy.typing import NDArray

from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.selection.base import FleetView, Strategy
from lowtide_coordinator.selection.support.fairness import check_fairness, eligible
from lowtide_coordinator.selection.support.solver import Floats, Problem, cheapest
from lowtide_coordinator.selection.support.traffic import outlay_grams

_MAX_ROUNDS = 128  # planned one by one; turns for any further ones are only set aside
_MAX_CHOICES = 120_000  # devices times rounds, which keeps one solution to a second or two
_TOLERANCE = 1e-4
_DRIFT = 0.01  # of the fleet's estimates, from those that were planned on
_EMPTY = -1.0


class Planned(Strategy):
    """The cheapest whole schedule, on the forecasts, under CA-FCS's floor, cap and ban on two rounds running.

    The plan lives in `fleet.memory`, from the present round on, and is made anew when the fleet departs from it.
    """

    foreseeable = True

    def check(self, settings: Selection, devices: int, rounds: int) -> list[str]:
        check_fairness(settings, devices, rounds)
        return []  # its warning is of the short rounds that a plan avoids

    def lookahead(self, settings: Selection, rounds: int) -> int:
        return min(rounds, _MAX_ROUNDS) - 1

    def select(self, fleet: FleetView) -> list[int]:
        if fleet.new_forecast or not _plan_holds(fleet):
            _make_plan(fleet)
        chosen, memory = _next_turns(fleet), fleet.memory
        memory["turns"] = memory["turns"][fleet.per_round :]
        memory["available"], memory["grams"] = memory["available"][1:], memory["grams"][1:]
        memory["expected"] = [fleet.round + 1, int(np.sum(fleet.times_selected)) + len(chosen)]
        return chosen


def _next_turns(fleet: FleetView) -> list[int]:
    return [int(device) for device in fleet.memory["turns"][: fleet.per_round] if device != _EMPTY]


def _plan_holds(fleet: FleetView) -> bool:
    memory = fleet.memory
    return (
        bool(memory.get("turns"))
        and memory["expected"] == [fleet.round, np.sum(fleet.times_selected)]
        and memory["available"][0] == len(fleet.available)
        and math.isclose(memory["grams"][0], np.asarray(fleet.grams)[np.asarray(fleet.available)].sum(), rel_tol=_DRIFT)
        and bool(np.isin(_next_turns(fleet), eligible(fleet)).all())
    )


def _make_plan(fleet: FleetView) -> None:
    left = fleet.rounds - fleet.round
    rounds = min(left, _MAX_ROUNDS, max(3, _MAX_CHOICES // fleet.size))
    rounds -= (left - rounds) % 2  # an even number of later rounds can always be filled
    later = left - rounds
    estimates = _estimates(fleet, rounds)
    grams = outlay_grams(fleet, estimates) if fleet.settings.count_traffic else estimates.copy()
    later_grams = _typical(grams)
    grams[list(fleet.previous), 0] = math.inf
    times = np.array(fleet.times_selected)
    owed, room = ((limit - times).clip(0) for limit in (fleet.settings.min_selections, fleet.settings.max_selections))

    def solve(grams: Floats) -> NDArray[np.bool_]:
        return cheapest(Problem(grams, fleet.per_round, owed, room, later, later_grams), _TOLERANCE).turns

    # Leases depend on timing, so they are looked at only if they are in the way. Live and replay then agree.
    asleep = np.array([device.until for device in fleet.devices])[:, None] > fleet.round + np.arange(rounds)
    if ((turns := solve(grams)) & asleep).any():
        turns = solve(np.where(asleep, math.inf, grams))

    kept = min(rounds, later or rounds)  # so that the last plan of a long run is not a short one
    rows = (np.flatnonzero(column).tolist() for column in turns.T[:kept])
    fleet.memory["turns"] = [device for row in rows for device in row + [_EMPTY] * (fleet.per_round - len(row))]
    known = np.isfinite(estimates)
    fleet.memory["available"] = known.sum(axis=0)[:kept].tolist()
    fleet.memory["grams"] = estimates.sum(axis=0, where=known)[:kept].tolist()


def _estimates(fleet: FleetView, rounds: int) -> Floats:
    """By device and round. Past its forecast a device costs its mean, and one that has fallen silent stays so."""
    numbers = range(fleet.round, fleet.round + rounds)
    grams = np.array([[device.estimate(round) for round in numbers] for device in fleet.devices])
    away = np.ones(fleet.size, bool)
    away[list(fleet.available)] = False
    awake = np.array([device.until <= fleet.round for device in fleet.devices])
    silent = away & awake & (grams[:, 0] != math.inf)
    grams = np.where(np.isnan(grams), _typical(grams)[:, None], grams)
    grams[silent] = grams[away, 0] = math.inf
    return grams


def _typical(grams: Floats) -> Floats:
    """Each device's mean over the rounds in which it can train, or infinity if there are none."""
    known = np.isfinite(grams)
    means: Floats = grams.sum(axis=1, where=known) / known.sum(axis=1).clip(1)
    return np.where(known.any(axis=1), means, math.inf)


STRATEGY = Planned
