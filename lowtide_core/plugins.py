"""Finds a strategy, model, mode or the like by name: ours, an installed package's, or in a user's file."""

import copy
import functools
import hashlib
import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar, cast

from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.processes.watchdog import watched

T = TypeVar("T")

_USERS = "_lowtide_user_"  # begins the module name of each user's file
_HELPERS = ("_", "base", "interface", "support")


def is_file_reference(name: str) -> bool:
    """Whether `name` has the form `path/to/file.py:attribute` or `path/to/file.py`."""
    return name.endswith(".py") or name.rpartition(":")[0].endswith(".py")


def is_users_module(name: str) -> bool:
    return name.startswith(_USERS)


def names_code(settings: object) -> bool:
    """Whether any text in a table of settings names a Python file, or what an installed package adds to Lowtide."""
    from importlib.metadata import entry_points  # slow to import

    def texts(value: object) -> list[str]:
        if isinstance(value, dict | list | tuple):
            return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts(item)]
        return [value] if isinstance(value, str) else []

    installed = entry_points()
    added = {entry.name for g in installed.groups if g.startswith("lowtide.") for entry in installed.select(group=g)}
    return any(re.search(r"\.py($|[:,])", text) or text.partition(":")[0] in added for text in texts(settings))


def call_with(function: Callable[..., T], arguments: Mapping[str, Any], key: str, *first: object) -> T:
    """Calls users' code with the table of settings at `key`, after any `first` arguments."""
    check_arguments(function, arguments, key, *first)
    return function(*first, **copy.deepcopy(dict(arguments)))


def check_arguments(function: Callable[..., object], arguments: Mapping[str, Any], key: str, *first: object) -> None:
    name, signature = getattr(function, "__name__", "it"), inspect.signature(function)
    try:
        signature.bind(*first, **arguments)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[len(first) :]) or "no arguments"
        raise Refused(f"{key} does not fit {name}: {error}. It takes {known}.") from None


def split_reference(name: str) -> tuple[Path, str]:
    path, _, attribute = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    return Path(path), attribute


@dataclass(frozen=True)
class Registry(Generic[T]):
    """One implementation a file: `package.ca_fcs` provides `attribute` under the name "ca-fcs".

    `base`, `interface`, `support` and names that start with an underscore are helpers. Nothing is imported until
    asked for.
    """

    kind: str
    package: str
    attribute: str
    entry_points: str | None = None

    def built_in(self) -> tuple[str, ...]:
        return _module_names(self.package) if self.package else ()

    def load_built_in(self, name: str) -> T:
        """The only look-up that is safe for a name that came over the network."""
        if name not in self.built_in():
            raise Refused(f"There is no {self.kind} '{name}'. {suggestion(name, self.built_in())}")
        module = importlib.import_module(f"{self.package}.{name.replace('-', '_')}")
        return cast(T, getattr(module, self.attribute))

    def load(self, name: str) -> T:
        if name in self.built_in() or self.entry_points is None:
            return self.load_built_in(name)
        if is_file_reference(name):
            return self._from_file(name, _read(name), afresh=False)
        from importlib.metadata import entry_points  # slow to import, and rarely needed

        for entry in entry_points(group=self.entry_points, name=name):
            return cast(T, entry.load())
        return self.load_built_in(name)

    def reloader(self, name: str) -> Callable[[], T]:
        """Each call of the result runs a user's file anew, as it is now, so that its globals start from scratch."""
        if is_file_reference(name):
            return functools.partial(self._from_file, name, _read(name), afresh=True)
        return functools.partial(self.load, name)

    def _from_file(self, name: str, source: bytes, *, afresh: bool) -> T:
        path, attribute = split_reference(name)
        attribute = attribute or self.attribute
        module = _run_file(path.resolve(), source, afresh=afresh)
        require(hasattr(module, attribute), f"{path} defines no '{attribute}'. Write it as FILE.py:NAME.")
        return cast(T, getattr(module, attribute))


@functools.cache
def _module_names(package: str) -> tuple[str, ...]:
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return tuple(sorted(m.name.replace("_", "-") for m in found if not m.name.startswith(_HELPERS)))


def forget_files() -> None:
    """Users' files run anew when they are next loaded."""
    for name in [name for name in sys.modules if is_users_module(name)]:
        del sys.modules[name]


def _read(name: str) -> bytes:
    path = split_reference(name)[0].resolve()
    require(path.is_file(), f"There is no file {path}.")
    return path.read_bytes()


def _run_file(path: Path, source: bytes, *, afresh: bool) -> ModuleType:
    """Imports by path under a private name, so that a user's `broker.py` cannot shadow ours."""
    name = _USERS + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if afresh or name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            with watched(f"The file {path.name}", loading=True):
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise Refused(f"{path} could not be loaded: {type(error).__name__}: {error}") from error
    return sys.modules[name]
