"""Turns settings that hold Python objects into plain ones, by storing each object and naming it by a reference."""

import contextlib
import copy
import functools
import hashlib
import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from lowtide.config.objects.pickling import pickle_to
from lowtide.results import Result
from lowtide_coordinator.config.experiment import Experiment
from lowtide_core.errors import Refused, refusing_failure, require, suggestion
from lowtide_core.file_ref import file_refs
from lowtide_core.learning.algorithms.base import Algorithm
from lowtide_core.learning.workloads.interface import Workload
from lowtide_core.plugins.objects import DIGEST_LENGTH, object_folder
from lowtide_core.settings import keys_of

_DATA, _STAGES, _START = "data.dataset", "data.stages", "model.start_from"
_TYPES, _REFS = dict(keys_of(Experiment)), file_refs(Experiment)
_PLAIN = (str, os.PathLike, int, float, date, np.generic, type(None))


class ObjectStore:
    """Holds the objects of one call. They are deleted when it is closed."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._stack.close()

    def settings(self, settings: Mapping[str, object]) -> dict[str, Any]:
        """Flattens them to dotted keys, and replaces each object with a reference."""
        given = dict(flattened(settings))
        for table in ("workload", "algorithm"):
            if isinstance(given.get(f"{table}.name"), Workload | Algorithm):
                has_arguments = any(key.startswith(f"{table}.args") for key in given)
                require(not has_arguments, f"{table}.args are for a class, and {table}.name is an instance already.")
        return {key: self.value(key, value) for key, value in given.items()}

    def variations(self, vary: Mapping[str, object]) -> dict[str, Any]:
        """Each value is stored as it is asked for. What is not a list of values is left for the grid to refuse."""
        return {
            key: map(functools.partial(self.value, key), values) if _is_list(values) else values
            for key, values in flattened(vary)
        }

    def value(self, key: str, value: object) -> Any:
        if isinstance(value, _PLAIN):
            return os.fspath(value) if isinstance(value, os.PathLike) else value
        if key == _START:
            if isinstance(value, Result):
                return str(value.folder)
            return self._store(key, value.state_dict() if hasattr(value, "state_dict") else value, "weights")
        require(key != "data" or isinstance(value, Mapping), "data is a table of keys. Give the data as data.dataset.")
        if key == _DATA:
            return self._store_data(key, value)
        if isinstance(value, list | tuple | range):
            return [self.value(_DATA if key == _STAGES else key, item) for item in value]
        if isinstance(value, Mapping):
            return {name: self.value(f"{key}.{name}", item) for name, item in value.items()}
        if key in _REFS and _REFS[key].takes_code:
            return self._store(key, _as_loaded(key, value), _name_of(value))
        require(
            not re.search(r"args\.", key),
            f"{key} is a {type(value).__name__}, but arguments are sent to devices, so they are only numbers, text, "
            "lists and dicts. Give an instance that holds it, or use it in the code directly.",
        )
        if key == "training.optimizer" and isinstance(value, type) and value.__module__.startswith("torch.optim."):
            return value.__name__.lower()
        if callable(value):
            hint = suggestion(key, [_DATA, *(name for name, ref in _REFS.items() if ref.takes_code)])
            raise Refused(f"{key} is {_name_of(value)}, but that key takes no Python object. {hint}")
        return value.tolist() if isinstance(value, np.ndarray) else value  # the key's type then judges it

    @functools.cached_property
    def _folder(self) -> Path:
        return self._stack.enter_context(object_folder())

    def _store_data(self, key: str, value: Any) -> str:
        if _is_a(value, "DataFrame"):
            table = value.reset_index(drop=not any(value.index.names))
            text = table.to_csv(index=False).encode()
            (self._folder / f"{(reference := _reference('DataFrame', text))}.csv").write_bytes(text)
            return reference
        if callable(value):
            return self._store(key, value, _name_of(value))
        parts = value if isinstance(value, tuple | list) else [value]
        name = next((type(part).__name__ for part in parts if _is_a(part, "Dataset")), "arrays")
        return self._store(key, _Returns(_as_tuples(value)), name)

    def _store(self, key: str, value: object, name: str) -> str:
        cure = "Make whatever cannot be pickled, such as a lock or an open file, inside the code that uses it."
        with refusing_failure(f"{key} cannot be sent to the run's processes", cure):
            path = self._folder / ".partial"
            reference = _reference(name, pickle_to(path, value))
        path.replace(path.with_name(f"{reference}.pickle"))
        return reference


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        require(isinstance(name, str), f'A setting\'s key is text, such as "training.epochs", unlike {name!r}.')
        if isinstance(value, Mapping) and is_dataclass(_TYPES.get(prefix + name)):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


@dataclass(frozen=True)
class _Returns:
    """Stands for a function that gives this value."""

    value: object

    def __call__(self) -> object:
        return self.value


@dataclass(frozen=True)
class _AsClass:
    """Is unpickled as a class whose every instance is a copy of this one."""

    instance: object

    def __reduce__(self) -> tuple[object, ...]:
        return _class_of, (self.instance,)


def _class_of(instance: object) -> type:
    kind = type(instance)
    members = {"__new__": lambda _: copy.deepcopy(instance), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def _as_loaded(key: str, value: object) -> object:
    """What the setting's file would have defined: a builder for a module, and a class for an instance."""
    if key == "model.name" and _is_a(value, "Module"):
        builder = _Returns(value)
        vars(builder)["__module__"] = "__main__"  # whose globals are watched for state that outlasts a training
        return builder
    if key == "model.name" and callable(value):
        first = next(iter(inspect.signature(value).parameters.values()), None)
        if first and first.default is not first.empty and "shape" not in first.name:  # as in Net(hidden=32, layers=2)
            return functools.partial(value, **{first.name: first.default})
    return _AsClass(value) if isinstance(value, Workload | Algorithm) else value


def _as_tuples(value: object, depth: int = 2) -> object:
    """A pair of splits, or of arrays, may have been written as a list."""
    if isinstance(value, list | tuple) and len(value) == 2 and depth and not np.isscalar(value[0]):
        return tuple(_as_tuples(part, depth - 1) for part in value)
    return value


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _is_a(value: object, kind: str) -> bool:
    """By name, so that neither torch nor pandas is imported."""
    return any(base.__name__ == kind for base in type(value).__mro__)


def _name_of(value: object) -> str:
    value = value.func if isinstance(value, functools.partial) else value
    return str(getattr(value, "__name__", type(value).__name__))


def _reference(name: str, content: bytes) -> str:
    word = re.sub(r"\W+", "", name, flags=re.ASCII)[:60] or "object"
    return f"{word}@{hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]}"
