"""Counts what torch computes in a user's own training."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lowtide_core import seeds
from lowtide_core.learning.backends.torch.operations import _Counter, _unfused


class TrainingCounter(_Counter):  # type: ignore[no-untyped-call]
    """Also counts the backward passes, each of which is taken for one step."""

    backward_passes, _latest = 0, -1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (task := torch._C._current_graph_task_id()) > self._latest:
            self.backward_passes, self._latest = self.backward_passes + 1, task
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextlib.contextmanager
def counting_training() -> Iterator[TrainingCounter]:
    counter = TrainingCounter(torch.nn.Module())  # an unknown one, whose products must be computed
    with seeds.LOCK, _unfused(), counter:
        yield counter
