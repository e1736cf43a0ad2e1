"""A Gymnasium environment, as a Q-network sees it: arrays go in, and action numbers come out."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from lowtide_core import seeds
from lowtide_core.errors import Refused, refusing_failure, require
from lowtide_core.learning.environments import ENVIRONMENTS
from lowtide_core.plugins import is_file_reference
from lowtide_core.processes.watchdog import made_progress, watched

Observation = NDArray[Any]
Policy = Callable[[Observation], int]


class Step(NamedTuple):
    """One transition in an environment."""

    before: Observation
    action: int
    reward: float
    after: Observation
    terminal: bool  # nothing more can be earned, as there can after an episode that was only cut short


class Environment:
    """A Gymnasium environment with array observations, and actions numbered from 0."""

    def __init__(self, name: str, episode_steps: int) -> None:
        self._name, self._episode_steps = name, episode_steps
        self._environment = environment = _make(name)
        actions, self._space = environment.action_space, environment.observation_space
        if not isinstance(actions, spaces.Discrete):
            raise Refused(f"Q-learning needs discrete actions, and {name} has {actions}. Choose another environment.")
        require(self._space.is_np_flattenable, f"{name} has observations of no fixed size: {self._space}.")
        self.actions, self._first_action = int(actions.n), int(actions.start)
        listed = None if environment.spec is None else environment.spec.reward_threshold
        self.threshold: float | None = getattr(environment.unwrapped, "reward_threshold", listed)
        self.example = self._encode(self._space.sample())

    def episode(self, policy: Policy, seed: int) -> Iterator[Step]:
        before = self._encode(self._environment.reset(seed=seed)[0])
        for _ in range(self._episode_steps):
            action = policy(before)
            observation, reward, terminal, cut_short, _ = self._environment.step(self._first_action + action)
            made_progress()
            after = self._encode(observation)
            require(math.isfinite(reward), f"{self._name} gave the reward {reward}.")
            yield Step(before, action, float(reward), after, bool(terminal))
            if terminal or cut_short:
                return
            before = after

    def close(self) -> None:
        self._environment.close()

    def _encode(self, observation: Any) -> Observation:
        """Always a copy, since an environment may write its next observation into the same array."""
        space = self._space
        if isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3):
            image = np.array(observation, np.uint8, ndmin=3)
            return np.ascontiguousarray(image.transpose(2, 0, 1)) if image.shape[2] <= 4 < len(image) else image
        if isinstance(space, spaces.Box):
            return np.array(observation, np.float32, ndmin=1)
        return np.array(spaces.flatten(space, observation), bool if isinstance(space, spaces.Discrete) else np.float32)


def _make(name: str) -> gymnasium.Env[Any, Any]:
    with refusing_failure(
        f"The environment {name} could not be made", "Give a Gymnasium id, robot-grid or FILE.py:NAME."
    ):
        own = name in ENVIRONMENTS.built_in() or is_file_reference(name)
        with seeds.seeding_globals(0):
            make = ENVIRONMENTS.load(name) if own else lambda: gymnasium.make(name, disable_env_checker=True)
        # What it draws as it is made, such as a maze, is the same each time.
        with seeds.seeding_globals(1), watched("The environment", loading=True):
            environment = make()
    if not isinstance(environment, gymnasium.Env):
        raise Refused(f"{name} returned a {type(environment).__name__}, not a gymnasium.Env.")
    return environment
