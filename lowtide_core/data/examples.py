"""Examples as a model is trained on them, their dimensions, and their form on the wire."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lowtide_core.errors import require
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.records import Malformed

IGNORED = -100  # a token label that counts in no loss or metric, as in torch

Shape: TypeAlias = tuple[int, ...]
Task: TypeAlias = Literal["classification", "regression", "tokens"]
Inputs: TypeAlias = NDArray[Any] | dict[str, NDArray[Any]]

_TASKS: dict[tuple[str, int], Task] = {
    ("int64", 1): "classification",
    ("float32", 2): "regression",
    ("int64", 2): "tokens",
}


@dataclass(frozen=True)
class Input:
    """One of a model's inputs, for one example. A lone array has no name."""

    name: str = ""
    shape: Shape = ()
    dtype: str = "float32"

    @property
    def wire_bytes(self) -> int:
        value_bytes = np.dtype(self.dtype).itemsize if self.name or self.dtype == "uint8" else 4
        return math.prod(self.shape) * value_bytes


@dataclass(frozen=True)
class Scale:
    """Each column's mean and standard deviation. A model sees (value - mean) / std."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        require(len(self.mean) == len(self.std) and min(self.std, default=0) > 0, "Each mean needs a std above 0.")

    def applied(self, values: NDArray[Any]) -> NDArray[np.float32]:
        require(
            values.shape[-1] == len(self.mean),
            f"The data has {values.shape[-1]} columns where the run's scaling has {len(self.mean)}.",
        )
        scaled: NDArray[np.float32] = np.subtract(values, np.array(self.mean, np.float32), dtype=np.float32)
        scaled /= np.array(self.std, np.float32)
        return scaled

    def undone(self, values: NDArray[Any]) -> NDArray[np.float64]:
        restored: NDArray[np.float64] = values * np.array(self.std) + np.array(self.mean)
        return restored


@dataclass(frozen=True)
class DatasetInfo:
    """A data set's dimensions."""

    shape: Shape  # of the first input
    classes: int  # the width of the model's output: classes, targets, or tokens
    training_examples: int
    inputs: tuple[Input, ...] = ()  # default: one image of bytes
    task: Task = "classification"
    label_shape: Shape = ()  # of one example's labels
    target_scale: Scale | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", self.inputs or (Input("", self.shape, "uint8"),))

    @property
    def example_bytes(self) -> int:
        """On the wire."""
        label_bytes = math.prod(self.label_shape) * (4 if self.task == "regression" else 8)
        return sum(each.wire_bytes for each in self.inputs) + label_bytes


@dataclass(frozen=True, eq=False)
class Examples:
    """Inputs with their labels. The first axis of every array counts examples.

    Labels are int64 (N,) for classification, float32 (N, K) for regression, and int64 (N, T) for tokens.
    """

    inputs: Inputs
    labels: NDArray[Any]
    # If the labels are standardised, it gives them and predictions in the user's unit.
    target_scale: Scale | None = None

    @classmethod
    def of_named(cls, inputs: Mapping[str, NDArray[Any]], labels: NDArray[Any]) -> "Examples":
        return Examples(inputs[""] if "" in inputs else dict(inputs), labels)

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        inputs = {}
        for name in parts[0].named_inputs:
            arrays = [part.named_inputs[name] for part in parts]
            if any(array.dtype.kind == "f" for array in arrays):
                arrays = [array / np.float32(255) if array.dtype == np.uint8 else array for array in arrays]
            inputs[name] = np.concatenate(arrays)
        joined = cls.of_named(inputs, np.concatenate([part.labels for part in parts]))
        return replace(joined, target_scale=parts[0].target_scale)

    @classmethod
    def from_wire(cls, arrays: Tensors, info: DatasetInfo, stage: int = 0) -> "Examples":
        """The reverse of `to_wire`. Raises Malformed unless they are examples that `info` describes."""
        labels = arrays.get(_key("labels", "", stage))
        if labels is None or not labels.ndim or not labels.size or _task_of(labels) != info.task:
            raise Malformed("the data has no inputs and labels")
        inputs = {
            each.name: _arrived(arrays.get(_key("inputs", each.name, stage)), each, len(labels)) for each in info.inputs
        }
        if info.task == "regression":
            sound = labels.shape[1] == info.classes and np.isfinite(labels).all()
        else:
            sound = ((labels >= 0) & (labels < info.classes) | (labels == IGNORED) & (info.task == "tokens")).all()
        if not sound or (info.label_shape and labels.shape[1:] != info.label_shape):
            raise Malformed("the data has labels that the model does not know")
        return cls(inputs.get("", inputs), labels.copy(), info.target_scale)

    def to_wire(self, stage: int = 0) -> Tensors:
        """For `pack_arrays`. Several stages' arrays can go in one message. Lazy examples are read first."""
        read = self.read()
        inputs = {_key("inputs", name, stage): a if name else _narrowed(a) for name, a in read.named_inputs.items()}
        return inputs | {_key("labels", "", stage): read.labels}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: NDArray[np.intp] | slice) -> "Examples":
        """A subset, which reads nothing."""
        inputs = self.inputs
        chosen = {name: array[rows] for name, array in inputs.items()} if isinstance(inputs, dict) else inputs[rows]
        return Examples(chosen, self.labels[rows], self.target_scale)

    def read(self) -> "Examples":
        """The same examples as arrays. Lazy ones run the user's code, so seed the global generators first."""
        return self

    def changed(self, change: Callable[["Examples"], "Examples"]) -> "Examples":
        """Lazy examples are changed when they are read."""
        return change(self)

    @property
    def named_inputs(self) -> dict[str, NDArray[Any]]:
        return self.inputs if isinstance(self.inputs, dict) else {"": self.inputs}

    def info(self, classes: int) -> DatasetInfo:
        inputs = tuple(Input(name, array.shape[1:], array.dtype.name) for name, array in self.named_inputs.items())
        task = _task_of(self.labels) or "classification"
        return DatasetInfo(inputs[0].shape, classes, len(self), inputs, task, self.labels.shape[1:], self.target_scale)


@dataclass(frozen=True, eq=False, kw_only=True)
class LazyExamples(Examples):
    """Examples that stay in their source until they are read. `inputs` has their shape and type, and no rows."""

    fetch: Callable[[NDArray[np.intp]], Examples]
    rows: NDArray[np.intp]  # in the source

    def __getitem__(self, rows: NDArray[np.intp] | slice) -> Self:
        return replace(self, labels=self.labels[rows], rows=self.rows[rows])

    def read(self) -> Examples:
        return self.fetch(self.rows)

    def changed(self, change: Callable[[Examples], Examples]) -> Self:
        known, fetch = change(Examples(self.inputs, self.labels, self.target_scale)), self.fetch
        return replace(self, **vars(known), fetch=lambda rows: change(fetch(rows)))


def input_scale(inputs: Inputs) -> float:
    """Their root mean square, with bytes counted from 0 to 1."""
    squares, count = 0.0, 0
    for array in inputs.values() if isinstance(inputs, dict) else [inputs]:
        values = array.ravel()
        full_scale = 255 if array.dtype == np.uint8 else 1
        squares += float(np.einsum("i,i", values, values, dtype=np.float64)) / full_scale**2
        count += values.size
    return math.sqrt(squares / count)


def _task_of(labels: NDArray[Any]) -> Task | None:
    return _TASKS.get((labels.dtype.name, labels.ndim))


def _key(kind: str, name: str, stage: int) -> str:
    return kind + (f"-{stage}" if stage else "") + (f"/{name}" if name else "")


def _narrowed(inputs: NDArray[Any]) -> NDArray[Any]:
    """A lone array of whole numbers takes four bytes a value where they fit, as floats do."""
    if inputs.dtype.kind not in "iu" or inputs.dtype == np.uint8:
        return inputs
    narrow = inputs.astype(np.int32)
    return narrow if np.array_equal(narrow, inputs) else inputs


def _arrived(array: NDArray[Any] | None, expected: Input, count: int) -> NDArray[Any]:
    # Devices may hold a lone array in different types, such as one's bytes and another's floats.
    types = (expected.dtype,) if expected.name else (expected.dtype, "uint8", "int32", "float32")
    if array is None or array.shape != (count, *expected.shape) or array.dtype.name not in types:
        raise Malformed("the data's inputs have the wrong shape or type")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise Malformed("the data's inputs are not finite")
    if array.dtype == np.int32 and not expected.name:
        return array.astype(np.float32 if expected.dtype in ("uint8", "float32") else expected.dtype)
    return array
