"""A user's arrays, from an `.npz` file or a function, checked and made into a data set."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.datasets import Dataset, Examples
from lowtide_core.data.examples import Inputs, Task
from lowtide_core.data.readers.labels import guessed_task, labelled, read_labels
from lowtide_core.data.scaling import keeping_precision
from lowtide_core.errors import Refused, require

INPUT_WORDS = {"x", "inputs", "input", "images", "image", "imgs", "data", "features", "samples"}
LABEL_WORDS = {"y", "labels", "label", "targets", "target"}
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "validation")
_BESIDE_TOKENS = ("attention_mask", "token_type_ids")
_POSITIONAL = {"arr_0": "x", "arr_1": "y"}  # what np.savez(file, x, y) calls them

Pair = tuple[Any, Any]  # inputs and labels, as anything that numpy makes arrays of


def read_npz(path: Path, task: Task | None) -> Dataset:
    require(
        zipfile.is_zipfile(path),
        f"{path} is not a whole .npz file. Write it with numpy.savez, or save a table as .csv.",
    )
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return from_mapping(arrays, str(path), task)
    except Refused:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise Refused(
            f"{path} cannot be read ({error}). Its arrays must be numbers or text: Python objects are never unpickled."
        ) from error


def from_mapping(arrays: Mapping[str, Any], origin: str, task: Task | None) -> Dataset:
    """Validation arrays serve as the test set where there is no other."""
    keys: dict[tuple[str, str], list[str]] = {}
    for key in arrays:
        if role := _role(_POSITIONAL.get(key, key) if len(arrays) == 2 else key):
            keys.setdefault(role, []).append(key)
    splits = [s for s in ("train", "test", "validation") if (s, "inputs") in keys or (s, "labels") in keys][:2]
    pairs = []
    for split in splits or ["train"]:
        inputs, labels, others = (keys.get((split, kind), []) for kind in ("inputs", "labels", "other"))
        inputs = inputs + [key for key in others if not inputs or _input_name(key) in _BESIDE_TOKENS]
        require(
            inputs and labels,
            f"{origin} has the arrays {', '.join(arrays) or '(none)'}. "
            "It needs x and y, or x_train, y_train, x_test and y_test.",
        )
        named = {_input_name(key): key for key in inputs}
        are_distinct = len(named) == len(inputs) and not set(named) & {"", *INPUT_WORDS}
        for kind, found in (("labels", labels), ("inputs", [] if are_distinct else inputs)):
            both = " and ".join(map(repr, found[:2]))
            require(len(found) < 2, f"{origin} has both {both} as its {kind}. Keep one.")
        x = {name: arrays[key] for name, key in named.items()} if len(inputs) > 1 else arrays[inputs[0]]
        pairs.append((x, arrays[labels[0]]))
    return from_pairs(pairs, origin, task)


def from_pairs(pairs: Sequence[Pair], origin: str, task: Task | None = None) -> Dataset:
    """The training examples, then the test examples if there are any. Without a task, the labels suggest one."""
    inputs = [checked_inputs(x, origin) for x, _ in pairs]
    stored = [as_array(y) for _, y in pairs]
    task = task or guessed_task(stored, inputs[0])
    labels, classes, names = read_labels(stored, origin, task)
    train, *test = splits = [labelled(x, y, task) for x, y in zip(inputs, labels, strict=True)]
    for split in splits:
        for x in split.named_inputs.values():
            require(
                len(x) == len(split),
                f"{origin} has {len(x)} inputs for {len(split)} labels. The first axis counts examples.",
            )
    require_alike(train, splits[-1], origin)
    dataset = Dataset.of(train, test[0] if test else None, classes, names)
    if dataset.info.task == "regression":
        targets = (y.reshape(len(y), -1).astype(np.float64) for y in stored)
        dataset = keeping_precision(dataset, list(zip(inputs, targets, strict=True)))
    return replace(dataset, float_labels=stored[0].dtype.kind == "f" and stored[0].size == len(train))


def require_alike(train: Examples, test: Examples, origin: str) -> None:
    def described(examples: Examples) -> str:
        kinds = {name: "uint8" if x.dtype == np.uint8 else "numbers" for name, x in examples.named_inputs.items()}
        return ", ".join(sorted(f"{n} {kinds[n]} {x.shape[1:]}".strip() for n, x in examples.named_inputs.items()))

    require(
        described(train) == described(test),
        f"{origin} has training inputs of {described(train)}, but test inputs of {described(test)}. Save both alike.",
    )


def as_array(values: Any) -> NDArray[Any]:
    """Also of what NumPy cannot convert well by itself: a bfloat16 tensor, or a pandas column of text."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat16" in str(values.dtype) else values
    array = np.asarray(values)
    return np.array(array.tolist()) if array.dtype == object else array


def _role(key: str) -> tuple[str, str] | None:
    """The split and the kind that a key such as `x`, `X_train`, `trainImages` or `mmwave_data_test` names."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower()
    words = set(re.findall(r"train(?:ing)?|test(?:ing)?|[xy](?=train|test|val)|[a-z]+", spaced))
    kind = "labels" if words & LABEL_WORDS else "inputs" if words & INPUT_WORDS else "other"
    if words & {"names", "name"}:
        return None
    return next((split for word, split in _SPLITS.items() if word in words), "train"), kind


def _input_name(key: str) -> str:
    """`age` for `x_train_age`, `x/age` or `age_test`."""
    parts = [part for part in re.split(r"[_/. -]", key) if part.lower() not in _SPLITS]
    return "_".join(parts[parts[:1] in (["x"], ["X"]) :])


def checked_inputs(values: Any, origin: str) -> Inputs:
    """A dictionary's arrays keep their types. A lone array becomes float32, unless it has whole numbers."""
    if isinstance(values, Mapping):
        require(values and all(isinstance(k, str) and k for k in values), f"{origin} has inputs without a name.")
        return {name: _checked(as_array(array), f"{origin}, in '{name}',") for name, array in values.items()}
    inputs = as_array(values)
    if inputs.dtype.kind in "bf":
        with np.errstate(over="ignore"):
            inputs = inputs.astype(np.float32, copy=False)
    return _checked(inputs[:, None] if inputs.ndim == 1 else inputs, origin)


def _checked(inputs: NDArray[Any], origin: str) -> NDArray[Any]:
    require(inputs.dtype.kind in "buif", f"{origin} has inputs of type {inputs.dtype}. They must be real numbers.")
    require(inputs.ndim and inputs.size, f"{origin} has no examples in one of its arrays.")
    if inputs.dtype.kind == "f":
        finite = np.isfinite(inputs).all(axis=tuple(range(1, inputs.ndim)))
        require(finite.all(), f"{origin} has NaN or infinity in example {finite.argmin()}. Fill it in or leave it out.")
    return inputs.astype(inputs.dtype.newbyteorder("="), copy=False)
