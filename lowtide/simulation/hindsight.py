"""The least training carbon that any fair schedule could have had, knowing what the grids really did."""

import math
from collections.abc import Sequence

import numpy as np

from device_agent.config.device_config import DeviceConfig
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.selection.support.solver import Floats, Problem, cheapest
from lowtide_core.accounting import units
from lowtide_core.grid.round_intensity import RoundIntensity

MAX_CHOICES = 20_000  # devices times rounds; a larger problem would hold up every replay by seconds
_TOLERANCE = 1e-5

# The modes in which exactly the scheduled devices train, each the whole model.
_MODES = ("fa-d", "cfa")


def hindsight_grams(resolved: ResolvedExperiment, devices: Sequence[DeviceConfig]) -> float | None:
    """The optimum under the experiment's floor, cap and ban on two rounds running, proven to 1 part in 100,000.

    None if no schedule fills every round under those rules, if the mode's training does not follow the
    schedule, if the run is too large, or if a device's size is unknown until it has trained.
    """
    experiment, selection, size = resolved.experiment, resolved.experiment.selection.widened, len(devices)
    if experiment.mode not in _MODES or size * experiment.rounds > MAX_CHOICES or not resolved.workload.knows_samples:
        return None
    if experiment.is_one_shot:  # it has no fairness rules
        return None
    if experiment.fleet.drops_out or experiment.fleet.battery_share:  # trainings are then cut short or declined
        return None
    trainings = experiment.rounds * selection.per_round
    if not size * selection.min_selections <= trainings <= size * selection.max_selections:
        return None
    grams = _actual_grams(resolved, devices)
    floors, caps = np.full(size, selection.min_selections), np.full(size, selection.max_selections)
    best = cheapest(Problem(grams, selection.per_round, floors, caps), _TOLERANCE)
    return math.fsum(grams[best.turns]) if best.complete and best.proven else None


def _actual_grams(resolved: ResolvedExperiment, devices: Sequence[DeviceConfig]) -> Floats:
    """What the ledger would record for each device's training in each round."""
    workload, rounds, rows = resolved.workload, range(resolved.config.rounds), []
    rates: dict[RoundIntensity, Floats] = {}
    for index, device in enumerate(devices):
        if (grid := device.intensity(resolved.config)) not in rates:
            rates[grid] = np.array([grid.actual(round) if grid.window(round) else math.inf for round in rounds])
        size = workload.work_size(workload.spec.samples or workload.prepare(index))
        joules = device.estimator.expected(size, None).as_recorded(resolved.config.accounting).joules
        rows.append([units.grams(joules or 0.0, rate) if rate < math.inf else rate for rate in rates[grid]])
    return np.array(rows)
