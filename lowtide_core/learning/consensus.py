"""Who hears from whom in consensus-driven federated averaging.

Both sides use this, so that devices with a published table reach the coordinator's own answer without it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from lowtide_core import seeds
from lowtide_core.errors import require
from lowtide_core.grid.clock import Duration, parse_duration
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.messages import TRAIN, Task

SKETCH_VALUES = 64
NORMS = ("update_norm", "buffers_norm")  # the metrics in which a device gives the `Norms` of its training

Topology: TypeAlias = Literal["random", "ring", "full", "star", "graph"]


@dataclass(frozen=True)
class Consensus:
    """The experiment's `[consensus]` table."""

    topology: Topology = "random"
    neighbours: int = 1  # for "random"
    edges: tuple[tuple[int | str, int | str], ...] = ()  # for "graph": devices by index or by name
    patience: Duration = "5m"  # for a neighbour; never more than a third of the deadline
    observe_every: int = 1  # rounds between the devices' evaluations of their models

    def __post_init__(self) -> None:
        require(self.neighbours >= 1 and self.observe_every >= 1, "neighbours and observe_every must be at least 1.")
        require((self.topology == "graph") == bool(self.edges), 'topology = "graph" and edges go together.')
        require(all(one != other for one, other in self.edges), "an edge joins two different devices.")
        parse_duration(self.patience)


@dataclass(frozen=True)
class ConsensusConfig:
    """The mode's settings as devices get them. Its edges are device names or indices, as text."""

    topology: Topology
    neighbours: int
    edges: tuple[tuple[str, str], ...]
    patience_s: float
    observe_every: int
    runs_offline: bool = False  # whether devices follow the published schedule while the coordinator is down
    keep_outliers: bool = False

    def observes(self, round: int, rounds: int) -> bool:
        """Whether devices evaluate their models in this round."""
        return round % self.observe_every == 0 or round == rounds - 1


@dataclass(frozen=True)
class Neighbours:
    """The settings of one device's task: whose models it receives, and who receives its own."""

    senders: tuple[str, ...] = ()
    receivers: tuple[str, ...] = ()
    left_out: bool = False  # its own model was far from the others, so it starts from its neighbours' alone


def tasks(
    config: ConsensusConfig,
    seed: int,
    round: int,
    active: Sequence[int],
    previous: Sequence[int],
    names: Sequence[str],
    left_out: Collection[int] = (),
) -> dict[int, Task]:
    """For the active devices, and for those of the round before whose models are needed. Nobody hears `left_out`."""
    previous = [index for index in previous if index not in left_out]
    senders = _senders(config, seeds.stream(seed, "neighbours", round), active, previous, names)
    senders = {index: [sender for sender in heard if sender not in left_out] for index, heard in senders.items()}
    receivers: dict[int, list[str]] = {index: [] for index in active}
    for receiver, indices in senders.items():
        for sender in indices:
            receivers.setdefault(sender, []).append(names[receiver])

    def task(index: int) -> Task:
        heard = tuple(names[sender] for sender in senders.get(index, ()))
        neighbours = Neighbours(heard, tuple(receivers[index]), index in left_out)
        return Task(round, TRAIN, scheduled=index in senders, settings=records.pack(neighbours))

    return {index: task(index) for index in sorted(receivers)}


def _senders(
    config: ConsensusConfig,
    rng: np.random.Generator,
    active: Sequence[int],
    previous: Sequence[int],
    names: Sequence[str],
) -> dict[int, list[int]]:
    """Only devices that are active now or were in the round before are awake to send."""
    awake = sorted({*active, *previous})
    if not previous:  # all models are still the same
        return {index: [] for index in active}
    if config.topology == "random":
        others = {index: [other for other in previous if other != index] for index in active}
        return {index: sorted(rng.permutation(o)[: config.neighbours].tolist()) for index, o in others.items()}
    if config.topology == "star":
        publisher = int(rng.choice(sorted(set(active).intersection(previous)) or list(previous)))
        return {index: [] if index == publisher else [publisher] for index in active}
    if config.topology == "full":
        return {index: [other for other in awake if other != index] for index in active}
    if config.topology == "ring":
        beside = {index: {awake[i - 1], awake[(i + 1) % len(awake)]} for i, index in enumerate(awake)}
    else:
        indices = {str(index): index for index in awake} | {names[index]: index for index in awake}
        beside = {index: set() for index in awake}
        for one, other in config.edges:
            if one in indices and other in indices:
                beside[indices[one]].add(indices[other])
                beside[indices[other]].add(indices[one])
    return {index: sorted(beside[index] - {index}) for index in active}


def sketch(model: Tensors, spec: ModelSpec, seed: int) -> bytes:
    """A count sketch of the parameters. Distances between sketches estimate those between the models."""
    if not model:
        return b""
    values = np.concatenate([model[tensor.name].ravel() for tensor in spec.parameters])
    signs = seeds.stream(seed, "sketch").integers(0, 2, len(values), np.int8) * 2 - 1
    signed = np.pad(values * signs, (0, -len(signs) % SKETCH_VALUES))
    return bytes(signed.reshape(-1, SKETCH_VALUES).sum(axis=0, dtype=np.float64).astype("<f4").tobytes())
