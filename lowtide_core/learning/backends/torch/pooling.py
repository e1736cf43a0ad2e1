"""Max pooling that gives torch's very bits, several times sooner, for a model that must keep its layout.

torch's CPU kernel is vectorised only for channels-last images, and otherwise takes up to half of a small CNN's time.
Users' code may call view(), so the images change their layout for this one operator. It is replaced beneath autograd,
which therefore works as ever.
"""

import functools
import warnings
from typing import Any

import torch

_LANES = 16  # floats in the widest vector
_MIN_VALUES, _MIN_PLANES = 1 << 15, 8  # below these, the detour costs more than it saves


@functools.cache
def install_quick_pooling() -> torch.library.Library:
    """For the rest of the process's life, since the cache holds the registration."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl("max_pool2d_with_indices", _max_pool, "CPU")  # type: ignore[no-untyped-call]
    return library


def _max_pool(images: torch.Tensor, *options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    is_large = images.ndim == 4 and images.numel() >= _MIN_VALUES and images.shape[:2].numel() >= _MIN_PLANES
    is_plain = is_large and images.dtype == torch.float32 and images.is_contiguous()
    if not is_plain or images.is_contiguous(memory_format=torch.channels_last):
        return stock_max_pool(images, *options)
    count, channels, *sides = images.shape
    planes = images.view(1, -1, *sides) if channels % _LANES else images  # further images fill the vectors
    pooled, places = stock_max_pool(planes.contiguous(memory_format=torch.channels_last), *options)
    shape = count, channels, *pooled.shape[2:]
    return pooled.new_empty(shape).copy_(pooled.view(shape)), places.new_empty(shape).copy_(places.view(shape))


def stock_max_pool(images: torch.Tensor, *options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """torch's own kernel, by the overload that is not replaced."""
    pooled, places = images.new_empty(0), images.new_empty(0, dtype=torch.int64)
    torch.ops.aten.max_pool2d_with_indices.out(images, *options, out=pooled, indices=places)
    return pooled, places
