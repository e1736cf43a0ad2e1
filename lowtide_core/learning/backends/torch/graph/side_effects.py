"""Finds what a trace would freeze in silence: Python state that a call changes, and numbers drawn outside torch."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from lowtide_core.learning.backends.torch.graph.lowering.base import Unsupported
from lowtide_core.learning.backends.torch.hidden_state import checksum

# Torch's own bookkeeping. A recurrent layer keeps a list of whichever weights it was last called with.
_BOOKKEEPING = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
_LIBRARIES = ("torch", "transformers", "peft", "builtins", "functools")


class State:
    """The attributes of some modules and functions, and the globals that their code uses, as they are now."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = dict(_named(owners))
        modules = {name: owner for name, owner in self._owners.items() if isinstance(owner, nn.Module)}
        self._trainable = {}
        for owner, module in modules.items():
            if isinstance(module, torch.jit.ScriptModule):
                raise Unsupported(f"has TorchScript in {owner}, whose state cannot be followed")
            for name, parameter in module.named_parameters(owner, recurse=False):
                if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                    raise Unsupported(f"has a hook on the gradient of {name}, which a graph would not call")
                if parameter.requires_grad:
                    self._trainable[_memory(parameter)] = name
        # `functional_call` leaves its own tensors in a module that is registered under two names.
        tables: dict[str, list[dict[str, Any]]] = {
            name: [vars(each), each._parameters, each._buffers] for name, each in modules.items()
        }
        self._saved = [(name, table, dict(table)) for name in tables for table in tables[name]]
        self._checksums = self._read()

    def check(self, constants: Sequence[torch.Tensor] = ()) -> None:
        """Raises Unsupported if any has changed. A module may keep a tensor, unless that replaces a constant."""
        for name in filter(None, map(self._trainable.get, map(_memory, constants))):
            raise Unsupported(f"reads {name} through a reference of its own, so a graph would never see it change")
        now, used = self._read(), set(map(id, constants))
        changed = [name for name in self._checksums | now if self._checksums.get(name) != now.get(name)]
        for owner, table, saved in self._saved:
            changed += [f"{owner}.{key}" for key, old in saved.items() if id(old) in used and table.get(key) is not old]
        if changed:
            raise Unsupported(f"changes {changed[0]} when it is called, which a graph would not repeat")

    def restore(self) -> None:
        """Puts back the modules' attributes, so that none keeps a tensor of the trace."""
        for _, table, saved in self._saved:
            table.clear()
            table.update(saved)

    def _read(self) -> dict[str, int | None]:
        checksums: dict[str, int | None] = {}
        for name, owner in self._owners.items():
            code = type(owner) if isinstance(owner, nn.Module) else getattr(owner, "func", owner)
            package = str(getattr(code, "__module__", "")).partition(".")[0]
            if package not in _LIBRARIES:
                key = f"a variable that {getattr(code, '__name__', name)} uses"
                checksums[key] = checksums.get(key) or checksum(code, package=package)
            for key, value in vars(owner).items() if isinstance(owner, nn.Module) else ():
                if key not in _BOOKKEEPING and value is not None and not isinstance(value, torch.Tensor):
                    checksums[f"{name}.{key}"] = checksum(value, package="" if package in _LIBRARIES else package)
        return checksums


def _memory(tensor: torch.Tensor) -> int:
    """Its views have the same."""
    return (tensor.layout == torch.strided and tensor.untyped_storage().data_ptr()) or id(tensor)


def _named(owners: Iterable[object]) -> Iterator[tuple[str, object]]:
    for number, owner in enumerate(owners):
        name = getattr(owner, "__name__", type(owner).__name__) + "'" * number
        if isinstance(owner, nn.Module):
            yield from owner.named_modules(prefix=name)
        elif owner is not None:
            yield name, owner


def generator_states() -> object:
    """Of `random` and `numpy.random`. Under `seeds.seeding_globals`, making a new generator changes them too."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def raise_at_draw(call: Callable[[], object], is_watched: Callable[[FrameType], bool]) -> None:
    """Repeats the call one line at a time, and raises Unsupported, from the first line that draws if one does."""
    before, previous = generator_states(), sys.gettrace()
    lines: dict[FrameType, int] = {}
    reason = "draws from `random` or NumPy, whose numbers a graph would reuse; draw with torch instead"

    def step(frame: FrameType, event: str, _: object) -> Any:
        if not is_watched(frame):
            return None
        if event != "call" and generator_states() != before:
            raise Unsupported(reason, (frame, lines[frame]))
        lines[frame] = frame.f_lineno
        return step

    sys.settrace(step)
    try:
        call()
    finally:
        sys.settrace(previous)
    raise Unsupported(reason)
