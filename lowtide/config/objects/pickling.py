"""Pickles a user's object whole, with the code of their own that it uses."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from lowtide.config.objects.fingerprint import Fingerprint
from lowtide_core.plugins.files import is_reserved

_CACHED = type(functools.cache(len))


def pickle_to(path: Path, value: object) -> bytes:
    """Returns the object's fingerprint."""

    def dump() -> bytes:
        with path.open("wb") as file:
            (pickler := _Pickler(file)).dump(value)
        return Fingerprint(pickler).of(value)

    with contextlib.suppress(Exception), _own_modules_by_value():
        return dump()
    return dump()  # such a module holds something that cannot be pickled, so each process imports it instead


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is _CACHED and self.reducer_override(value.__wrapped__) is not NotImplemented:
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            # With its tracking id, loading it would not make a copy, but overwrite the class that the user holds.
            make, (*arguments, _, extra), *rest = reduced
            return make, (*arguments, None, extra), *rest
        return reduced


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


@contextlib.contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """A module that is not installed is missing on a cluster, and may be edited between two runs."""
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [module for name, module in list(sys.modules.items()) if name not in registered and _is_own(name, module)]
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _is_own(name: str, module: object) -> bool:
    if type(module) is not ModuleType or module.__name__ != name or is_reserved(name.partition(".")[0]):
        return False
    file = vars(module).get("__file__") or ""
    return file.endswith(".py") and "site-packages" not in file and "dist-packages" not in file
