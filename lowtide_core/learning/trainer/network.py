"""What the training loops need of a model."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.examples import Examples, Inputs
from lowtide_core.learning.settings import Training
from lowtide_core.learning.trainer.arrays import Array, ArrayOps
from lowtide_core.learning.trainer.batching import Dimensions, shuffled
from lowtide_core.learning.trainer.metrics import RunningMetrics
from lowtide_core.learning.workloads.interface import Context
from lowtide_core.protocol.arrays import Tensors

Fed: TypeAlias = Any  # a batch's inputs, as the network takes them
Step: TypeAlias = Callable[[Fed, Array], None]  # trains on a batch's inputs and labels
QStep: TypeAlias = Callable[[Fed, Array, Array], Array]  # trains on observations, actions and goals; gives the losses


class Network(ABC):
    """A model with its weights and its loss: a torch module, or graphs on either back end."""

    ops: ArrayOps
    dimensions: Dimensions

    @abstractmethod
    def load(self, tensors: Tensors) -> None:
        """Copies them into the parameters and buffers."""

    @abstractmethod
    def tensors(self) -> Tensors:
        """A copy."""

    @abstractmethod
    def feed(self, inputs: Inputs, starts: list[int]) -> Sequence[Fed]:
        """Converts the inputs all at once, and divides them into batches at those rows."""

    @abstractmethod
    def predict(self, inputs: Inputs) -> Array:
        """The model's outputs in evaluation mode."""

    @abstractmethod
    def features(self, inputs: Inputs) -> NDArray[Any]:
        """What goes into its last linear layer, in evaluation mode."""

    @abstractmethod
    def running_metrics(self, *, training: bool) -> RunningMetrics: ...

    @abstractmethod
    def stepping(
        self, training: Training, context: Context, running: RunningMetrics
    ) -> contextlib.AbstractContextManager[Step]:
        """Each step adds its batch to `running`, as it was before the step."""

    @abstractmethod
    def q_step(self, training: Training, context: Context) -> QStep: ...

    @abstractmethod
    def values(self, observations: NDArray[Any]) -> NDArray[Any]:
        """Of each action, in evaluation mode, for any number of observations."""

    def batches(self, examples: Examples, training: Training, rng: np.random.Generator) -> Iterator[tuple[Fed, Array]]:
        """Every epoch's inputs and labels."""
        for part, starts in shuffled(examples, self.dimensions, training, rng):
            labels = self.ops.split(self.ops.array(part.labels), starts)
            yield from zip(self.feed(part.inputs, starts), labels, strict=True)
