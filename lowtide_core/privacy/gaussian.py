"""The Gaussian mechanism on the sum of devices' changes to the model (McMahan et al., arXiv 1710.06963).

A change is one vector of every floating-point tensor that travels, buffers included. Each device's is clipped and
counts once, so to put zeros in its place moves the sum by `clip` at most.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lowtide_core.learning.workloads.interface import Update
from lowtide_core.privacy.randomness import MAX_DEVIATIONS, SecretSource
from lowtide_core.privacy.settings import Privacy
from lowtide_core.protocol.arrays import Tensors

# CPU time for each of the model's values, as benchmarks/privacy/differential.py measures it on one server core.
CLIPPING_S, NOISE_S = 5e-9, 40e-9
_MIN_STEPS = 4
_VARIANCE = re.compile(r"running_var$|moving_variance|batch_stats.*\bvar$")  # BatchNorm's, in torch, Keras and Flax


def clipped_change(trained: Tensors, received: Tensors, clip: float) -> Tensors:
    """In double precision, and with an L2 norm of `clip` at most. Whole numbers, such as counters, are left out."""
    return _clipped(_change(trained, received), clip)[0]


def clip_update(update: Update, received: Tensors, clip: float) -> Update:
    """For clipping without noise, which leaves the update's weight, extras and whole numbers as they are."""
    change, was_clipped = _clipped(_change(update.tensors, received), clip)
    return replace(update, tensors=update.tensors | _moved(received, change)) if was_clipped else update


def add_noise(change: Tensors, deviation: float, secrets: SecretSource, *label: object) -> Tensors:
    return {
        name: tensor + deviation * secrets.normal(tensor.size, "noise", *label, name).reshape(tensor.shape)
        for name, tensor in change.items()
    }


def noisy_sum(changes: Iterable[Tensors], privacy: Privacy, secrets: SecretSource, *label: object) -> Tensors:
    """Of clipped changes, on a server that is trusted. It holds one at a time."""
    total = Tensors()
    for change in changes:
        for name, tensor in change.items():
            total[name] = np.add(tensor, total.get(name, 0.0))
    return add_noise(total, privacy.deviation, secrets, *label)


def device_deviation(privacy: Privacy, least: int, step: float = 0.0) -> float:
    """Of the noise that each device adds, so that a sum of only `least` updates has all that is needed.

    `step` is that of the quantisation that follows. Once the noise spans four steps, a sum of rounded values is
    distributed as the exact sum plus independent rounding errors, but for terms of exp(-16 pi^2), or 1e-68, for each
    value. So the rounding is post-processing, and does not add to the sensitivity.
    """
    return max(privacy.deviation / math.sqrt(least), _MIN_STEPS * step)


def largest_value(privacy: Privacy, least: int) -> float:
    """Of any coordinate of a device's noisy change. It has room for the floor in `device_deviation`."""
    return 1.01 * ((privacy.clip or 0.0) + MAX_DEVIATIONS * device_deviation(privacy, least))


def noisy_mean(received: Tensors, total: Tensors, divisor: int, privacy: Privacy) -> Tensors:
    """The model that a noisy sum stands for. The divisor is fixed, so the model does not show how many took part."""
    model = received | _moved(received, {name: tensor / divisor for name, tensor in total.items()})
    for name in total:
        if _VARIANCE.search(name):  # noise may take it below 0, and no smaller variance can be told from noise
            model[name] = np.maximum(model[name], privacy.deviation / divisor).astype(model[name].dtype)
    return model


def _change(trained: Tensors, received: Tensors) -> Tensors:
    floats = {name: tensor for name, tensor in received.items() if tensor.dtype.kind == "f"}
    with np.errstate(all="ignore"):
        return {name: np.asarray(np.subtract(trained[name], old, dtype=np.float64)) for name, old in floats.items()}


def _clipped(change: Tensors, clip: float) -> tuple[Tensors, bool]:
    """In place. A change whose norm is no number becomes 0."""
    # Unlike BLAS, einsum sums in an order that does not depend on the number of threads.
    norm = math.sqrt(sum(float(np.einsum("i,i", t.ravel(), t.ravel())) for t in change.values()))
    if norm <= clip:
        return change, False
    for tensor in change.values():
        tensor[...] = tensor * (clip / norm) if math.isfinite(norm) else 0.0
    return change, True


def _moved(model: Tensors, change: Tensors) -> Tensors:
    with np.errstate(all="ignore"):  # a model that is not finite is discarded
        return {name: np.asarray(model[name] + tensor, model[name].dtype) for name, tensor in change.items()}
