"""A user's function that returns a data set."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

from lowtide_core import seeds
from lowtide_core.data.datasets import Dataset
from lowtide_core.data.readers.arrays import from_mapping, from_pairs
from lowtide_core.data.readers.huggingface import from_splits, is_split
from lowtide_core.data.readers.indexed import from_indexed, is_indexed, seeded
from lowtide_core.data.readers.listing import TEST_NAMES
from lowtide_core.data.readers.text import are_texts, from_texts
from lowtide_core.data.settings import Data
from lowtide_core.data.tables.encoding import from_frames
from lowtide_core.errors import Refused, refusing_failure
from lowtide_core.processes.watchdog import watched


def takes(function: Callable[..., object], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def call(function: Callable[..., object], origin: str, data: Data, stage: int, device: int | None) -> Dataset:
    """The function is given `stage` and `device` if it names them.

    It draws under no seed of the run's, so that runs are compared on the same examples.
    """
    offered = {name: value for name, value in (("stage", stage), ("device", device)) if value is not None}
    given = {name: value for name, value in offered.items() if takes(function, name)}
    with (
        refusing_failure(f"The data set {origin} could not be loaded"),
        watched("The data set", loading=True),
        seeded(seeds.derive(0, "data set", given.get("stage", 0), given.get("device", 0))),
    ):
        returned = function(**given)
        if isinstance(returned, Mapping):
            if "train" not in returned:
                return from_mapping(returned, origin, data.task)
            returned = tuple(returned[name] for name in ("train", *TEST_NAMES) if name in returned)[:2]
        splits: Any
        for splits in ([returned], returned if isinstance(returned, tuple | list) and len(returned) <= 2 else []):
            if splits and all(map(is_split, splits)):
                return from_splits(splits, data, origin)
            if splits and all(map(are_texts, splits)):
                return from_texts([(list(texts), None) for texts in splits], data, origin)
            if splits and all(_is_pair(split) and are_texts(split[0]) for split in splits):
                return from_texts([(list(texts), labels) for texts, labels in splits], data, origin)
            if splits and all(map(is_indexed, splits)):
                return from_indexed(splits, origin, data.task)
            if splits and all(map(_is_frame, splits)) and (len(splits) == 1 or _have_same_columns(*splits)):
                return from_frames(splits, data, origin)
            if splits and all(map(_holds_arrays, splits)):
                return from_pairs(splits, origin, data.task)
    raise Refused(
        f"The data set {origin} must return (x, y), ((x_train, y_train), (x_test, y_test)), "
        "a dictionary of those arrays, or one or two torch Datasets or DataFrames."
    )


def _is_pair(value: object) -> TypeGuard[tuple[Any, Any]]:
    return isinstance(value, tuple) and len(value) == 2


def _holds_arrays(value: object) -> bool:
    return _is_pair(value) and not any(_is_pair(part) or is_indexed(part) for part in value)


def _is_frame(value: object) -> bool:
    return hasattr(value, "to_csv") and hasattr(value, "columns")


def _have_same_columns(train: Any, test: Any) -> bool:
    return set(train.columns) == set(test.columns)
