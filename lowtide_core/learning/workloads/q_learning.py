"""Federated deep Q-learning. Each device explores an environment of its own, and keeps its own replay buffer."""

import contextlib
import functools
import importlib.util
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from lowtide_core import seeds
from lowtide_core.accounting.cost import WorkSize
from lowtide_core.data.datasets import input_scale
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused, require
from lowtide_core.learning.settings import Reinforcement, TaskConfig
from lowtide_core.learning.split.cut import Cut
from lowtide_core.learning.tensors import join_groups, split_groups
from lowtide_core.learning.traced.requests import VALUES_BATCH, GraphRequest, ModelUse
from lowtide_core.learning.trainer.batching import Dimensions
from lowtide_core.learning.trainer.q_learning import Target, best_action, learn, temporal_difference
from lowtide_core.learning.workloads._torch import TorchWorkload, spec_of
from lowtide_core.learning.workloads._transitions import Transitions
from lowtide_core.learning.workloads.base import CollectsData, PoolsData
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.packages import install_command
from lowtide_core.protocol.arrays import Tensors, pack_arrays
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.policy import RunPolicy

if TYPE_CHECKING:
    from lowtide_core.learning.environments.base import Environment

_MAX_BUFFER_BYTES = 1 << 30


@dataclass(frozen=True)
class QLearning(TorchWorkload, CollectsData, PoolsData):
    """Learns the values of actions. A sample is one step in the environment.

    Its state holds the replay buffer and the target network.
    """

    @classmethod
    def build(cls, config: TaskConfig, policy: RunPolicy) -> Self:
        training = config.training
        require(
            not (training.loss or training.metrics or training.is_lbfgs),
            "Q-learning has its own loss and metrics, and cannot use L-BFGS. Remove those keys from [training].",
        )
        settings = config.reinforcement
        require(
            config.data == Data(validation=config.data.validation),
            "With reinforcement.environment, the data comes from the environment. "
            "Remove [data], but for data.validation.",
        )
        _example.cache_clear()  # a user's file may have changed since an earlier run in this process
        with _environment(settings) as environment:
            example, actions = environment.example, environment.actions
        most = _MAX_BUFFER_BYTES // _step_bytes(example)
        require(settings.buffer <= most, f"reinforcement.buffer would pass the limit of 1 GiB. Lower it to {most}.")
        return cls(config, spec_of(config, example.shape, actions, settings.steps, policy))

    def work_size(self, samples: int) -> WorkSize:
        size, environment = super().work_size(samples), str(self.config.reinforcement.for_devices().environment)
        return replace(size, dataset=environment, forward_passes=float(size.epochs))  # the target network's

    def why_no_steps(self) -> str:
        return self.config.training.why_no_steps()

    def collection_size(self, samples: int) -> WorkSize:
        return replace(self.work_size(samples).forward_only(samples), batch_size=1)

    def prepare(self, device_index: int) -> int:
        if self.config.own_files:
            with _environment(self.config.reinforcement) as environment:
                require(
                    (environment.example.shape, environment.actions) == (self.spec.shape, self.spec.classes),
                    "This device's environment differs from the coordinator's, in its observations or its actions.",
                )
        return self.spec.samples

    def first_graph(self, cuts: Sequence[Cut]) -> GraphRequest:
        return GraphRequest("q-step", self.config.training.batch_size)

    def needs_backend(self, use: ModelUse) -> bool:
        return True  # even a device that only uploads its steps acts on the model

    def _programs(self, dimensions: Dimensions, use: ModelUse, device_index: int) -> Iterator[GraphRequest]:
        yield GraphRequest("forward", 1)
        if use.trains:
            yield from (GraphRequest("forward", VALUES_BATCH), self.first_graph(()))

    def collect(self, model: Tensors, context: Context) -> None:
        self._extend_buffer(context.state, [self._explore(model, context)])

    def train(self, model: Tensors, context: Context) -> Update:
        state, samples = context.state, self.spec.samples
        target = Target(split_groups(state)["target"] or model, int(state.get("target_age", [0])[0]))
        with self._network(model, context.round, context.device) as network:
            metrics, target = learn(network, _buffer(state), target, self.config, samples, context)
            state.update(join_groups({"target": target.tensors}), target_age=np.array([target.age]))
            return Update(network.tensors(), samples, metrics)

    def uploads_data_in(self, round: int) -> bool:
        return True

    def export_data(self, context: Context) -> Blob:
        return pack_arrays(vars(_buffer(context.state)[-self.spec.samples :]))

    def data_bytes(self, round: int, device_index: int) -> int:
        return self.spec.samples * _step_bytes(_example(self.config.reinforcement))

    def check_data(self, upload: Blob) -> Transitions:
        return Transitions.unpack(upload, self.spec, _example(self.config.reinforcement).dtype)

    def data_scale(self, upload: Blob) -> float:
        return input_scale(self.check_data(upload).before)

    def train_pooled(self, model: Tensors, uploads: Iterable[Blob], context: Context) -> Update:
        self._extend_buffer(context.state, list(map(self.check_data, uploads)))
        return self.train(model, context)

    def probe(self, model: Tensors, context: Context) -> Metrics:
        steps = self._explore(model, context)
        with self._network(model, context.round, context.device) as network:
            return temporal_difference(network, steps, self.config.reinforcement.discount)

    def evaluate(self, model: Tensors, context: Context) -> Metrics:
        return self._run_episodes(model, context.round, "test")

    def validate(self, model: Tensors, context: Context) -> Metrics:
        return self._run_episodes(model, context.round, "validation") if self.config.data.validation else {}

    def _run_episodes(self, model: Tensors, round: int, purpose: str) -> Metrics:
        """Acts greedily. The loss is minus the mean return, and the accuracy is the share of episodes solved."""
        settings = self.config.reinforcement
        with _environment(settings) as environment, self._network(model, round, 0) as network:
            policy = functools.partial(best_action, network)
            starts = (seeds.derive(0, f"{purpose} episode", episode) for episode in range(settings.episodes))
            returns = [sum(step.reward for step in environment.episode(policy, start)) for start in starts]
            threshold = environment.threshold if settings.solved_at is None else settings.solved_at
        solved = {} if threshold is None else {"accuracy": fmean(earned >= threshold for earned in returns)}
        return {"samples": len(returns), "loss": -fmean(returns)} | solved

    def _explore(self, model: Tensors, context: Context) -> Transitions:
        """A round starts a fresh episode, since an environment's state cannot be stored."""
        settings, rng = self.config.reinforcement, context.stream("exploration")
        chance = settings.exploration_in(context.round)
        with _environment(settings) as environment, self._network(model, context.round, context.device) as network:

            def policy(observation: NDArray[Any]) -> int:
                explores = rng.random() < chance
                return int(rng.integers(environment.actions)) if explores else best_action(network, observation)

            episodes = (environment.episode(policy, int(rng.integers(1 << 31))) for _ in itertools.count())
            return Transitions.of(list(itertools.islice(itertools.chain.from_iterable(episodes), settings.steps)))

    def _extend_buffer(self, state: Tensors, fresh: list[Transitions]) -> None:
        """The oldest steps make way. All of the fresh ones stay, even if they alone are more than the buffer."""
        capacity = max(self.config.reinforcement.buffer, sum(map(len, fresh)))
        parts = [_buffer(state), *fresh] if split_groups(state)["buffer"] else fresh
        state.update(join_groups({"buffer": vars(Transitions.joined(parts)[-capacity:])}))


def _buffer(state: Tensors) -> Transitions:
    return Transitions(**split_groups(state)["buffer"])


def _environment(settings: Reinforcement) -> contextlib.closing["Environment"]:
    """A new one each time, so that nothing passes from one device's episodes to another's."""
    if not importlib.util.find_spec("gymnasium"):
        raise Refused(f"Reinforcement learning needs Gymnasium. Run {install_command('gymnasium')}.")
    from lowtide_core.learning.environments.base import Environment

    return contextlib.closing(Environment(str(settings.environment), settings.episode_steps))


@functools.lru_cache(maxsize=2)
def _example(settings: Reinforcement) -> NDArray[Any]:
    with _environment(settings) as environment:
        return environment.example


def _step_bytes(observation: NDArray[Any]) -> int:
    return 2 * observation.nbytes + 8 + 4 + 1  # the action, the reward, and whether it was the last


WORKLOAD = QLearning
