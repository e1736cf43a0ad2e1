from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.protocol.arrays import unpack_arrays
from lowtide_core.protocol.records import Blob, Malformed


@dataclass(frozen=True, eq=False)
class Transitions:
    """Steps taken in an environment, as a replay buffer and an upload hold them."""

    before: NDArray[Any]
    actions: NDArray[np.int64]
    rewards: NDArray[np.float32]
    after: NDArray[Any]
    terminal: NDArray[np.bool_]

    @classmethod
    def of(cls, steps: Sequence[tuple[Any, ...]]) -> "Transitions":
        before, actions, rewards, after, terminal = map(np.array, zip(*steps, strict=True))
        return cls(before, actions.astype(np.int64), rewards.astype(np.float32), after, terminal)

    @classmethod
    def joined(cls, parts: Sequence["Transitions"]) -> "Transitions":
        return cls(*(np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)))

    @classmethod
    def unpack(cls, blob: Blob, model_spec: ModelSpec, observed: np.dtype[Any]) -> "Transitions":
        """One round's worth. Raises Malformed."""
        arrays = unpack_arrays(blob)
        if arrays.keys() != {each.name for each in fields(cls)}:
            raise Malformed("the data has no observations")
        found, count = cls(**arrays), model_spec.samples
        observations = (count, *model_spec.shape), observed
        wanted = [observations, ((count,), np.int64), ((count,), np.float32), observations, ((count,), np.bool_)]
        if [(column.shape, column.dtype) for column in vars(found).values()] != wanted:
            raise Malformed("the observations have the wrong shape or type")
        if not all(np.isfinite(column).all() for column in (found.before, found.rewards, found.after)):
            raise Malformed("the observations are not finite")
        if not 0 <= found.actions.min() <= found.actions.max() < model_spec.classes:
            raise Malformed("the data has actions that the environment does not know")
        return found

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> "Transitions":
        return Transitions(*(column[rows] for column in vars(self).values()))
