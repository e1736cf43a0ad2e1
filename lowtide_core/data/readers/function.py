"""A user's function that returns a data set."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import numpy as np

from lowtide_core.data.datasets import Dataset
from lowtide_core.data.examples import Task
from lowtide_core.data.readers.arrays import Pair, from_mapping, from_pairs
from lowtide_core.errors import Refused, refusing_failure
from lowtide_core.processes.watchdog import watched


def takes(function: Callable[..., object], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def call(function: Callable[..., object], origin: str, task: Task | None, **offered: int | None) -> Dataset:
    """Of what is offered, the function is given what it names among its parameters."""
    with refusing_failure(f"The data set {origin} could not be loaded"), watched("The data set", loading=True):
        returned = function(**{k: value for k, value in offered.items() if value is not None and takes(function, k)})
        if isinstance(returned, Mapping):
            return from_mapping(returned, origin, task)
        for splits in ([returned], returned if _is_pair(returned) else []):
            if splits and all(map(_holds_examples, splits)):
                return from_pairs([_arrays(split) for split in splits], origin, task)
    raise Refused(
        f"The data set {origin} must return (x, y), ((x_train, y_train), (x_test, y_test)), "
        "a dictionary of those arrays, or one or two torch Datasets."
    )


def _is_pair(value: object) -> TypeGuard[tuple[Any, Any]]:
    return isinstance(value, tuple) and len(value) == 2


def _is_indexed(value: object) -> bool:
    """Whether it gives an input and a label for each index, as a torch Dataset does."""
    return any(kind.__name__ == "Dataset" for kind in type(value).__mro__) and hasattr(value, "__len__")


def _holds_examples(value: object) -> bool:
    return _is_indexed(value) or (_is_pair(value) and not any(_is_pair(part) or _is_indexed(part) for part in value))


def _arrays(split: Any) -> Pair:
    if _is_pair(split):
        return split
    examples = [split[index] for index in range(len(split))]
    return np.stack([np.asarray(x) for x, _ in examples]), np.stack([np.asarray(y) for _, y in examples])
