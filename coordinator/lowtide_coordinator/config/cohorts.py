"""Whether a replay simulates its idle devices by cohort, and the limits on a fleet that follow from that."""

from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.selection.base import Strategy
from lowtide_core.errors import require
from lowtide_core.learning.workloads.base import ResolvedWorkload
from lowtide_core.limits import MAX_DEVICES
from lowtide_core.runtime.policy import RunPolicy

_MAX_WITHOUT = 1_000  # devices, by default. Up to here, each has ledger rows of its own

# The modes in which a device that is not selected only checks in and sleeps.
_MODES = ("fa-d", "split")


def uses_cohorts(
    experiment: Experiment, policy: RunPolicy, strategy: Strategy, workload: ResolvedWorkload
) -> tuple[bool, list[str]]:
    """With any warning. Raises Refused for a fleet that would need too many agents."""
    fleet, obstacle = experiment.fleet, _obstacle(experiment, policy, workload)
    if fleet.devices > MAX_DEVICES:
        too_many = f"fleet.devices is {fleet.devices:,}. Over {MAX_DEVICES:,}, idle devices are simulated by cohort"
        require(not obstacle, f"{too_many}, which cannot be done here: {obstacle}.")
        require(not strategy.probes, f"{too_many}, and the strategy {experiment.selection.strategy} wakes them.")
        turns = experiment.rounds * experiment.selection.widened.per_round
        require(
            turns <= MAX_DEVICES,
            f"{too_many}, and at most {MAX_DEVICES:,} may be selected. Lower rounds or selection.per_round, "
            f"whose product is {turns:,}.",
        )
    wanted = fleet.devices > _MAX_WITHOUT if fleet.cohorts is None else fleet.cohorts
    warning = f"fleet.cohorts is ignored, and every device has an agent of its own: {obstacle}."
    return wanted and not obstacle, [warning] * bool(obstacle and fleet.cohorts)


def _obstacle(experiment: Experiment, policy: RunPolicy, workload: ResolvedWorkload) -> str:
    if experiment.fleet.cohorts is False:
        return "fleet.cohorts is false"
    if policy.real_time:
        return "the run is live"
    if experiment.mode not in _MODES:
        return f"only the modes {' and '.join(_MODES)} have cohorts"
    if experiment.data.partition == "local" or (workload.knows_samples and not workload.spec.samples):
        return "each device has its own number of samples"
    return ""
