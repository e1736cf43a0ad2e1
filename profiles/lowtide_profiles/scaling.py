"""How a training's cost grows with its steps and its operations."""

from collections.abc import Sequence

import numpy as np

from lowtide_core.accounting.cost import STEP_OVERHEAD_MACS, WorkSize

FIXED_SHARE = 0.1  # of a recorded training, where the profile gives no fixed cost


def equivalent_macs(work_size: WorkSize, overhead_macs: float = STEP_OVERHEAD_MACS) -> float:
    """The work, with each step's overhead as the multiply-accumulates that would cost as much."""
    updates = work_size.steps * work_size.step.update_macs if work_size.step else 0
    return work_size.operations + updates + overhead_macs * _weighted_steps(work_size)


def fit_overhead(recorded: Sequence[tuple[WorkSize, float]]) -> float:
    """A step's overhead in multiply-accumulates, from trainings and their costs without the fixed part.

    It is where the line through the cost of a step meets no work. Steps of much the same size give no line.
    """
    macs = np.array([equivalent_macs(size, 0) / _weighted_steps(size) for size, _ in recorded])
    costs = np.array([cost / _weighted_steps(size) for size, cost in recorded])
    if not recorded or macs.max() < 2 * macs.min() or costs.min() <= 0:
        return STEP_OVERHEAD_MACS
    slope, intercept = np.polyfit(macs, costs, 1, w=1 / costs)  # errors are relative
    return max(0.0, float(intercept / slope)) if slope > 0 else STEP_OVERHEAD_MACS


def format_1_ratio(recorded: Sequence[tuple[WorkSize, float]], nearest: WorkSize, wanted: WorkSize) -> float:
    """The ratio of two trainings' work in a run that release 0.1.0 began: by samples and forward passes alone."""
    macs, overhead = np.array([size.macs for size, _ in recorded], float), 0.0
    if macs.max() >= 2 * macs.min():
        slope, intercept = np.polyfit(macs, [cost / size.passes for size, cost in recorded], 1)
        overhead = float(intercept / slope) if slope > 0 and intercept >= 0 else 0.0
    return wanted.passes * (overhead + wanted.macs) / (nearest.passes * (overhead + nearest.macs))


def _weighted_steps(work_size: WorkSize) -> float:
    """A forward pass over a batch has a third of a step's overhead."""
    return work_size.batches * (work_size.epochs + work_size.forward_passes / 3)
