"""Named arrays as msgpack with raw little-endian data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lowtide_core.protocol import records
from lowtide_core.protocol.records import Blob, Malformed

Tensors: TypeAlias = dict[str, NDArray[Any]]
DType: TypeAlias = Literal["|b1", "|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f2", "<f4", "<f8"]


@dataclass(frozen=True)
class _Array:
    dtype: DType
    shape: tuple[int, ...]
    data: bytes


def pack_arrays(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    little = {name: array.astype(array.dtype.newbyteorder("<"), copy=False) for name, array in arrays.items()}
    return records.pack({n: {"dtype": a.dtype.str, "shape": a.shape, "data": a.tobytes()} for n, a in little.items()})


def unpack_arrays(packed: Blob) -> Tensors:
    """Read-only arrays. Raises Malformed."""
    arrays: Tensors = {}
    for name, array in records.unpack(packed, dict[str, _Array]).items():
        try:
            if min(array.shape, default=0) < 0:  # which reshape would fill in
                raise ValueError("a negative size")
            arrays[name] = np.frombuffer(array.data, array.dtype).reshape(array.shape)
        except ValueError as error:
            raise Malformed(f"the array '{name}' does not fit its shape") from error
    return arrays
