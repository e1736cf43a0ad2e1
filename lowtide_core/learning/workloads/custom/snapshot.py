"""Copies of an object that cost little, however large its arrays are.

The object is pickled once, with the contents of its arrays and tensors apart in one file. Each copy maps that file
copy-on-write, so it may change anything, and takes memory only for the pages that it changes.
"""

import copyreg
import io
import mmap
import os
import pickle
import random
import sys
import tempfile
import types
import zlib
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

_ALIGNMENT = 64  # the last bits of a product may depend on where its factors lie
_MAPPED_FROM_BYTES = 1 << 20  # less is copied, since a mapping holds a file descriptor until it is collected
_PROTOCOL = 5


class Snapshot:
    """An object as it is now. What cannot be pickled, such as a lock or an open file, is shared by all copies."""

    def __init__(self, value: object) -> None:
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = _Pickler(stream, buffers)
        pickler.dump(value)
        pickler.dump([(each, zlib.crc32(_state_of(each))) for each in pickler.generators])
        self._pickled, self._shared, self._spans = stream.getvalue(), pickler.shared, list[slice]()
        with _nameless_file() as file:
            for buffer in buffers:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._spans.append(slice(file.tell(), file.tell() + file.write(buffer.raw())))
            self._size = file.tell() + file.write(b"\0")  # an empty file cannot be mapped
            file.flush()
            self._file = os.dup(file.fileno())

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            os.close(self._file)

    def copy(self) -> "Copy":
        memory = mmap.mmap(self._file, self._size, access=mmap.ACCESS_COPY)
        if self._size < _MAPPED_FROM_BYTES:
            with memory as mapped:
                (memory := mmap.mmap(-1, self._size)).write(mapped)
        unpickler = _Unpickler(io.BytesIO(self._pickled), buffers=[memoryview(memory)[span] for span in self._spans])
        unpickler.shared = self._shared
        return Copy(unpickler.load(), unpickler.load())


@dataclass(frozen=True)
class Copy:
    """One copy of a Snapshot's object."""

    value: Any
    generators: list[tuple[Any, int]]  # the random generators in it, each with a checksum of its first state

    def reseed(self, seed: int) -> None:
        """Otherwise every copy would draw the same numbers."""
        for generator, first_state in self.generators:
            sequence = np.random.SeedSequence([seed, first_state])
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(sequence).state
            else:
                getattr(generator, "manual_seed", generator.seed)(int(sequence.generate_state(1)[0]))


def checksum(value: object) -> int:
    """It differs between two copies of one object if either has been changed."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(stream, buffers).dump(value)
    return hash((stream.getvalue(), *(zlib.crc32(buffer.raw()) for buffer in buffers)))


def _nameless_file() -> IO[bytes]:
    return os.fdopen(os.memfd_create("lowtide"), "wb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator | np.random.RandomState | random.Random):
        return pickle.dumps(generator)
    return bytes(generator.get_state().numpy())


@dataclass(frozen=True)
class _Shared:
    index: int


class _Unpickler(pickle.Unpickler):
    shared: list[object]

    def persistent_load(self, index: int) -> object:
        return self.shared[index]


class _Pickler(pickle.Pickler):
    def __init__(self, stream: IO[bytes], buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(stream, _PROTOCOL, buffer_callback=buffers.append)
        self.shared: list[object] = []
        self.generators: list[object] = []
        self._storages: dict[int, Any] = {}

    def persistent_id(self, value: object) -> int | None:
        return value.index if type(value) is _Shared else None

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if value is _same:
            return NotImplemented
        if isinstance(value, types.FunctionType) and value.__closure__ and "<locals>" in value.__qualname__:
            enclosed = [cell.cell_contents for cell in value.__closure__]  # `self` may be among them
            return _closure, (self._share(value),), enclosed, None, None, _enclose
        if isinstance(value, type | types.FunctionType | np.memmap):
            return _same, (self._share(value),)
        if type(value) is np.ndarray and _is_view(value):  # it stays a view of the copy of its base
            offset = value.ctypes.data - value.base.ctypes.data  # type: ignore[union-attr]
            return np.ndarray, (value.shape, value.dtype, value.base, offset, value.strides)
        if torch and isinstance(value, torch.Tensor):
            if value.grad_fn or value._backward_hooks:
                raise pickle.PicklingError("a copy of this tensor would not pass on its gradient")
            if not value.is_cpu and isinstance(value, torch.nn.Parameter) and not value.requires_grad:
                return _same, (self._share(value),)
            if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and value.numel():
                return self._reduce_tensor(torch, value)
        kinds = np.random.Generator, np.random.RandomState, random.Random, *([torch.Generator] if torch else [])
        if isinstance(value, kinds):
            self.generators.append(value)
        try:
            reduced = copyreg.dispatch_table.get(type(value), lambda _: value.__reduce_ex__(_PROTOCOL))(value)
        except Exception:  # a user's object may hold anything
            reduced = ""
        return (_same, (self._share(value),)) if isinstance(reduced, str) else reduced

    def _share(self, value: object) -> _Shared:
        self.shared.append(value)
        return _Shared(len(self.shared) - 1)

    def _reduce_tensor(self, torch: Any, tensor: Any) -> Any:
        if tensor.is_quantized or tensor.is_conj():
            return NotImplemented
        storage = tensor.untyped_storage()
        content = self._storages.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
        place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _tensor, (content, tensor.dtype, place, tensor.requires_grad)


def _is_view(array: Any) -> bool:
    base = array.base
    return isinstance(base, np.ndarray) and base.flags.forc and array.size > 0 and not array.dtype.hasobject


def _same(value: object) -> object:
    return value


def _tensor(content: Any, dtype: Any, place: tuple[Any, ...], requires_grad: bool) -> object:
    import torch

    storage = torch.from_numpy(content).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, *place).requires_grad_(requires_grad)


def _closure(like: types.FunctionType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in like.__closure__ or ())
    function = types.FunctionType(like.__code__, like.__globals__, like.__name__, like.__defaults__, cells)
    function.__kwdefaults__ = like.__kwdefaults__
    vars(function).update(vars(like))
    return function


def _enclose(function: types.FunctionType, contents: list[object]) -> None:
    for cell, content in zip(function.__closure__ or (), contents, strict=True):
        cell.cell_contents = content
