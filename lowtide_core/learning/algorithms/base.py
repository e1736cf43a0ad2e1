"""The interface of an aggregation algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.workloads.base import Context, Update
from lowtide_core.protocol.arrays import Tensors


@dataclass(frozen=True, kw_only=True)
class AggregationContext(Context):
    """The coordinator's Context while it aggregates."""

    spec: ModelSpec
    sent: Tensors  # the model as the devices received it, which compression may have changed


class Algorithm(ABC):
    """Merges the devices' updates into the next global model. Whatever it keeps belongs in `context.state`."""

    @abstractmethod
    def aggregate(self, model: Tensors, updates: Iterable[Update], context: AggregationContext) -> Tensors:
        """The model that devices train next. If that is not finite, it is discarded with its changes to the state.

        `updates` is in device order, and each pass over it reads them from disk again, one at a time.
        """

    def output(self, model: Tensors, state: Tensors) -> Tensors:
        """The model that is evaluated, and saved for the user."""
        return model
