"""Sizes work that cannot be counted, by its CPU time beside that of a reference whose size is known."""

import contextlib
import hashlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from statistics import median

import filelock
import numpy as np

from lowtide_core.accounting.cost import STEP_OVERHEAD_MACS
from lowtide_core.files import cache_folder, write_atomically
from lowtide_core.learning.isolation import limiting_threads

FOLDER = "calibrations"  # in the cache

# The reference is SGD on the MLP that the shipped profiles were recorded with, in their batches.
_WIDTHS, _BATCH, _STEPS = (784, 200, 200, 10), 10, 20
_STEP_MACS = _BATCH * 439_600 + 199_210 + STEP_OVERHEAD_MACS
_MIN_STEP_S = 5e-5  # no processor is quicker, but a coarse clock may say so
_MIN_S, _MAX_REPEATS = 0.1, 5  # quick work is repeated, and its best time is taken


def calibrated_macs(key: str, seconds_per_sample: Callable[[], float]) -> int:
    """For each sample. It is measured once for each key and then read from the cache, also by runs in parallel."""
    path = cache_folder() / FOLDER / hashlib.sha256(key.encode()).hexdigest()[:32]
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, ValueError):
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path.with_suffix(".lock")))
            if 0 < (stored := int(path.read_bytes())) <= 10**18:
                return stored
        steps = seconds_per_sample() / (best_seconds(_reference_seconds) / _STEPS)
        macs = max(1, round(float(f"{steps * _STEP_MACS:.2g}")))
        with contextlib.suppress(OSError):  # the run keeps its own copy
            write_atomically(path, b"%d" % macs)
        return macs


class MachineSpeed:
    """Follows this machine's speed, since the same work takes up to twice the CPU time beside other work."""

    def __init__(self) -> None:
        self._step_s: deque[float] = deque(maxlen=_MAX_REPEATS)
        self._due, self._lock = 0.0, threading.Lock()

    def macs_per_second(self) -> float:
        """Of CPU time, lately. Timing the reference again takes a hundredth of the time at most."""
        with self._lock:  # the limit on threads is the whole process's
            while len(self._step_s) < _MAX_REPEATS or time.monotonic() >= self._due:
                self._step_s.append(max(_reference_seconds() / _STEPS, _MIN_STEP_S))
                self._due = time.monotonic() + 100 * _STEPS * self._step_s[-1]
            return _STEP_MACS / median(self._step_s)


def best_seconds(timed: Callable[[], float]) -> float:
    times = [timed()]
    while sum(times) < _MIN_S and len(times) < _MAX_REPEATS:
        times.append(timed())
    return min(times) or sum(times) / len(times) or 1e-6  # on Windows the clock ticks only 64 times a second


def _reference_seconds() -> float:
    rng = np.random.default_rng(0)
    weights = [(rng.random(shape, np.float32) - 0.5) / 10 for shape in itertools.pairwise(_WIDTHS)]
    batch = rng.random((_BATCH, _WIDTHS[0]), np.float32)
    gradients = [weight.copy() for weight in weights]  # new ones would time the allocator, which differs fourfold
    with limiting_threads():
        began = time.thread_time()
        for _ in range(_STEPS):
            fed = [batch]
            for weight in weights:
                fed.append(np.maximum(fed[-1] @ weight, 0))
            error = fed.pop() - 1
            for weight, gradient in zip(weights[::-1], gradients[::-1], strict=True):
                inputs = fed.pop()
                np.matmul(inputs.T, error, out=gradient)
                error = (error @ weight.T) * (inputs > 0) if fed else error
                weight -= np.multiply(gradient, 1e-4, out=gradient)
        return time.thread_time() - began
