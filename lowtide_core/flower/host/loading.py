"""Loads half of an app as Flower's runtime does, seeds the generators that it draws from, and explains its errors."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.abc
import importlib.util
import random
import re
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .channel import FAILED, LONGEST_TEXT, Channel

RUN_ID = 1
_OLDEST = (1, 20)  # that has been checked


class Unusable(Exception):
    """The app cannot run this way. The message is for its user as it stands."""


def flower_version(setup: dict[str, Any]) -> str:
    if importlib.util.find_spec("flwr") is None:
        cure = " Install the app's packages in its .venv, or name another interpreter in flower.python."
        raise Unusable(f"Flower is not installed for {sys.executable}." + cure * (not setup["is_confined"]))
    import flwr

    version: str = flwr.__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise Unusable(f"{sys.executable} has Flower {version}, and Lowtide needs {_OLDEST[0]}.{_OLDEST[1]} or later.")
    return version


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For imports. Scanning their objects takes a quarter of their time, and makes a fork copy shared pages."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@functools.cache
@without_collections()
def import_deferred() -> None:
    """What torch's optimisers import at their first use, which would take each fork a second and 80 MB."""
    if "torch" in sys.modules:
        with contextlib.suppress(ImportError):  # it came with torch 2
            importlib.import_module("torch._dynamo")


@without_collections()
def load(reference: str, folder: str, kind: type) -> Any:
    """`reference` is MODULE:ATTRIBUTE, as in the app's pyproject.toml."""
    from flwr.common.logger import update_console_handler

    update_console_handler(colored=False)  # its output goes to a log
    module, _, attributes = reference.partition(":")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    found = importlib.import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    if not isinstance(found, kind):
        raise Unusable(f"{reference} is not a {kind.__name__}. Check [tool.flwr.app.components] in pyproject.toml.")
    return found


def act_as(node_id: int) -> None:
    """Later releases of Flower take a new message's sender from here."""
    with contextlib.suppress(ImportError):
        from flwr.supercore.task_identity import TaskIdentity

        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN_ID, node_id


def explain(error: BaseException, setup: dict[str, Any]) -> str:
    """In one line, with the app's own innermost line."""
    folder = setup["folder"]
    if isinstance(error, Unusable):
        return str(error)[:LONGEST_TEXT]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_apps_own(frame.filename, folder)]
    place = f", at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    text = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"[: LONGEST_TEXT - 400] + f"{place}."
    if isinstance(error, ModuleNotFoundError):
        text += f" Install the app's packages for {sys.executable}."
    elif isinstance(error, FileNotFoundError) and setup["is_confined"]:
        text += " A device is sent only the app's code: name other files in code.include, or give the device --data."
    elif isinstance(error, FileNotFoundError) and re.search(r"(^|')\.\.[/\\]", str(error)):
        text += " The app runs in a copy of its folder, so give a file outside that folder by its full path."
    return text.encode(errors="replace").decode()


def report_failure(channel: Channel, error: BaseException, setup: dict[str, Any], model: dict[str, bytes]) -> None:
    traceback.print_exc()
    with contextlib.suppress(OSError):
        channel.send({"kind": FAILED, "text": explain(error, setup), "names": list(model)}, list(model.values()))


def _is_apps_own(file: str, folder: str) -> bool:
    """Its environment may lie in its folder too."""
    return Path(file).is_relative_to(folder) and "site-packages" not in Path(file).relative_to(folder).parts


class _TorchSeeder(importlib.abc.MetaPathFinder):
    """Seeds torch as soon as it has been imported, so that a seed which the app then sets is the one that counts."""

    seed = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, specs), None)) is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                module.manual_seed(self.seed)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


_TORCH = _TorchSeeder()


def seed_generators(seed: int | None) -> None:
    """The global ones of Python, NumPy and torch. With None, they stay as the operating system seeded them."""
    if seed is None:
        return
    _TORCH.seed = seed % (1 << 63)
    random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(_TORCH.seed)
    elif _TORCH not in sys.meta_path:
        sys.meta_path.insert(0, _TORCH)
    with contextlib.suppress(ImportError):  # then Flower is missing too, which is said later
        import numpy as np

        np.random.seed([seed >> shift & 0xFFFFFFFF for shift in range(0, 128, 32)])
