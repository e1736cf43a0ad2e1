"""Scores the final model for each device, on the coordinator, at a small share of the run's cost."""

import numpy as np

from lowtide_coordinator.modes.base import ServerContext
from lowtide_coordinator.rounds.scoring import Scorekeeper
from lowtide_core.protocol.records import finite

_FEWEST_DEVICES, _MOST_DEVICES, _TRAININGS_FOR_EACH = 24, 200, 5
_FREE_MACS = 2e10  # well under a second
_SHARE_OF_TRAINING = 0.05


def can_score_devices(context: ServerContext) -> bool:
    """A device's state never reaches the coordinator, and nor does a real device's own data."""
    resolved, config = context.resolved, context.resolved.workload.config
    own_data = resolved.policy.real_devices and (config.workload.name or config.data.partition == "local")
    return not (resolved.algorithm.personal or resolved.workload.scores_need_state or own_data)


def score_devices(context: ServerContext, round: int) -> dict[int, float]:
    """The run's metric by device, for all of a small fleet and a seeded sample of a large one. Slow; raises Refused."""
    workload, keeper, model = context.resolved.workload, Scorekeeper(context.resolved, context.progress), context.model
    joined, output = [device for device in context.devices if device.name], model.output
    trainings = sum(device.trainings for device in joined)
    most = int(np.clip(trainings // _TRAININGS_FOR_EACH, _FEWEST_DEVICES, _MOST_DEVICES))
    training_macs = trainings * workload.work_size(context.registry.typical_samples()).operations
    macs_left, scores = max(_FREE_MACS, _SHARE_OF_TRAINING * training_macs), {}
    for place in workload.context(round).stream("scored devices").permutation(len(joined))[:most]:
        index = joined[place].device_index
        metrics = workload.evaluate_locally(output, workload.context(round, index))
        if (value := finite(keeper.scores(metrics).get(keeper.metric or ""))) is not None:
            scores[index] = value
        if not workload.config.workload.name:  # the cost of a user's is unknown
            macs_left -= workload.spec.macs * metrics.get("samples", 0)
        if macs_left < 0:
            break
    return dict(sorted(scores.items()))
