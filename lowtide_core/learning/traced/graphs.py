"""The graphs that a device holds. They came over the network, so each is checked against the model's layout."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lowtide_core.errors import require
from lowtide_core.learning.backends import Backend
from lowtide_core.learning.graph import Graph, Program, load
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.traced.division import divide
from lowtide_core.learning.traced.requests import ACTIVATIONS, BUFFER, GRADIENT, PARAMETER, REPLY, GraphRequest
from lowtide_core.learning.trainer.batching import Dimensions
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.records import Malformed

_CACHED = 64


@dataclass(frozen=True)
class Graphs:
    """Packed graphs, and the back end that runs them. Each is compiled once in a process."""

    backend: Backend
    dimensions: Dimensions
    packed: tuple[tuple[GraphRequest, bytes], ...] = ()
    device: str = "cpu"  # `training.device`, for torch

    def __post_init__(self) -> None:
        types = {each.dtype for each in self.dimensions.inputs}
        require(types <= {"float32", "float64", "int64", "bool"}, "The model takes inputs of a type that no graph has.")

    def __contains__(self, request: GraphRequest) -> bool:
        return request in dict(self.packed)

    def adding(self, packed: Mapping[GraphRequest, bytes], spec: ModelSpec) -> "Graphs":
        """Raises Malformed, or Refused for a graph that is over a limit."""
        for request, blob in packed.items():
            _check_outputs(request, _load(blob), spec, self.dimensions)
        return replace(self, packed=(*self.packed, *packed.items()))

    @property
    def peak_bytes(self) -> int:
        return max((_load(blob).peak_bytes for request, blob in self.packed if request.samples), default=0)

    def compile_all(self) -> None:
        for request, _ in self.packed:
            (self.programs if request.samples else self.tensors)(request)

    def programs(self, request: GraphRequest) -> tuple[Program, ...]:
        """A head has two: its forward pass, and its backward pass, which takes the other's outputs too."""
        return _compile(self._blob(request), self.backend, self.device, request.kind == "head")

    def tensors(self, request: GraphRequest) -> Tensors:
        """Read-only, and in the graph's own bytes."""
        graph = _load(self._blob(request))
        return {name: graph.constants[value] for name, value in graph.outputs.items()}

    def _blob(self, request: GraphRequest) -> bytes:
        require(request in self, "This device's data has changed since it joined the run. Start the agent again.")
        return dict(self.packed)[request]


def forget_graphs() -> None:
    _load.cache_clear()
    _compile.cache_clear()


_load = functools.lru_cache(maxsize=_CACHED)(load)


@functools.lru_cache(maxsize=_CACHED)
def _compile(blob: bytes, backend: Backend, device: str, in_two: bool) -> tuple[Program, ...]:
    graphs = divide(_load(blob), REPLY, f"{GRADIENT}/") if in_two else (_load(blob),)
    if backend == "numpy":
        from lowtide_core.learning.backends.numpy.executor import compile as on_numpy

        return tuple(map(on_numpy, graphs))
    from lowtide_core.learning.backends.torch.graph.executor import compile as on_torch
    from lowtide_core.learning.backends.torch.model import choose_device

    return tuple(on_torch(graph, choose_device(device)) for graph in graphs)


def _check_outputs(request: GraphRequest, graph: Graph, spec: ModelSpec, dimensions: Dimensions) -> None:
    """An output of another shape would be broadcast in the optimiser, or pile up in the metrics."""
    shapes = {tensor.name: tensor.shape for tensor in (*spec.parameters, *spec.buffers)}
    if not request.samples and (graph.inputs or graph.nodes):
        raise Malformed(f"the model's {request.kind} weights are not constants")
    for name, output in graph.output_types.items():
        group, _, tensor = name.partition("/")
        if request.kind == "initial":
            fits = output.shape == shapes.get(name)
        elif request.kind == "frozen":
            fits = True
        elif group in (GRADIENT, BUFFER):
            source = graph.inputs.get(f"{PARAMETER if group == GRADIENT else BUFFER}/{tensor}")
            fits = output == source and output.shape == shapes.get(tensor)
        elif request.kind == "features":
            fits = output.shape in [(request.samples, *tensor.shape[1:]) for tensor in spec.parameters]
        elif name == ACTIVATIONS:
            fits = output == graph.inputs.get(REPLY)
        else:
            per_sample = max(math.prod(dimensions.output_shape), spec.classes)
            fits = output.size <= request.samples * (per_sample if request.kind in ("forward", "score", "step") else 1)
        if not fits:
            raise Malformed(f"the model's graph gives {name[:80]!a} in the wrong shape")
    if request.kind == "head" and REPLY not in graph.inputs:
        raise Malformed("the head's graph takes no gradients")
