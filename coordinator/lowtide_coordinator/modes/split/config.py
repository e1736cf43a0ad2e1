"""Checks the experiment's `[split]` table against its model and its clock."""

from lowtide_coordinator.config.experiment import SplitSettings
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_core.errors import Refused, require
from lowtide_core.grid.readers.demand_response import read_schedule
from lowtide_core.grid.readers.power import read_series
from lowtide_core.grid.signal import Uncovered
from lowtide_core.learning.split.cut import Splittable
from lowtide_core.learning.split.protocol import SplitConfig
from lowtide_core.limits import MAX_PAYLOAD_BYTES


def split_config(resolved: ResolvedExperiment) -> SplitConfig:
    experiment, cuts = resolved.experiment, resolved.workload.provide(Splittable).cuts()
    cut, counts_idle, numbers = experiment.split.cut, experiment.split.bill_idle_server, [each.number for each in cuts]
    require(
        isinstance(cut, str) or cut in numbers,
        f"split.cut is {cut}, but this model can be cut only after block {', '.join(map(str, numbers))}. "
        "The last of those leaves it whole.",
    )
    fixed = cut if isinstance(cut, int) else 0
    config = SplitConfig(cuts, "fixed" if isinstance(cut, int) else cut, fixed, counts_idle)
    require(
        experiment.training.clip_norm is None or cut == numbers[-1],
        "training.clip_norm needs the whole model's gradient, which neither half has. Remove it, or use mode fa-d.",
    )
    require(
        max(each.up_bytes(experiment.training.batch_size + 1) for each in config.allowed) <= MAX_PAYLOAD_BYTES,
        f"One batch's activations would be over the limit of {MAX_PAYLOAD_BYTES} bytes. Lower training.batch_size.",
    )
    if not resolved.policy.real_devices:  # those have files of their own
        _check_signals(experiment.split, *resolved.config.clock.interval(0, experiment.rounds))
    return config


def _check_signals(split: SplitSettings, start: float, end: float) -> None:
    if split.cut == "renewable":
        require(split.production, 'split.cut = "renewable" needs split.production, a trace of on-site power.')
        try:
            read_series(str(split.production)).mean(start, end)
        except Uncovered as error:
            raise Refused(f"{error} Move clock.start, lower rounds or clock.round, or give a longer trace.") from error
    if split.cut == "demand-response":
        require(
            split.demand_response,
            'split.cut = "demand-response" needs split.demand_response, a CSV file of start,end,reduction.',
        )
        read_schedule(str(split.demand_response))
