"""What a model computes, in a form that two machines can compare although their last bits differ.

Weights and inputs come from a hash, since random streams may differ between versions, and since a new model's own
weights can hide a difference: a last layer of zeros hides any. Callers hold `seeds.LOCK`, and pass a function that
gives a clean model, since each forward pass may leave something in it.
"""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lowtide_core import seeds
from lowtide_core.data.examples import Input
from lowtide_core.learning.backends.torch.feed import Feed
from lowtide_core.learning.backends.torch.model import TorchModel, exclusive_torch
from lowtide_core.learning.tensors import Behaviour, Outputs
from lowtide_core.protocol.arrays import Tensors

_SAMPLES, _COLUMNS = 5, 16
_MAX_SCORES = 1 << 17  # of a sample; a language model has millions
_TRIALS = 3
_NUDGE = 1e-4  # of each input: far more than processors differ by, and enough to upset a rounding to 16 bits
_MIN_TOLERANCE = 0.005
_MARGIN = 4  # times the most that a nudge, or other random draws, moved the outputs
_FROZEN_TOLERANCE = 1e-4


def observe(clean: Callable[[], TorchModel]) -> Behaviour:
    """On the coordinator. The tolerance follows how much the model amplifies small errors, and how random it is."""
    observed = []
    layers, frozen = clean().digest(frozen_values=False), _frozen_sums(clean())
    for training in (False, True):
        first, *others = (_outputs(clean(), trial, training=training, nudged=trial > 0) for trial in range(1 + _TRIALS))
        tolerance = max(_MIN_TOLERANCE, _MARGIN * max(_distance(first, other) for other in others))
        observed.append(Outputs(first.astype("<f4").tobytes(), tolerance) if tolerance < 1 else Outputs())
    return Behaviour(layers, frozen, *observed)


def difference(clean: Callable[[], TorchModel], expected: Behaviour) -> str:
    """How this model differs from the one that was observed, or nothing."""
    if clean().digest(frozen_values=False) != expected.layers:
        return "in its layers"
    (total, norm), (expected_total, expected_norm) = _frozen_sums(clean()), expected.frozen
    if max(abs(total - expected_total), abs(norm - expected_norm)) > _FROZEN_TOLERANCE * expected_norm:
        return "in its frozen values"
    for training, outputs in ((False, expected.evaluating), (True, expected.training)):
        wanted = np.frombuffer(outputs.values, "<f4").reshape(_SAMPLES, -1) if outputs.values else None
        # A GPU draws other numbers from the same seed, so a rare draw gets another try.
        trials = (_outputs(clean(), trial, training=training) for trial in range(_TRIALS))
        if wanted is not None and all(_distance(wanted, found) > outputs.tolerance for found in trials):
            return (
                f"in what it computes{' while training' * training}: with the same weights and inputs, it gives other "
                "outputs. Its forward differs, or a constant that is not in its state_dict"
            )
    return ""


def _frozen_sums(model: TorchModel) -> tuple[float, float]:
    total = squares = 0.0
    for tensor in model.frozen():
        for part in torch.split(tensor.detach().reshape(-1), 1 << 20):
            values = part.cpu().double().nan_to_num(0, 0, 0)
            total, squares = total + float(values.sum()), squares + float(values.square().sum())
    return total, math.sqrt(squares)


@torch.no_grad()
def _outputs(model: TorchModel, trial: int, *, training: bool, nudged: bool = False) -> NDArray[Any]:
    """A few sums of each sample's scores. Empty if the model fails on these inputs."""
    inputs = {each.name: _input(each, model.feed, trial, nudged=nudged) for each in model.feed.inputs}
    model.load(model.initial | _weights(model))
    for layer in model.module.train(training).modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.eval()
    try:
        with seeds.seeding_globals(0), exclusive_torch(trial):  # Python and NumPy draw the same on every machine
            scores = model.scores(model.feed.tensors(inputs.get("", inputs))).reshape(_SAMPLES, -1)
            values: NDArray[Any] = scores[:, -_MAX_SCORES:].double().cpu().numpy()
    except Exception:  # a user's model may expect other inputs
        return np.zeros(0)
    finally:
        model.module.eval()
        model.load(model.initial)
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % _COLUMNS)))
    return np.asarray(padded.reshape(_SAMPLES, -1, _COLUMNS).sum(axis=1))


def _input(each: Input, feed: Feed, trial: int, *, nudged: bool) -> NDArray[Any]:
    shape, size = (_SAMPLES, *each.shape), math.prod(each.shape)
    noise = _noise(f"inputs{each.name}", (_SAMPLES, size))
    if each.name and feed.holds_ids(each):  # mostly 1, since it may be a mask; a lone number may be a length
        return np.asarray((noise > -0.5) | (np.arange(size) == 0), each.dtype).reshape(shape)
    if feed.ids:
        return (noise > 0).astype(np.int64).reshape(shape)
    # Each sample brightens toward its end, so that a flip or a shift shows even after pooling.
    inputs = noise**2 * np.linspace(0.2, 1, size, dtype=np.float32)
    inputs = (inputs * (1 + nudged * _NUDGE * _noise(f"nudge {trial}", inputs.shape))).clip(max=1 - _NUDGE)
    return np.asarray(inputs.reshape(shape))


def _weights(model: TorchModel) -> Tensors:
    """Of a size that keeps activations near 1: a vector that is not a bias is taken for a scale."""

    def draw(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if len(shape) > 1:
            return np.asarray(_noise(name, shape) * math.sqrt(3 / max(1, math.prod(shape[1:]))))
        return np.asarray(0.05 * _noise(name, shape) + ("bias" not in name), np.float32)

    return {name: draw(name, tuple(parameter.shape)) for name, parameter in model.parameters.items()}


def _noise(purpose: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Even, from -1 to 1."""
    codes = np.frombuffer(hashlib.shake_128(purpose.encode()).digest(math.prod(shape)), np.uint8)
    return ((codes.astype(np.float32) - 127.5) / 128).reshape(shape)


def _distance(expected: NDArray[Any], found: NDArray[Any]) -> float:
    """Relative, and the median over the samples, since one may fall on the other side of a threshold."""
    if not expected.size or expected.shape != found.shape:
        return math.inf
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected.astype(float), axis=1).clip(1e-30)
    return float(np.median(np.nan_to_num(errors, nan=math.inf)))
