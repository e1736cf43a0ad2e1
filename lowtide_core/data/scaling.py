"""Standardises a table's features and a regression's targets, so that any unit trains at the same learning rate."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.datasets import Dataset
from lowtide_core.data.examples import Examples, Inputs, Scale, Shape
from lowtide_core.data.settings import Data

_OFFSET = 1 << 10  # values this many times their spread leave single precision only four digits for the spread


@dataclass(frozen=True, eq=False)
class _Rounded(Dataset):
    """A data set that also keeps its inputs and labels as they were read, until they are standardised."""

    pairs: Sequence[tuple[Inputs, NDArray[Any]]] = ()


def is_offset(values: NDArray[Any]) -> bool:
    """Whether some column varies so little for its size that single precision would blur it."""
    if values.dtype != np.float64 or not values.size:
        return False
    rows = values.reshape(-1, values.shape[-1])
    low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
    far = rows[:, np.abs(high) > _OFFSET * (high - low)]
    return not np.array_equal(far, far.astype(np.float32), equal_nan=True)


def keeping_precision(dataset: Dataset, pairs: Sequence[tuple[Inputs, NDArray[Any]]]) -> Dataset:
    """`pairs` are the inputs and labels of each split, from which the data set was made."""
    blurred = [array for pair in pairs for array in pair if not isinstance(array, dict) and is_offset(array)]
    if not blurred:
        return dataset
    digest = hashlib.sha256(dataset.sha256.encode())
    for array in blurred:
        digest.update(np.ascontiguousarray(array).data)
    return replace(_Rounded(**vars(dataset)), sha256=digest.hexdigest(), pairs=pairs)


def unrounded(dataset: Dataset) -> Dataset:
    """With its features and targets in double precision, where it has kept them so."""
    if not isinstance(dataset, _Rounded):
        return dataset
    is_regression = dataset.info.task == "regression"
    splits = zip(dataset.pairs, filter(None, (dataset.train, dataset.test)), strict=True)
    train, *test = (Examples(x, y if is_regression else split.labels) for (x, y), split in splits)
    fields = {name: value for name, value in vars(dataset).items() if name != "pairs"}
    return replace(Dataset(**fields), train=train, test=test[0] if test else None)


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
    constant = std <= 1e-13 * np.abs(mean)
    # Rounded, so that no machine's order of summing shows in a run.
    mean, std = np.where(binary, 0, mean), np.where(binary | constant, 1, std).astype(np.float32)
    step = np.exp2(np.floor(np.log2(std, dtype=np.float64))) / _OFFSET
    mean = np.where(np.abs(mean) / _OFFSET > std, np.round(mean / step) * step, mean.astype(np.float32))
    return Scale(tuple(mean.tolist()), tuple(std.tolist()))


def standardised(dataset: Dataset, data: Data) -> Dataset:
    """Where the coordinator has no tables to take a scale from, a device takes it from its own, and tells no one."""
    inputs, targets = data.input_scale, data.target_scale
    if not (inputs or targets or data.encoding):
        return dataset
    dataset = unrounded(dataset)
    if data.encoding and inputs is None:
        inputs = pooled_scale([Moments.of(dataset.train.named_inputs[""])])
        if data.task == "regression" and targets is None:
            targets = pooled_scale([Moments.of(dataset.train.labels)])

    def scaled(examples: Examples) -> Examples:
        x = _applied(inputs, examples.named_inputs[""]) if inputs else examples.inputs
        y = _applied(targets, examples.labels) if targets else examples.labels
        return Examples(x, y.astype(np.float32) if y.dtype == np.float64 else y, targets)

    return dataset.changed(scaled)


def _applied(scale: Scale, values: NDArray[Any]) -> NDArray[np.float32]:
    """Where single precision holds neither the values nor their mean, that is taken off first."""
    if values.shape[-1] != len(scale.mean) or (values.dtype != np.float64 and not _needs_doubles(scale)):
        return scale.applied(values)
    return Scale((0.0,) * len(scale.mean), scale.std).applied(values - np.array(scale.mean))


def _needs_doubles(scale: Scale) -> bool:
    return any(abs(mean) > _OFFSET * std for mean, std in zip(scale.mean, scale.std, strict=True))


def undo_scaling(module: Any, data: Data, dtype: Any) -> None:
    """Makes a trained torch module take features and give targets in their own units. Its weights stay as they are.

    `dtype` is that in which it takes floats.
    """
    if data.input_scale:
        module.register_forward_pre_hook(functools.partial(_scale_inputs, data.input_scale, data.shape, dtype))
    if data.target_scale:
        module.register_forward_hook(functools.partial(_restore_targets, data.target_scale))


def _scale_inputs(scale: Scale, shape: Shape, dtype: Any, _module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    rows = _widened(arguments[0].reshape(-1, len(scale.mean)), scale)
    scaled = (rows - rows.new_tensor(scale.mean)) / rows.new_tensor(scale.std)
    return scaled.reshape(-1, *shape).to(dtype), *arguments[1:]


def _restore_targets(scale: Scale, _module: Any, _arguments: object, outputs: Any) -> Any:
    scores = _widened(outputs["logits"] if isinstance(outputs, dict) else getattr(outputs, "logits", outputs), scale)
    return scores * scores.new_tensor(scale.std) + scores.new_tensor(scale.mean)


def _widened(tensor: Any, scale: Scale) -> Any:
    """Raw values overflow half precision."""
    return tensor.double() if _needs_doubles(scale) or tensor.element_size() == 8 else tensor.float()
