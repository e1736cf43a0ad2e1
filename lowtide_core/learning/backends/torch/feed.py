"""How arrays become a module's arguments, and how its output becomes scores."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lowtide_core.data.examples import Input, Inputs

Fed: TypeAlias = torch.Tensor | dict[str, torch.Tensor]

_LOOKUPS = (functional.embedding, functional.embedding_bag, functional.one_hot)
_IMAGE_DIMENSIONS = 3


class _Keywords(dict[str, torch.Tensor]):
    """Inputs that a module takes as keyword arguments."""


def call(module: nn.Module, fed: Any) -> Any:
    return module(**fed) if isinstance(fed, _Keywords) else module(fed)


def logits_of(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return output
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def as_inputs(inputs: NDArray[Any], device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """As floats, with bytes scaled to 0..1."""
    floats = torch.from_numpy(inputs.astype(np.float64 if dtype == torch.float64 else np.float32)).to(device)
    return (floats.div_(255) if inputs.dtype == np.uint8 else floats).to(dtype)


@dataclass(frozen=True)
class Feed:
    """One way to give a module its inputs."""

    inputs: tuple[Input, ...]
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    dtype: torch.dtype = torch.float32  # of floats
    ids: bool = False  # whether a lone array of whole numbers stays whole
    needs_ids: bool = False  # whether the module fails on floats
    keywords: bool = False
    first: str = ""  # the module's own name for the first input, if that has another

    def candidates(self, module: nn.Module) -> Iterator["Feed"]:
        """The ways in which the module might take these inputs, the likeliest first."""
        floats = [parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()]
        feeds = [replace(self, dtype=dtype) for dtype in dict.fromkeys([torch.float32, *floats])]
        if not self.inputs[0].name:
            yield from (*feeds, replace(self, ids=True, needs_ids=True))
            return
        for typed in feeds:
            parameters = inspect.signature(module.forward).parameters
            takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
            named = tuple(each for each in self.inputs if takes_any or each.name in parameters)
            by_name = [replace(typed, inputs=named, keywords=True)] if named else []
            yield from [*by_name, typed] if named == self.inputs else [typed, *by_name]
            unmasked = [each for each in self.inputs if each.name != "attention_mask"]
            if len(unmasked) == 1 and parameters and unmasked[0].name not in parameters:
                mask = (each for each in self.inputs if each.name in parameters)
                yield replace(typed, inputs=(*unmasked, *mask), first=next(iter(parameters)))

    def tensors(self, arrays: Inputs) -> Fed:
        if not isinstance(arrays, dict):
            return self._tensor(arrays, whole=self.ids)
        tensors = {each.name: self._tensor(arrays[each.name], whole=not _is_image(each)) for each in self.inputs}
        if self.first:
            main = tensors.pop(self.inputs[0].name)
            return _Keywords({self.first: main} | tensors) if tensors else main
        return _Keywords(tensors) if self.keywords else tensors

    def batches(self, arrays: Inputs, starts: list[int]) -> list[Fed]:
        """Converts them all at once, and divides them at those rows."""
        fed = self.tensors(arrays)
        if isinstance(fed, torch.Tensor):
            return list(fed.tensor_split(starts))
        columns = (tensor.tensor_split(starts) for tensor in fed.values())
        return [type(fed)(zip(fed, batch, strict=True)) for batch in zip(*columns, strict=True)]

    def holds_ids(self, each: Input) -> bool:
        return np.dtype(each.dtype).kind != "f" and not _is_image(each) if each.name else self.ids

    def blank(self, samples: int, id: int = 1) -> Fed:
        """Floats are 0. Whole numbers are 1, which serves as a token, a mask and a length."""
        arrays = {}
        for each in self.inputs:
            shape, whole = (samples, *each.shape), "bool" if each.dtype == "bool" else "int64"
            arrays[each.name] = np.full(shape, id, whole) if self.holds_ids(each) else np.zeros(shape, np.float32)
        return self.tensors(arrays.get("", arrays))

    def _tensor(self, array: NDArray[Any], *, whole: bool) -> torch.Tensor:
        if array.dtype.kind == "f" or not whole:
            return as_inputs(array, self.device, self.dtype)
        return torch.from_numpy(array.astype(bool if array.dtype == bool else np.int64)).to(self.device)


def _is_image(each: Input) -> bool:
    return each.dtype == "uint8" and len(each.shape) >= _IMAGE_DIMENSIONS


class Lookups(TorchFunctionMode):
    """Notes the indices of every embedding and one-hot encoding that runs while it is entered."""

    def __init__(self) -> None:
        super().__init__()
        self.indices: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LOOKUPS and args:
            self.indices.append(args[0])
        return func(*args, **(kwargs or {}))


def looks_up_inputs(module: nn.Module, feed: Feed) -> bool:
    """Whether a lone array's values are themselves indices: one more in the input is one more in some lookup.

    An image model's embedding of positions does not move, and one of `x * 255` moves by more.
    """
    seen = []
    for id in (1, 2):
        try:
            with Lookups() as lookups:
                module(replace(feed, ids=True).blank(2, id))
        except Exception:  # then it wants floats
            return False
        seen.append(lookups.indices)
    pairs = zip(*seen, strict=False)
    return any(a.shape == b.shape and a.numel() and int((b - a).max()) == 1 for a, b in pairs)
