"""Finds where a model can be cut."""

import functools
import itertools
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lowtide_core.errors import require
from lowtide_core.learning.backends.torch.feed import logits_of
from lowtide_core.learning.backends.torch.model import TorchModel, exclusive
from lowtide_core.learning.backends.torch.module import TorchModule
from lowtide_core.learning.backends.torch.operations import count_blocks
from lowtide_core.learning.backends.torch.split import generator
from lowtide_core.learning.split.cut import Cut

MAX_BLOCKS = 256


def is_sequence(module: nn.Module) -> bool:
    """Whether calling its blocks in turn is all that the module does."""
    return (
        isinstance(module, nn.Sequential)
        and type(module).forward is nn.Sequential.forward
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not any(True for _ in itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False)))
    )


def halves(module: nn.Module, cut: int) -> tuple[nn.Sequential, nn.Sequential]:
    assert isinstance(module, nn.Sequential)
    blocks = list(module._modules.items())  # by name, so that each half's tensors keep theirs
    return nn.Sequential(OrderedDict(blocks[:cut])), nn.Sequential(OrderedDict(blocks[cut:]))


@functools.lru_cache(maxsize=2)
@torch.no_grad()
def find_cuts(model: TorchModel, *, label_values: int = 1, format_1: bool = False) -> tuple[Cut, ...]:
    """In order. There is no cut between blocks that share weights, or that pass anything but one tensor.

    In a run that release 0.1.0 began, a half's share is of the forward pass alone.
    """
    module = model.module
    require(
        is_sequence(module),
        "Split learning needs the model as a sequence of blocks: have it return "
        "torch.nn.Sequential(first_block, second_block, ...), with no forward, hooks or weights of its own.",
    )
    assert isinstance(module, nn.Sequential)
    require(len(module) <= MAX_BLOCKS, f"The model has more than {MAX_BLOCKS} blocks. Group its layers into fewer.")
    require(
        all(parameter.dtype == torch.float32 for parameter in module.parameters() if parameter.requires_grad),
        "Split learning sends activations and gradients as float32, so the model must train in that. Use mode fa-d.",
    )
    draws, outputs = [], []
    with exclusive(0):
        passed: Any = model.feed.blank(2)
        for block in module.train():
            before = generator.save(model.device)
            passed = block(passed)
            draws.append(generator.save(model.device) != before)
            can_cross = isinstance(passed, torch.Tensor) and passed.dtype == torch.float32 and passed.shape[:1] == (2,)
            outputs.append(passed if can_cross else None)
        outputs[-1] = logits_of(passed)  # which crosses nowhere
        model.load(model.initial)  # training mode has moved BatchNorm's statistics
        counts = count_blocks(module, model.feed.blank(2), 2)
    macs = [forward if format_1 else forward + backward for forward, backward in counts]

    cuts = []
    for number, output in enumerate(outputs, 1):
        head, tail = halves(module, number)
        if output is not None and _tensors(head).isdisjoint(_tensors(tail)):
            part, last = TorchModule(head), number == len(outputs)

            cut = Cut(
                number, sum(macs[:number]) / (sum(macs) or 1), len(part.parameters), len(part.buffers()), last=last
            )
            channels_last = not output.is_contiguous() and output.is_contiguous(memory_format=torch.channels_last)
            cut = replace(cut, shape=() if last else tuple(output.shape[1:]), channels_last=channels_last)
            generator_bytes = len(before) if any(draws[:number]) and any(draws[number:]) else 0
            cuts.append(
                replace(
                    cut, raw=not list(head.parameters()), generator_bytes=generator_bytes, label_values=label_values
                )
            )
    return tuple(cuts)


def _tensors(half: nn.Module) -> set[int]:
    return {id(tensor) for tensor in itertools.chain(half.parameters(), half.buffers())}
