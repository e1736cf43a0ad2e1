"""Tells whether a use of a model has changed anything that loading the next device's tensors would not overwrite.

That may be an attribute, a frozen weight, a buffer outside the `state_dict`, or a global of the model's own file.
"""

import contextlib
import pickle
import sys
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from lowtide_core.plugins import is_users_module

_MODES = ("training", "_kernels_mode")  # which `train` and `eval` set before each use; the second is transformers'
_LARGE = 1 << 18  # values in a frozen weight, above which it is sampled
_STRIDE = 61  # a prime, so that the sample meets every column; it meets every row that is at least this long


def checksum(root: object, overwritten: Iterable[torch.Tensor] = (), package: str = "") -> int | None:
    """Of all that `root` can reach, but for the values of `overwritten`. None if a part cannot be read.

    The code of `package` is followed to the globals and the class attributes that it uses.
    """
    sink = _Checksum()
    try:
        _Walker(sink, overwritten, package).dump(root)
    except Exception:  # a user's module may hold anything
        return None
    return sink.value


class _Checksum:
    value = 0

    def write(self, data: Any, /) -> None:
        self.value = zlib.crc32(data, self.value)


class _Walker(pickle.Pickler):
    """Pickle already walks containers, objects and cycles. What it writes here is never read."""

    def __init__(self, sink: _Checksum, overwritten: Iterable[torch.Tensor], package: str) -> None:
        super().__init__(sink, pickle.HIGHEST_PROTOCOL)
        self._overwritten, self._package = set(map(id, overwritten)), package

    def reducer_override(self, value: Any) -> Any:
        state = NotImplemented if value is dict else self._state_of(value)
        return state if state is NotImplemented else (dict, (), [state])

    def _state_of(self, value: Any) -> Any:
        match value:
            case torch.Tensor():
                known = id(value) in self._overwritten
                return tuple(value.shape), value.requires_grad, None if known else _content(value)
            case nn.Module() if not isinstance(value, torch.jit.ScriptModule):
                return type(value), {name: part for name, part in vars(value).items() if name not in _MODES}
            case type() | types.FunctionType() if (value.__module__ or "").partition(".")[0] != self._package:
                return value.__qualname__
            case type():
                return value.__bases__, [part for name, part in vars(value).items() if not _is_machinery(name, part)]
            case types.FunctionType():
                names = list(_names(value.__code__))
                used = [value.__globals__.get(name) for name in names]
                imported = (*used, *(sys.modules.get(f"{self._package}.{name}") for name in names))
                used += [vars(module).get(name) for module in filter(_is_users_file, imported) for name in names]
                return used, list(_enclosed(value)), value.__defaults__, value.__kwdefaults__, vars(value)
            case staticmethod() | classmethod():
                return value.__func__
            case property():
                return value.fget
            case types.ModuleType() | weakref.ref():
                return None
        return NotImplemented


def _content(tensor: torch.Tensor) -> object:
    """Reading a whole frozen base would cost as much as a short training.

    torch counts the writes to a tensor, except those through `.data`. A sample of the values stands in for those.
    """
    if isinstance(tensor, nn.Parameter) and tensor.numel() > _LARGE and tensor.layout == torch.strided:
        return tensor._version, _crc(tensor.detach().reshape(-1)[::_STRIDE])
    return _crc(tensor.detach().to_dense())


def _crc(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _is_users_file(value: Any) -> bool:
    return type(value) is types.ModuleType and is_users_module(value.__name__)


def _is_machinery(name: str, part: object) -> bool:
    return name.startswith(("__", "_abc_")) and not isinstance(part, types.FunctionType)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _enclosed(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not bound yet
            yield cell.cell_contents
