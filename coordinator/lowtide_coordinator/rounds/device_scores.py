"""Scores the global model for each device, on the coordinator."""

from collections.abc import Mapping

import numpy as np

from lowtide_coordinator.modes.base import ServerContext
from lowtide_core.learning.scores import pooled
from lowtide_core.learning.workloads.base import NOT_A_NUMBER
from lowtide_core.learning.workloads.interface import Metrics

_MIN_DEVICES, _MAX_DEVICES, _TRAININGS_FOR_EACH = 24, 200, 5
_FREE_MACS = 2e10  # well under a second
_SHARE_OF_TRAINING = 0.05


def can_score_devices(context: ServerContext) -> bool:
    """A device's state never reaches the coordinator, and nor does a real device's own data."""
    resolved, config = context.resolved, context.resolved.workload.config
    own_data = resolved.policy.real_devices and (config.workload.name or config.data.partition == "local")
    return not (resolved.algorithm.personal or resolved.workload.scores_need_state or own_data)


def score_devices(context: ServerContext, round: int, *, sample: bool = False) -> dict[int, Metrics]:
    """A seeded sample is all of a small fleet, and costs a small share of the run. Slow; raises Refused."""
    workload, output = context.resolved.workload, context.model.output
    joined = [index for index, device in enumerate(context.devices) if device.name]
    trainings = int(context.registry.columns["trainings"].sum())
    most = int(np.clip(trainings // _TRAININGS_FOR_EACH, _MIN_DEVICES, _MAX_DEVICES))
    training_macs = trainings * workload.work_size(context.registry.typical_samples()).operations
    macs_left, scores = max(_FREE_MACS, _SHARE_OF_TRAINING * training_macs), {}
    for place in workload.context(round).stream("scored devices").permutation(len(joined))[: most if sample else None]:
        index = joined[place]
        scores[index] = metrics = workload.evaluate_locally(output, workload.context(round, index))
        if sample and not workload.config.workload.name:  # the cost of a user's is unknown
            macs_left -= workload.spec.macs * metrics.get("samples", 0)
        if macs_left < 0:
            break
    return dict(sorted(scores.items()))


def over_all(context: ServerContext, by_device: Mapping[int, Metrics]) -> Metrics:
    """The scores on all those devices' held-out data together. There are none if the model gave NaN on any."""
    if any(NOT_A_NUMBER in metrics for metrics in by_device.values()):
        return {NOT_A_NUMBER: 1}

    def size(index: int) -> float:
        device = context.devices[index]
        trained = device.latest_training.weight if device.latest_training else 0
        return by_device[index].get("samples") or trained or device.samples

    return pooled((metrics, size(index)) for index, metrics in by_device.items())
