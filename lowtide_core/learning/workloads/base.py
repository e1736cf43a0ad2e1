"""A workload as the engine uses it, and the optional interfaces that some modes need."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from lowtide_core.accounting.cost import WorkSize
from lowtide_core.errors import Refused, require
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.tensors import ModelSpec, is_finite
from lowtide_core.learning.workloads.interface import Context, Metrics, Update, Workload
from lowtide_core.processes.watchdog import during
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.records import Blob

if TYPE_CHECKING:
    from lowtide_core.learning.split.cut import Cut
    from lowtide_core.learning.traced.graphs import Graphs
    from lowtide_core.learning.traced.requests import GraphRequest, ModelUse
    from lowtide_core.learning.trainer.batching import Dimensions

T = TypeVar("T")

FINAL_LOSS = "final_loss"  # toward the end of a training; the outlier filter compares it with `chance_loss`
TOTAL_STEP_SIZE = "total_step_size"  # see LocalSteps; the outlier filter expects a longer training to go further
LOCAL = "local_"  # begins the names of a device's metrics from `evaluate_locally`
NOT_A_NUMBER = "not_a_number"  # a metric in place of the accuracy, where the model gave NaN for scores

DIVERGED = "training diverged; a lower training.learning_rate may cure that, unless the data is badly scaled"


class ResolvedWorkload(Workload):
    """A workload with the run's settings and its model's layout.

    It is small and picklable, caches what it loads in the process, and gives the same results every time. Every
    method but `work_size` may be slow, so state machines call them through `compute`.
    """

    config: TaskConfig  # with what the coordinator found in the data filled in
    spec: ModelSpec
    is_custom: ClassVar[bool] = False  # whether a user wrote it
    computes_elsewhere: ClassVar[bool] = False  # in processes of its own, so that threads can run devices side by side

    @property
    def max_weight(self) -> float:
        """That an honest update can have."""
        return self.spec.samples or self.config.data.samples_per_device or math.inf

    @property
    def has_bounded_gradients(self) -> bool:
        return self.config.data.task != "regression"

    @property
    def chance_loss(self) -> float:
        """The training loss of a model that guesses. Infinite if there is no such figure."""
        return math.inf

    @property
    def warnings(self) -> tuple[str, ...]:
        return ()

    @property
    def scores_need_state(self) -> bool:
        """Whether `evaluate_locally` may read a device's `context.state`, which the coordinator does not have."""
        return False

    @property
    def knows_samples(self) -> bool:
        """If not, `prepare` gives a guess, and a device goes by the weight of its latest training."""
        return True

    @property
    def is_warm(self) -> bool:
        """False if what `warm_up` built has been lost since, as with a process that crashed."""
        return True

    @property
    def typical_samples(self) -> int:
        """As far as the coordinator knows before any device has joined."""
        return self.spec.samples or (self.spec.work.samples if self.spec.work else 1)

    def why_no_losses(self, *, probes: bool) -> str:
        """Why its probes, or else its trainings, give no loss, and the cure. Empty if they do."""
        return ""

    def why_no_scores(self) -> str:
        """Advice for the user if nothing scores its model. Otherwise empty."""
        return ""

    def why_no_validation(self) -> str:
        """Advice for the user if `validate` has nothing to score. Otherwise empty."""
        return "" if self.config.data.validation else "Set some aside, for instance with data.validation = 0.05."

    def why_no_steps(self) -> str:
        """Why its training does not fill in `context.steps`, and the cure. Empty if it does."""
        return "this workload does not report its steps. Choose another algorithm."

    def on_device(self, device_index: int) -> Self:
        """As a device uses it, once that has joined. Raises Refused if its own files are not fit for the run."""
        return self

    def prepare(self, device_index: int) -> int:
        """Loads a device's data and counts its samples. Raises Refused, or DataUnavailable if it may be sent."""
        return self.spec.samples

    def work_size(self, samples: int) -> WorkSize:
        """How much one training on that many samples computes."""
        config = self.config.for_devices()
        training, spec = config.training, self.spec
        sizes = spec.macs, samples, training.epochs, training.batch_size
        size = WorkSize(config.data.datasets[0], config.model.name, *sizes, format_1_macs=spec.format_1_macs)
        if spec.step is None:
            return replace(size, macs=spec.format_1_macs or spec.macs, format_1=True)
        return replace(size, step=replace(spec.step, update_macs=spec.step.update_macs * training.update_macs))

    def blank_extras(self) -> Tensors:
        """Zeros in the shapes of the extras that its own trainings send up."""
        return {}

    def warm_up(self) -> None:
        """Imports and builds all that training needs, so that no meter counts that as training."""

    def export(self, model: Tensors) -> Tensors:
        """What goes into the model file, frozen tensors included."""
        return model

    def save_extras(self, model: Tensors, folder: Path) -> None:
        """Writes the final model into the run's folder in any further format that it has."""

    def data_sha256(self) -> str | None:
        return None

    def context(self, round: int = 0, device_index: int | None = None, state: Tensors | None = None) -> Context:
        return Context(self.config.seed, self.config.devices, round, device_index, {} if state is None else state)

    def optional(self, interface: type[T]) -> T | None:
        """The workload as one of the interfaces below, or None if it does not provide that."""
        return self if isinstance(self, interface) else None

    def provide(self, interface: type[T]) -> T:
        """The same, for a mode that cannot work without it."""
        if (provided := self.optional(interface)) is None:
            raise Refused(f"A {self.config.kind} workload cannot run in this mode. Choose fa-d, fa or cfa.")
        return provided


class SendsPartitions(ABC):
    """A workload whose coordinator can send a device its partition of the data."""

    @abstractmethod
    def export_partition(self, device_index: int) -> Blob: ...

    @abstractmethod
    def with_partition(self, partition: Blob) -> ResolvedWorkload:
        """The same workload for one device, on data that was sent to it. Raises Malformed."""


class Traceable(ABC):
    """A workload whose model the coordinator can send as graphs, which need neither torch nor the model's code."""

    @abstractmethod
    def trace(self, request: GraphRequest) -> bytes:
        """On the coordinator. Raises Refused, which says what part of the model does not trace."""

    @abstractmethod
    def first_graph(self, cuts: Sequence[Cut]) -> GraphRequest:
        """The one that shows whether the model traces. `cuts` are those that the run allows."""

    @abstractmethod
    def needs_backend(self, use: ModelUse) -> bool: ...

    @abstractmethod
    def graph_requests(self, dimensions: Dimensions, use: ModelUse, device_index: int) -> list[GraphRequest]:
        """All that a device needs for that use of its own data."""

    @abstractmethod
    def with_graphs(self, graphs: Graphs) -> ResolvedWorkload:
        """The same workload, which computes with these."""

    @abstractmethod
    def why_no_code(self) -> str:
        """How to give this device the code that it would need for a torch module. Empty if it has it."""

    @abstractmethod
    def check_own_copy(self) -> None:
        """Raises Refused if that code differs from the coordinator's."""


class ScoresInParts(ABC):
    """A workload whose `evaluate` keeps no state, and can be shared out among processes."""

    @abstractmethod
    def evaluation_parts(self, model: Tensors, context: Context) -> Sequence[Callable[[], Any]]:
        """Picklable calls."""

    @abstractmethod
    def merge_parts(self, results: Sequence[Any], context: Context) -> Metrics:
        """From their results, in order, exactly what `evaluate` gives."""


class CollectsData(ABC):
    """A workload whose devices gather fresh samples before each training, by acting on the model."""

    @abstractmethod
    def collection_size(self, samples: int) -> WorkSize: ...

    @abstractmethod
    def collect(self, model: Tensors, context: Context) -> None:
        """Adds this round's samples to `context.state`."""


class PoolsData(ABC):
    """A workload that the server can train alone, on the data that devices upload."""

    @abstractmethod
    def uploads_data_in(self, round: int) -> bool:
        """Whether devices have new data in that round."""

    @abstractmethod
    def export_data(self, context: Context) -> Blob: ...

    @abstractmethod
    def data_bytes(self, round: int, device_index: int) -> int:
        """The length of that upload, without making it."""

    @abstractmethod
    def check_data(self, upload: Blob) -> object:
        """Raises Malformed if it is not a valid upload."""

    @abstractmethod
    def data_scale(self, upload: Blob) -> float:
        """The root mean square of its inputs, as the model is fed them."""

    @abstractmethod
    def train_pooled(self, model: Tensors, uploads: Iterable[Blob], context: Context) -> Update:
        """The server's round of training, on each device's latest upload, in device order."""


def train_checked(workload: ResolvedWorkload, model: Tensors, context: Context) -> Update:
    with during(f"training on device {context.device} in round {context.round + 1}"):
        update = workload.train(model, context)
    require(is_finite(update.tensors), DIVERGED)
    return update
