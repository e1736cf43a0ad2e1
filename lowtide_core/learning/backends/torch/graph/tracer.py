"""Traces a torch function into a graph, or says which part of it cannot be traced."""

import contextlib
import itertools
import linecache
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx, nn
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm

from lowtide_core import seeds
from lowtide_core.allocator import fewer_collections
from lowtide_core.errors import Refused
from lowtide_core.learning.backends.torch.graph.conversion import CHANGES_A_TENSOR, UnsupportedCall, convert
from lowtide_core.learning.backends.torch.graph.decompositions import decompositions
from lowtide_core.learning.backends.torch.graph.lowering.base import Unsupported, dtype_name
from lowtide_core.learning.backends.torch.graph.lowering.indexing import DEPENDS_ON_DATA
from lowtide_core.learning.backends.torch.graph.randomness import NumpyDraws
from lowtide_core.learning.backends.torch.graph.side_effects import State, generator_states, raise_at_draw
from lowtide_core.learning.backends.torch.graph.verification import verify
from lowtide_core.learning.backends.torch.training.own_functions import OwnFunction
from lowtide_core.learning.graph import Graph
from lowtide_core.protocol.arrays import Tensors

Function: TypeAlias = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]
_LIBRARIES = {"torch", "numpy", "sympy", "lowtide_core", *sys.stdlib_module_names}


class Untraceable(Refused):
    """A function that no graph computes. The message names the cause and, where there is one, the module and line."""


def trace(
    function: Function, example_inputs: Mapping[str, torch.Tensor | NDArray[Any]], uses: Sequence[object] = ()
) -> Graph:
    """The function as a graph, for inputs of the examples' shapes. It may use autograd, but change no input.

    Any other tensor that it reads becomes a constant. `uses` are the modules and users' functions that it calls, which
    must keep no state. The graph has been compared with the function, on random inputs near the examples.
    """
    with seeds.seeding_globals(0), plain_operators(), _quiet(), fewer_collections(), contextlib.ExitStack() as cleanup:
        try:
            state = State(uses)
            cleanup.callback(state.restore)
            examples = {name: _as_array(example) for name, example in example_inputs.items()}
            graph = _graph(function, examples, state)
            verify(graph, lambda inputs, rng: _run_eagerly(function, inputs, rng), examples)
            state.check()
        except Exception as error:  # a user's model may fail in any way
            raise Untraceable(_explain(error, uses)) from error
    return graph


@contextlib.contextmanager
def plain_operators() -> Iterator[None]:
    """Keeps torch from choosing fused kernels, which hide their random draws, and from reading values."""
    with (
        mock.patch.object(torch.backends.mha, "get_fastpath_enabled", return_value=False),
        # A transformer reads its mask to see if a fused kernel could do without it.
        mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", lambda _, hint=None, size=None: bool(hint)),
        mock.patch.object(torch.distributions.Distribution, "_validate_args", new=False),
        mock.patch.object(_BatchNorm, "forward", _batch_norm),
        mock.patch.object(nn.functional, "gaussian_nll_loss", _gaussian_nll_loss),
        sdpa_kernel(SDPBackend.MATH),
        contextlib.ExitStack() as restore,
    ):
        restore.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        yield


def _batch_norm(layer: Any, x: torch.Tensor, usual: Callable[..., torch.Tensor] = _BatchNorm.forward) -> torch.Tensor:
    """With no momentum the statistics are a plain mean over the batches, for which torch reads its counter."""
    if layer.momentum is not None or not (layer.training and layer.track_running_stats):
        return usual(layer, x)
    mean, variance = torch.zeros_like(layer.running_mean), torch.zeros_like(layer.running_var)
    normalised = nn.functional.batch_norm(x, mean, variance, layer.weight, layer.bias, True, 1.0, layer.eps)
    batches = layer.num_batches_tracked.add_(1)
    layer.running_mean.add_((mean - layer.running_mean) / batches)
    layer.running_var.add_((variance - layer.running_var) / batches)
    return normalised


def _gaussian_nll_loss(*given: Any, usual: Callable[..., Any] = nn.functional.gaussian_nll_loss, **named: Any) -> Any:
    """Torch reads the variances, only to raise if one is negative. Without that check, `eps` takes its place."""
    with mock.patch.object(torch, "any", return_value=False):
        return usual(*given, **named)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """On one thread, with a generator of its own, and without torch's log of a failure that is then explained here."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]), contextlib.ExitStack() as restore:
        restore.enter_context(mock.patch.object(fake_tensor.log, "disabled", new=True))
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        yield


def _as_array(example: torch.Tensor | NDArray[Any]) -> NDArray[Any]:
    if not isinstance(example, torch.Tensor):
        return np.asarray(example)
    return np.asarray(example.detach().cpu().numpy() if dtype_name(example.dtype) else None)


def _tensors(arrays: Mapping[str, NDArray[Any]]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}


def _graph(function: Function, examples: Tensors, state: State) -> Graph:
    names: list[str] = []

    def on_lists(*tensors: torch.Tensor) -> list[torch.Tensor]:
        outputs = function(dict(zip(examples, tensors, strict=True)))
        names[:] = outputs
        return list(outputs.values())

    def record(table: Mapping[Any, Callable[..., Any]]) -> fx.GraphModule:
        # The mode that make_fx would make lets a value or a shape that depends on data pass, as a symbol.
        fakes = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        tracing = make_fx(on_lists, table, tracing_mode="fake", _allow_non_fake_inputs=True)
        return tracing(*map(fakes.from_tensor, _tensors(examples).values()))

    recorded = record(decompositions())
    state.check([*recorded.parameters(), *recorded.buffers(), *filter(torch.is_tensor, vars(recorded).values())])
    state.restore()
    try:
        return convert(recorded, list(examples), names)
    except UnsupportedCall as error:
        # A trace holds no lines. Tracing again, and failing at that call, gives a traceback that does.
        record(decompositions() | {error.node.target: _failing_at(error)})
        raise Unsupported(str(error)) from error


def _failing_at(error: UnsupportedCall) -> Callable[..., Any]:
    same = [node for node in error.node.graph.nodes if node.target is error.node.target]
    calls = itertools.count(-same.index(error.node))

    def fail(*_: object, **__: object) -> Any:
        if next(calls) == 0:
            raise Unsupported(str(error))
        return NotImplemented

    return fail


def _run_eagerly(function: Function, inputs: Mapping[str, NDArray[Any]], rng: np.random.Generator) -> Tensors:
    before, tensors = generator_states(), _tensors(inputs)
    addresses = [tensor.data_ptr() for tensor in tensors.values()]
    with NumpyDraws(rng):
        outputs = function(dict(tensors))
    if addresses != [tensor.data_ptr() for tensor in tensors.values()]:  # a trace misses an assignment to `.data`
        raise Unsupported(CHANGES_A_TENSOR)
    if generator_states() != before:
        raise_at_draw(lambda: function(_tensors(inputs)), _is_users)
    return {name: output.detach().numpy() for name, output in outputs.items()}


def _is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__", "torch")).partition(".")[0]
    return package not in _LIBRARIES and not frame.f_code.co_filename.startswith("<string")


def _explain(error: BaseException, uses: Sequence[object]) -> str:
    while isinstance(error, Refused) and error.__cause__:  # as around a user's loss
        error = error.__cause__
    frames = list(traceback.walk_tb(error.__traceback__))
    text = str(error).strip().partition("\n")[0].rstrip(".")
    if any(frame.f_globals.get("__name__") == nn.utils.rnn.__name__ for frame, _ in frames):
        reason = "packs or pads sequences by their lengths; run the layer on the padded batch, and `gather` each end"
    elif isinstance(error, Unsupported):
        reason, *place = error.args
        frames += place
    elif isinstance(error, fake_tensor.DataDependentOutputException) or "numpy" in text:
        reason = "reads a tensor's value in Python, as `if`, `.item()` and `.numpy()` do"
    elif isinstance(error, fake_tensor.DynamicOutputShapeException):
        reason = DEPENDS_ON_DATA
    else:
        reason = f"fails ({type(error).__name__}: {text[:300]})"
    owners = (frame.f_locals.get("self") for frame, _ in frames)
    subject = next((each.title for each in owners if isinstance(each, OwnFunction)), "model")
    return f"The {subject} cannot be traced{_place(frames, uses)}: it {reason}."


def _place(frames: Sequence[tuple[FrameType, int]], uses: Sequence[object]) -> str:
    """The innermost module, and the innermost line that is not a library's."""
    names = {id(part): name for root in uses if isinstance(root, nn.Module) for name, part in root.named_modules()}
    module = line = ""
    for frame, number in frames:
        if isinstance(owner := frame.f_locals.get("self"), nn.Module):
            module = f" in {type(owner).__name__}" + (f" '{names[id(owner)]}'" if names.get(id(owner)) else "")
        if _is_users(frame):
            file = frame.f_code.co_filename
            source = linecache.getline(file, number).strip()
            line = f" at {Path(file).name}, line {number}" + (f" (`{source}`)" if source else "")
    return module + line
