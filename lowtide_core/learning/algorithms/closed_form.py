from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtide_core.errors import require
from lowtide_core.learning import ridge
from lowtide_core.learning.algorithms.base import Algorithm, AlgorithmContext
from lowtide_core.learning.workloads.interface import Update
from lowtide_core.protocol.arrays import Tensors

PENALTY = "penalty"  # in the state: that of the latest solution
_COUNT = "count"
_SHARPNESS, _MIN_UNEXPLAINED = 2.5, 0.05  # chosen for the least cross-entropy on validation data


@dataclass(frozen=True)
class ClosedForm(Algorithm):
    """Ridge regression on fixed features, from each device's sums (Fed3R, Fanì et al. 2024).

    The state holds the sums of every device so far, so each solution is that of all their examples pooled.
    """

    penalty: float | None = None  # on the squared weights, beside the mean squared error; default: found from the sums

    sum_only = True

    def __post_init__(self) -> None:
        require(self.penalty is None or 1e-12 <= self.penalty <= 1e12, "penalty must be from 1e-12 to 1e12.")

    def aggregate(self, model: Tensors, updates: Sequence[Update], context: AlgorithmContext) -> Tensors:
        state, names = context.state, list(updates[0].extras)
        for update in updates:
            for name, mean in (update.extras | {_COUNT: np.ones(1)}).items():
                state[name] = state.get(name, 0.0) + update.weight * mean.astype(np.float64)
        count = float(state[_COUNT][0])
        solution = ridge.solve({name: state[name] / count for name in names}, count, self.penalty)
        state[PENALTY] = np.array([solution.penalty])
        # Fitted to labels of 0 and 1, class scores are too close together for logits. Scaling changes no prediction.
        scale = 1.0 if ridge.SQUARES in names else _SHARPNESS / max(solution.unexplained, _MIN_UNEXPLAINED)
        solved = {name: solution.weight if model[name].ndim == 2 else solution.bias for name in context.parameters}
        return model | {name: (scale * values).astype(model[name].dtype) for name, values in solved.items()}


ALGORITHM = ClosedForm
