"""The optimiser on the server, which follows any algorithm."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lowtide_core.errors import require
from lowtide_core.learning.tensors import ModelSpec, average, join_groups, split_groups
from lowtide_core.protocol.arrays import Tensors

_ADAM_DECAY = 0.99  # beta 2 of Reddi et al.
_ADAM_FLOOR = 1e-3  # their tau


@dataclass(frozen=True)
class Aggregation:
    """The experiment's `[aggregation]` table. The defaults take the algorithm's model as it is."""

    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: float | None = None  # default: 1 for sgd, 0.01 for adam
    momentum: float | None = None  # default: 0 for sgd, 0.9 for adam
    nesterov: bool = False
    decay_rounds: int | None = None  # over which the learning rate falls evenly, to `decay_to` of itself
    decay_to: float = 0.3
    averaging: float = 0.0  # the decay of the running average that is served; 0 serves the latest model
    keep_outliers: bool = False  # whether an update that is far from the others is merged all the same

    def __post_init__(self) -> None:
        require(self.learning_rate is None or self.learning_rate > 0, "learning_rate must be above 0.")
        require(0 <= (self.momentum or 0) < 1, "momentum must be at least 0 and below 1.")
        require(self.decay_rounds is None or self.decay_rounds >= 1, "decay_rounds must be at least 1.")
        require(0 < self.decay_to <= 1, "decay_to is a share: above 0, and 1 at most.")
        require(0 <= self.averaging < 1, "averaging must be at least 0 and below 1.")


@dataclass(frozen=True)
class ServerOptimizer:
    """Takes the algorithm's change of the model for a gradient (Reddi et al., arXiv 2003.00295).

    Only parameters are optimised. Buffers stay as the algorithm gave them, so a variance stays positive.
    """

    settings: Aggregation = field(default_factory=Aggregation)

    def step(self, model: Tensors, sent: Tensors, merged: Tensors, state: Tensors, spec: ModelSpec) -> Tensors:
        """The next model. `sent` is `model` after compression, and `merged` what the algorithm made of that."""
        latest = dict(merged)
        steps = int(state["steps"][0]) if "steps" in state else 0
        with np.errstate(all="ignore"):  # the caller discards a model that is not finite
            for name in (tensor.name for tensor in spec.parameters if tensor.name in model):
                change = latest[name] - sent[name]
                move = self._rate(steps) * self._direction(name, change, state)
                # This is the server's own model plus the move, so what a codec lost on the way down is not kept.
                # In this form it is exactly the mean where there is no codec and no optimiser.
                latest[name] += (model[name] - sent[name]) + (move - change)
            if self.settings.averaging:
                # At first the model changes quickly, so the average reaches back only a quarter of the way.
                decay = min(self.settings.averaging, steps / (steps + 3))
                served = average([(self.output(model, state), decay), (latest, 1 - decay)])
                counters = {name: tensor for name, tensor in latest.items() if tensor.dtype.kind != "f"}
                state.update(join_groups({"served": served | counters}))
        state["steps"] = np.array([steps + 1])
        return latest

    def output(self, model: Tensors, state: Tensors) -> Tensors:
        """The model that is evaluated, and saved for the user."""
        return split_groups(state)["served"] or model

    def _rate(self, steps: int) -> float:
        settings = self.settings
        first = settings.learning_rate or (0.01 if settings.optimizer == "adam" else 1.0)
        elapsed = min(1.0, steps / settings.decay_rounds) if settings.decay_rounds else 0.0
        return first * (1 - elapsed * (1 - settings.decay_to))

    def _direction(self, name: str, change: NDArray[Any], state: Tensors) -> NDArray[Any]:
        """One tensor's step at a learning rate of 1. It advances the optimiser's state."""
        adam, direction = self.settings.optimizer == "adam", change
        momentum = (0.9 if adam else 0.0) if self.settings.momentum is None else self.settings.momentum
        if momentum:
            velocity = state.get(f"velocity/{name}", 0 * change)
            direction = state[f"velocity/{name}"] = np.float32(momentum) * velocity + change
            if self.settings.nesterov:
                direction = np.float32(momentum) * direction + change
        if adam:  # hypot, since a square could overflow and freeze its parameter for good
            spread = math.sqrt(_ADAM_DECAY) * state.get(f"spread/{name}", _ADAM_FLOOR)
            state[f"spread/{name}"] = np.hypot(spread, math.sqrt(1 - _ADAM_DECAY) * change)
            direction = (1 - momentum) * direction / (state[f"spread/{name}"] + _ADAM_FLOOR)
        return direction
