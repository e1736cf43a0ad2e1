"""A digest of what an object holds and does, which is the same in every process.

A pickle's own bytes will not do. They hold memory addresses, the names of a notebook's temporary files, line numbers,
and sets in an order that differs between processes.
"""

import dis
import hashlib
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

_ATOMS = (str, bytes, int, float, complex, bool, types.NoneType, types.EllipsisType)
# What Python adds to a class, some of it only on first use.
_MACHINERY = {"__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__slotnames__", "_abc_impl"}
_MACHINERY |= {"__firstlineno__", "__annotate_func__", "__annotations_cache__"}


class Fingerprint:
    """Follows an object as `pickler` would: code that it pickles by name counts by its name alone."""

    def __init__(self, pickler: pickle.Pickler) -> None:
        self._pickler = pickler
        self._known: dict[int, tuple[bytes, object]] = {}  # with the object, so that its id is not used again

    def of(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return hashlib.sha256(b"b" + value if type(value) is bytes else ascii(value).encode()).digest()
        if id(value) not in self._known:
            self._known[id(value)] = ascii(getattr(type(value), "__name__", "")).encode(), value  # breaks cycles
            digest = hashlib.sha256(type(value).__name__.encode())
            for part in self._parts(value):
                digest.update(part)
            self._known[id(value)] = digest.digest(), value
        return self._known[id(value)][0]

    def _parts(self, value: Any) -> Iterator[Any]:
        torch = sys.modules.get("torch")
        if type(value) in (set, frozenset):
            yield from sorted(map(self.of, value))
        elif isinstance(value, np.ndarray) and not (value.dtype.hasobject or np.ma.isMaskedArray(value)):
            yield self.of((str(value.dtype), value.shape))
            yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        elif torch is not None and isinstance(value, torch.Tensor):
            if not torch.nn.parameter.is_lazy(value):
                dense = value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
                yield self.of((str(value.dtype), tuple(value.shape), value.requires_grad, dense))
        else:
            yield from map(self.of, self._contents(value))

    def _contents(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return [part for item in value.items() for part in item]
        if isinstance(value, types.CodeType):
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            return value.co_code, value.co_exceptiontable, value.co_consts, names, counts
        if isinstance(value, TypeVar):
            return [value.__name__]
        reduced = self._reduced(value)
        if isinstance(value, type | types.FunctionType) and reduced is NotImplemented:
            return value.__module__, value.__qualname__
        if isinstance(value, type):
            members = {name: part for name, part in vars(value).items() if name not in _MACHINERY}
            return value.__name__, *((value.__bases__, members) if len(reduced) > 2 else ())
        if isinstance(value, types.FunctionType):
            used = {name: value.__globals__[name] for name in _globals(value.__code__) if name in value.__globals__}
            return value.__code__, used, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        if isinstance(value, types.ModuleType) and len(reduced[1]) > 1:  # its content is pickled
            return [{name: part for name, part in vars(value).items() if not name.startswith("__")}]
        if isinstance(reduced, str):
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _reduced(self, value: Any) -> Any:
        reduced = self._pickler.reducer_override(value)
        if reduced is not NotImplemented or isinstance(value, type | types.FunctionType):
            return reduced
        if isinstance(value, types.CellType):  # cloudpickle leaves its content to the function
            return [] if value == types.CellType() else [value.cell_contents]
        reducer = self._pickler.dispatch_table.get(type(value))
        return value.__reduce_ex__(4) if reducer is None else reducer(value)


def _globals(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals(inner)
