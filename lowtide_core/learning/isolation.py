"""Gives users' code the process's random generators and thread pools, in a state that does not depend on the past."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from lowtide_core import seeds

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@contextlib.contextmanager
def isolating(seed: int) -> Iterator[None]:
    """Seeds `random`, `numpy.random` and torch, also if the code only now imports that. It never imports torch."""
    with seeds.seeding_globals(seed), limiting_threads(), contextlib.ExitStack() as stack:
        if "torch" in sys.modules:
            from lowtide_core.learning.backends.torch.model import exclusive_torch

            stack.enter_context(exclusive_torch(seed))
        else:
            sys.meta_path.insert(0, finder := _SeedingFinder(seed))
            stack.callback(sys.meta_path.remove, finder)
        yield


@contextlib.contextmanager
def limiting_threads() -> Iterator[None]:
    """BLAS and OpenMP get one thread, as torch does. With more, sums vary, and OpenMP hangs in a forked worker."""
    threads = os.environ.get("LOWTIDE_THREADS", "1")
    with _thread_pools(len(sys.modules)).limit(limits=int(threads)), contextlib.ExitStack() as restore:
        for name in _THREAD_VARIABLES:  # for the libraries that have yet to be loaded
            if name not in os.environ:
                os.environ[name] = threads
                restore.callback(os.environ.pop, name, None)
        yield


@functools.lru_cache(maxsize=1)
def _thread_pools(modules: int) -> Any:
    """Finding them is slow, and only an import can add one."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _SeedingFinder:
    """Seeds torch as soon as it has been imported."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = functools.partial(self._import, spec.loader)
        return spec

    def _import(self, loader: Any, torch: ModuleType) -> None:
        del loader.exec_module
        with seeds.seeding_globals(0):  # what the import draws must not change what the caller draws next
            loader.exec_module(torch)
        torch.manual_seed(self._seed)
