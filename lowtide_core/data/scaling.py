"""Standardises a table's features and a regression's targets, so that any unit trains at the same learning rate."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.datasets import Dataset
from lowtide_core.data.examples import Examples, Scale, Shape
from lowtide_core.data.settings import Data


@dataclass(frozen=True, eq=False)
class Moments:
    """Of each column, along an array's last axis. Those of several files give the scale of them all."""

    count: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    binary: NDArray[np.bool_]  # whether it has only zeros and ones

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Moments":
        rows = values[:, -1] if values.ndim == 3 else values  # windows overlap, so one row stands for each
        binary = ((rows == 0) | (rows == 1)).all(axis=0)
        return cls(len(rows), rows.mean(axis=0, dtype=np.float64), rows.var(axis=0, dtype=np.float64), binary)


def pooled_scale(parts: Sequence[Moments]) -> Scale:
    """A column of zeros and ones stays as it is, since a rare category would become a huge value."""
    counts = [part.count for part in parts]
    mean = np.average([part.mean for part in parts], axis=0, weights=counts)
    std = np.sqrt(np.average([part.variance + (part.mean - mean) ** 2 for part in parts], axis=0, weights=counts))
    binary = np.all([part.binary for part in parts], axis=0)
    constant = std <= 1e-7 * np.abs(mean)
    # Rounded to the data's own precision, so that no machine's order of summing shows in a run.
    mean, std = np.where(binary, 0, mean).astype(np.float32), np.where(binary | constant, 1, std).astype(np.float32)
    return Scale(tuple(mean.tolist()), tuple(std.tolist()))


def standardised(dataset: Dataset, data: Data) -> Dataset:
    """Where the coordinator has no tables to take a scale from, a device takes it from its own, and tells no one."""
    inputs, targets = data.input_scale, data.target_scale
    if data.encoding and inputs is None:
        inputs = pooled_scale([Moments.of(dataset.train.named_inputs[""])])
        if data.task == "regression" and targets is None:
            targets = pooled_scale([Moments.of(dataset.train.labels)])

    def scaled(examples: Examples) -> Examples:
        x = inputs.applied(examples.named_inputs[""]) if inputs else examples.inputs
        return Examples(x, targets.applied(examples.labels) if targets else examples.labels, targets)

    return dataset.changed(scaled) if inputs or targets else dataset


def undo_scaling(module: Any, data: Data) -> None:
    """Makes a trained torch module take features and give targets in their own units. Its weights stay as they are."""
    if data.input_scale:
        module.register_forward_pre_hook(functools.partial(_scale_inputs, data.input_scale, data.shape))
    if data.target_scale:
        module.register_forward_hook(functools.partial(_restore_targets, data.target_scale))


def _scale_inputs(scale: Scale, shape: Shape, _module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    rows = arguments[0].reshape(-1, len(scale.mean))
    rows = rows if rows.is_floating_point() else rows.float()
    return ((rows - rows.new_tensor(scale.mean)) / rows.new_tensor(scale.std)).reshape(-1, *shape), *arguments[1:]


def _restore_targets(scale: Scale, _module: Any, _arguments: object, outputs: Any) -> Any:
    scores = outputs["logits"] if isinstance(outputs, dict) else getattr(outputs, "logits", outputs)
    return scores * scores.new_tensor(scale.std) + scores.new_tensor(scale.mean)
