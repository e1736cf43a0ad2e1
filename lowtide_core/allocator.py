"""Tunes memory management: Python's collector, and the allocator where the C library is glibc."""

import contextlib
import ctypes
import gc
import os
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Importing torch, or a large fleet, makes millions of live objects that would be scanned again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 20, 20)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def keep_freed_buffers() -> None:
    """glibc hands each model-sized buffer back to the kernel, and faulting in the next takes a fifth of a transfer.

    Call it only in a process that Lowtide owns.
    """
    _call("mallopt", _M_MMAP_THRESHOLD, 16 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 64 << 20)


def keep_freed_activations() -> None:
    """The same for a transformer's activations, which are larger, and are freed after every batch."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
    _call("mallopt", _M_TRIM_THRESHOLD, 512 << 20)


def release_freed_buffers() -> None:
    """Call it before a long wait."""
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if "CS_GNU_LIBC_VERSION" in getattr(os, "confstr_names", ()) and (call := getattr(ctypes.CDLL(None), name, None)):
        call(*arguments)
