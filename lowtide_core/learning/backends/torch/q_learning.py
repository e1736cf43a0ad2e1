"""Deep Q-learning (Mnih et al., 2015) on a model that is loaded. Callers hold `exclusive`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from lowtide_core.learning.backends.torch.model import TorchModel
from lowtide_core.learning.backends.torch.training.optimizer import LocalOptimizer
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.workloads._transitions import Transitions
from lowtide_core.learning.workloads.interface import Context, Metrics
from lowtide_core.processes.watchdog import made_progress
from lowtide_core.protocol.arrays import Tensors

_VALUES_AT_ONCE = 1 << 20  # observed values in one forward pass, which bounds its memory


@dataclass(frozen=True)
class Target:
    """The older copy of the network against which rewards are projected."""

    tensors: Tensors
    age: int = 0  # in updates


def best_action(model: TorchModel, observation: NDArray[Any]) -> int:
    return int(_values(model, observation[None]).argmax())


def learn(
    model: TorchModel,
    buffer: Transitions,
    target: Target,
    task_config: TaskConfig,
    samples: int,
    context: Context,
) -> tuple[Metrics, Target]:
    """Trains in place, on `epochs` draws from the buffer for each of a round's new samples."""
    training, settings = task_config.training, task_config.reinforcement
    optimizer = LocalOptimizer(model, training, context.round, context.steps)
    rng, losses = context.stream("batches"), []
    updates = math.ceil(training.epochs * samples / training.batch_size)
    while updates:
        online = model.tensors()
        if target.age >= settings.target_updates:
            target = Target(online)
        # One module serves as both networks, so all the batches until the next refresh are projected at once.
        count = min(updates, settings.target_updates - target.age)
        batches = rng.integers(len(buffer), size=(count, training.batch_size))
        model.load(target.tensors)
        distinct, inverse = np.unique(batches, return_inverse=True)
        goals = _goals(model, buffer[distinct], settings.discount)[torch.from_numpy(inverse.reshape(batches.shape))]
        model.load(online)
        model.module.train()
        for rows, goal in zip(batches, goals, strict=True):
            loss = _losses(model.scores(model.feed.tensors(buffer.before[rows])), buffer.actions[rows], goal)
            optimizer.backward(loss.mean())
            optimizer.step()
            losses.append(loss.detach())
            made_progress()
        updates -= len(batches)
        target = Target(target.tensors, target.age + len(batches))
    return _metrics(torch.cat(losses), samples), target


def temporal_difference(model: TorchModel, steps: Transitions, discount: float) -> Metrics:
    """The loss on some steps, with the network as its own target."""
    losses = _losses(_values(model, steps.before), steps.actions, _goals(model, steps, discount))
    return _metrics(losses, len(steps))


@torch.no_grad()
def _values(model: TorchModel, observations: NDArray[Any]) -> torch.Tensor:
    if model.module.training:
        model.module.eval()
    size = max(1, _VALUES_AT_ONCE // observations[0].size)
    parts = (model.feed.tensors(observations[at : at + size]) for at in range(0, len(observations), size))
    return torch.cat([model.scores(part)[:, : model.classes] for part in parts])


def _goals(model: TorchModel, steps: Transitions, discount: float) -> torch.Tensor:
    rewards, terminal = (torch.tensor(column, device=model.device) for column in (steps.rewards, steps.terminal))
    return rewards + discount * _values(model, steps.after).amax(dim=1).masked_fill(terminal, 0)


def _losses(values: torch.Tensor, actions: NDArray[np.int64], goals: torch.Tensor) -> torch.Tensor:
    taken = values.gather(1, torch.tensor(actions, device=values.device)[:, None])[:, 0]
    return functional.huber_loss(taken, goals, reduction="none")


def _metrics(losses: torch.Tensor, samples: int) -> Metrics:
    utility = samples * float(losses.double().square().mean().sqrt())
    return {"samples": samples, "loss": float(losses.mean()), "utility": utility}
