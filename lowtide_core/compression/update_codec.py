"""Turns models and updates into payloads and back.

A payload is the tensors that travel as they are, then the compressed parameters as one vector, then any extras of the
algorithm's. Buffers are never compressed, so a variance cannot turn negative on the way.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lowtide_core import seeds
from lowtide_core.compression.codecs import Compression, open_codec
from lowtide_core.compression.codecs._layered import Layered
from lowtide_core.compression.codecs.base import Codec
from lowtide_core.learning.tensors import ModelSpec, is_finite
from lowtide_core.limits import MAX_PAYLOAD_BYTES
from lowtide_core.protocol.arrays import Tensors, pack_arrays, unpack_arrays
from lowtide_core.protocol.records import Blob, Malformed

_LARGEST = 1e30  # leaves a codec room for its sums in single precision
_EXTRAS_FACTOR, _EXTRAS_ALLOWANCE = 16, 16 << 20  # extras may come to so many times the model, and so many bytes more


@dataclass(frozen=True)
class UpdateCodec:
    """Packs and unpacks a model's tensors. It is not itself a Codec: it applies the run's two, up and down."""

    spec: ModelSpec
    compression: Compression
    seed: int
    extras_bytes: tuple[int, ...] = ()  # as expected, down and up; empty if the algorithm sends none

    @property
    def uncompressed(self) -> Self:
        """The same, with no compression."""
        return replace(self, compression=Compression())

    @property
    def model_bytes(self) -> int:
        return self._down.size + sum(self.extras_bytes[:1])

    @property
    def update_bytes(self) -> int:
        return self._up.size + sum(self.extras_bytes[1:])

    def max_bytes(self, expected: int) -> int:
        """The limit for a payload of which `model_bytes` or `update_bytes` are expected."""
        more = _EXTRAS_FACTOR * self.uncompressed.model_bytes + _EXTRAS_ALLOWANCE if self.extras_bytes else 0
        return min(expected + more, MAX_PAYLOAD_BYTES)

    def with_extras(self, blob: Blob, extras: Tensors) -> Blob:
        return blob + pack_arrays(extras) if extras and isinstance(blob, bytes) else blob

    def model_extras(self, blob: Blob) -> Tensors:
        return self._down.extras(blob)

    def update_extras(self, blob: Blob) -> Tensors:
        """Raises Malformed."""
        return self._up.extras(blob)

    def pack_model(self, model: Tensors, round: int, device_index: int = 0) -> Blob:
        return self._down.pack(model, seeds.stream(self.seed, "download", round, device_index))

    def unpack_model(self, blob: Blob) -> Tensors:
        """Raises Malformed unless it is a whole model of finite numbers."""
        return self._down.unpack(blob)

    def pack_update(
        self, trained: Tensors, received: Tensors, residual: Tensors, round: int, device_index: int
    ) -> tuple[Blob, Tensors]:
        """The payload, and the next residual: what compression has lost so far, which the next update adds.

        A compressed update holds each parameter's change from the model that the device received.
        """
        changes = {tensor.name: trained[tensor.name] - received[tensor.name] for tensor in self._up.compressed}
        changes |= {name: changes[name] + lost for name, lost in residual.items() if name in changes}
        blob = self._up.pack(trained | changes, seeds.stream(self.seed, "upload", round, device_index))
        if not (changes and self.compression.error_feedback):
            return blob, residual
        sent = self._up.unpack(blob)
        return blob, residual | {name: np.asarray(change - sent[name]) for name, change in changes.items()}

    def unpack_update(self, blob: Blob, received: Tensors) -> Tensors:
        """The device's trained model. Raises Malformed."""
        return self._up.unpack(blob, received)

    @functools.cached_property
    def _down(self) -> "_Encoding":
        return _Encoding(self.spec, open_codec(self.compression.download), bool(self.extras_bytes))

    @functools.cached_property
    def _up(self) -> "_Encoding":
        return _Encoding(self.spec, open_codec(self.compression.upload), bool(self.extras_bytes))


class _Encoding:
    def __init__(self, spec: ModelSpec, codec: Codec | None, has_extras: bool) -> None:
        self._has_extras = has_extras
        self.compressed = spec.parameters if codec else ()
        self._raw = [*sorted(spec.buffers, key=lambda tensor: tensor.is_float), *(() if codec else spec.parameters)]
        sizes = tuple(tensor.size for tensor in self.compressed)
        self._codec, self._count = Layered(codec, sizes) if codec and codec.coarse else codec, sum(sizes)
        self.size = sum(tensor.size * np.dtype(tensor.dtype).itemsize for tensor in self._raw)
        self.size += self._codec.size(self._count) if self._codec else 0

    def pack(self, tensors: Tensors, rng: np.random.Generator) -> bytes:
        parts: list[Any] = [np.ascontiguousarray(tensors[t.name], t.dtype).ravel().data for t in self._raw]
        if self._codec is not None:
            values = [np.zeros(0, np.float32), *(tensors[tensor.name].ravel() for tensor in self.compressed)]
            parts.append(self._codec.encode(np.concatenate(values, dtype=np.float32).clip(-_LARGEST, _LARGEST), rng))
        return b"".join(parts)

    def extras(self, blob: Blob) -> Tensors:
        extras = unpack_arrays(blob[self.size :]) if isinstance(blob, bytes) and len(blob) > self.size else {}
        if not is_finite(extras):
            raise Malformed("the algorithm's extras hold numbers that are not finite")
        return extras

    def unpack(self, blob: Blob, base: Tensors | None = None) -> Tensors:
        """With a `base`, the compressed values are changes to it."""
        if not isinstance(blob, bytes) or len(blob) < self.size or (len(blob) > self.size and not self._has_extras):
            raise Malformed(f"a model has {self.size} bytes, not {len(blob)}")
        tensors, offset = Tensors(), 0
        for tensor in self._raw:
            tensors[tensor.name] = np.frombuffer(blob, tensor.dtype, tensor.size, offset).reshape(tensor.shape)
            offset += tensors[tensor.name].nbytes
        with np.errstate(all="ignore"):  # whatever overflows is refused below
            compressed = memoryview(blob)[offset : self.size]
            vector = self._codec.decode(compressed, self._count) if self._codec else np.zeros(0)
            for tensor in self.compressed:
                values, vector = vector[: tensor.size].reshape(tensor.shape), vector[tensor.size :]
                tensors[tensor.name] = np.asarray(values if base is None else base[tensor.name] + values, tensor.dtype)
        if not is_finite(tensors):
            raise Malformed("the model holds numbers that are not finite")
        return tensors
