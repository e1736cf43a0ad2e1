"""A model's graphs in a file, so that a device with neither torch nor a coordinator can record its profile."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowtide_core.errors import Refused, require
from lowtide_core.files import read_bytes, write_atomically
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.traced.graphs import Graphs
from lowtide_core.learning.traced.requests import GraphRequest, ModelUse
from lowtide_core.learning.trainer.batching import Dimensions
from lowtide_core.learning.workloads import build_workload, open_workload
from lowtide_core.learning.workloads.base import ResolvedWorkload, Traceable
from lowtide_core.limits import MAX_PAYLOAD_BYTES
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.runtime.policy import RUN

DEFAULT_GRAPHS = Path(__file__).with_name("mlp.graphs")  # what `lowtide profile graphs` writes with no options
CURE = "Run `lowtide profile graphs` with the same options where torch is installed, and pass its file as --graphs."
_TRAINING = ModelUse(trains=True)


@dataclass(frozen=True)
class SavedGraphs:
    """The training steps of one model on one kind of data."""

    config: TaskConfig
    spec: ModelSpec
    graphs: Graphs

    @classmethod
    def trace(cls, configs: Iterable[TaskConfig]) -> "SavedGraphs":
        """It needs torch. The configs differ only in their samples and their batch size."""
        packed: dict[GraphRequest, bytes] = {}
        for config in configs:
            model = (workload := build_workload(config, RUN)).provide(Traceable)
            dimensions = records.unpack(model.trace(GraphRequest("dimensions")), Dimensions)
            packed |= {each: model.trace(each) for each in model.graph_requests(dimensions, _TRAINING, 0)}
        return cls(workload.config.for_devices(), workload.spec, Graphs("numpy", dimensions, tuple(packed.items())))

    @classmethod
    def read(cls, path: Path) -> "SavedGraphs":
        try:
            saved = records.unpack(read_bytes(path, MAX_PAYLOAD_BYTES), cls)
            graphs = Graphs("numpy", saved.graphs.dimensions).adding(dict(saved.graphs.packed), saved.spec)
        except records.Malformed as error:
            raise Refused(f"{path} is not a whole file of graphs. {CURE}") from error
        return cls(saved.config.for_devices(), saved.spec, graphs)

    def write(self, path: Path) -> None:
        """It replaces only an earlier file of graphs, since the model's own file is easily named by mistake."""
        if path.is_file() and path.stat().st_size:
            try:
                self.read(path)
            except Refused:
                raise Refused(
                    f"{path} exists, and holds no graphs. Name a new file; --model names the model."
                ) from None
        try:
            write_atomically(path, records.pack(self))
        except OSError as error:
            raise Refused(f"{path} cannot be written: {error.strerror}.") from error

    def workload(self, config: TaskConfig) -> ResolvedWorkload:
        """On the data, and at the sizes, that `config` gives."""
        own, samples = self.config, config.data.samples_per_device or 0
        name = f"the model {own.model.name}" if own.model.name in MODELS.built_in() else "a model of your own"
        require(config.for_devices().model.name == own.model.name, f"The graphs are of {name}. Give the same --model.")
        data = replace(own.data, dataset=config.data.dataset, dir=config.data.dir, samples_per_device=samples)
        config = replace(own, data=data, training=config.training)
        model = open_workload(config, replace(self.spec, samples=samples)).provide(Traceable)
        needed = model.graph_requests(self.graphs.dimensions, _TRAINING, 0)
        missing = [each.samples for each in needed if each not in self.graphs]
        require(not missing, f"There is no graph for a batch of {' or '.join(map(str, missing))}. {CURE}")
        return model.with_graphs(self.graphs)

    def random_model(self) -> Tensors:
        """The weights do not change the work, so the file holds none."""
        rng, spec = np.random.default_rng(0), self.spec
        weights = {each.name: rng.normal(0, 0.05, each.shape).astype(each.dtype) for each in spec.parameters}
        return weights | {each.name: np.ones(each.shape, each.dtype) for each in spec.buffers}
