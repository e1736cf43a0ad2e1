"""Counts multiply-accumulates by watching the matrix products and convolutions that torch runs.

torch.utils.flop_counter works the same way, but it imports the compiler stack, and misses the CPU's fused kernels.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lowtide_core import seeds
from lowtide_core.accounting.cost import TrainingStep
from lowtide_core.learning.backends.torch.feed import Fed, Feed, call, logits_of

# For each product, where its two factors start among the arguments.
_PRODUCTS = dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm"), 0)
_PRODUCTS |= dict.fromkeys(("addmm", "_addmm_activation", "baddbmm", "addbmm", "addmv"), 1)


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """Has recurrent layers and attention run as plain products, so that every processor gives the same count."""
    cuda, mha = torch.backends.cuda, torch.backends.mha
    switches = (
        (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
        (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        (mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    )
    with contextlib.ExitStack() as restore:
        for read, write in switches:
            restore.callback(write, read())
            write(False)
        yield


class _Counter(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sums the multiply-accumulates of the operators that run while it is entered."""

    def __init__(self, module: nn.Module | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.macs = 0
        # Such a module does the same work whatever its values, so its products need not be computed to be counted.
        self._shapes_only = getattr(module, "work_follows_shapes", False)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, to tell it not to compile this class

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # there, operators such as `linear` arrive whole
            with self:
                if (output := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        name = func.overloadpacket.__name__
        if self._shapes_only and name in ("mm", "addmm"):
            output = args[-1].new_zeros(len(args[-2]), args[-1].shape[1])
        else:
            output = func(*args, **kwargs)
        self.macs += _macs(name.removesuffix("_"), args, output)
        return output


def _macs(operator: str, args: Sequence[Any], output: Any) -> int:
    if (first := _PRODUCTS.get(operator)) is not None:
        left, right = args[first : first + 2]
        return int(left.numel() * (right.shape[-1] if right.ndim > 1 else 1))
    if operator in ("convolution", "_convolution"):
        return _convolution_macs(args[0], args[1], output, transposed=args[6])
    if operator == "convolution_backward":  # once for the input's gradient and once for the weight's, if wanted
        return int(sum(args[10][:2])) * _convolution_macs(args[1], args[2], args[0], transposed=args[7])
    if operator == "_trilinear":  # nn.Bilinear and its gradients: one for each combination of the factors' indices
        shapes = [list(factor.shape) for factor in args[:3]]
        for shape, missing in zip(shapes, args[3:6], strict=True):
            for dimension in sorted(missing):
                shape.insert(dimension, 1)
        return math.prod(map(max, *shapes))
    return 0


def _convolution_macs(fed: torch.Tensor, weight: torch.Tensor, output: torch.Tensor, *, transposed: bool) -> int:
    return (fed if transposed else output).numel() * math.prod(weight.shape[1:])


def count_forward(module: nn.Module, inputs: Any) -> tuple[Any, int]:
    """The module's output, and the whole batch's multiply-accumulates. Callers hold `exclusive`."""
    counter = _Counter(module)
    with _unfused(), counter:
        return call(module, inputs), counter.macs


def forward_macs(module: nn.Module, counted: int) -> int:
    """One sample's count, raised to one for each parameter. An embedding is looked up, not multiplied."""
    tables = {id(layer.weight) for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    return max(counted, sum(parameter.numel() for parameter in module.parameters() if id(parameter) not in tables))


def count_step(module: nn.Module, feed: Feed) -> TrainingStep:
    """One step of plain SGD. Callers hold `exclusive`.

    Batches of two and of three tell each sample's work from that on the weights alone. BatchNorm refuses one sample.
    """
    totals = []
    for samples in (2, 3):
        with _trial(module) as (trial, updated):
            totals.append(sum(_count_both_ways(trial, feed.blank(samples))[1:]))
    sample_macs = totals[1] - totals[0]
    if not 0 < 2 * sample_macs <= totals[0]:  # the work is not linear in the batch, as when layers are dropped
        sample_macs = totals[0] // 2
    frozen = len(updated) < len(list(module.parameters()))
    return TrainingStep(max(1, sample_macs), totals[0] - 2 * sample_macs, sum(updated.values()), frozen)


def count_blocks(module: nn.Sequential, inputs: Fed, samples: int) -> list[tuple[int, int]]:
    """Each block's multiply-accumulates for one sample, forward and backward. Callers hold `exclusive`."""
    counts, passed = [], inputs
    with _trial(module) as (trial, _):
        for block in trial._modules.values():
            assert block is not None
            passed, forward, backward = _count_both_ways(block, tree_map_only(torch.Tensor, _cut_off, passed))
            counts.append((forward_macs(block, forward // samples), backward // samples))
    return counts


def _cut_off(tensor: torch.Tensor) -> torch.Tensor:
    """Needs a gradient if the tensor does, but passes none on. It is a clone because a block may work in place."""
    with torch.enable_grad():
        return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _count_both_ways(module: nn.Module, inputs: Any) -> tuple[Any, int, int]:
    with torch.enable_grad():
        output, forward = count_forward(module, inputs)
    ends = [leaf for leaf in tree_leaves(logits_of(output)) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    counter = _Counter(module)
    if ends:
        with torch.enable_grad(), _unfused(), counter:
            # A scalar, because torch imports sympy to check the shape of a gradient that it is given.
            torch.autograd.backward([end.sum() for end in ends])
    return output, forward, counter.macs


def disposable_copy(module: nn.Module) -> nn.Module:
    """One that shares the weights, or else the module itself."""
    try:
        return _sharing_weights(module)
    except Exception:  # a user's module may hold anything
        return module


def _sharing_weights(module: nn.Module) -> nn.Module:
    twin = copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})
    for original, part in zip(module.modules(), twin.modules(), strict=True):
        if isinstance(part, torch.jit.ScriptModule):  # it copies its weights regardless
            for name, parameter in original.named_parameters(recurse=False):
                setattr(part, name, parameter)
    return twin


@contextlib.contextmanager
def _trial(module: nn.Module) -> Iterator[tuple[nn.Module, dict[int, int]]]:
    """A copy in training mode, and the size of each parameter that gets a gradient.

    The copy shares the weights, and drops each gradient as it comes, so it takes little memory. A module that cannot
    be copied is counted in evaluation mode, which leaves its buffers alone.
    """
    trial = disposable_copy(module)
    trial.train(trial is not module)
    updated: dict[int, int] = {}

    def drop(parameter: torch.Tensor) -> None:
        updated[id(parameter)], parameter.grad = parameter.numel(), None

    with contextlib.ExitStack() as restore:
        restore.enter_context(seeds.seeding_globals(0))
        for parameter in (p for p in trial.parameters() if p.requires_grad):
            restore.enter_context(parameter.register_post_accumulate_grad_hook(drop))  # type: ignore[no-untyped-call]
        yield trial, updated
