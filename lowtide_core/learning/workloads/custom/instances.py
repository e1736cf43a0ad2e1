"""Loads a user's workload once in each process, and gives each call an instance of its own."""

import contextlib
import hashlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path

from lowtide_core import seeds
from lowtide_core.errors import Refused, require
from lowtide_core.learning import user_code
from lowtide_core.learning.settings import TaskConfig, WorkloadSettings
from lowtide_core.learning.workloads.custom.snapshot import Copy, Snapshot
from lowtide_core.learning.workloads.interface import Context, Workload
from lowtide_core.plugins import Registry, call_with, is_file_reference, split_reference
from lowtide_core.plugins.files import UserFile
from lowtide_core.plugins.objects import is_object_reference

_OWN: Registry[object] = Registry("workload", "", "WORKLOAD", "lowtide.workloads")


class Instances:
    """Makes instances as `__init__` leaves them. Hold `seeds.LOCK` while one is in use."""

    def __init__(self, settings: WorkloadSettings, seed: int) -> None:
        name = str(settings.name)
        self.settings, self._context = settings, Context(seed, 1)
        self._reload = _OWN.reloader(name)  # so a file that is edited during a run has no effect
        self.kind = self._load()
        source = _source_of(name, self.kind)
        arguments = json.dumps(settings.args, sort_keys=True, default=str).encode()
        digest = hashlib.sha256(source.replace(b"\r\n", b"\n") + arguments).hexdigest()
        self.name = f"{self.kind.__name__[:80]}-{digest[:10]}"  # as in CustomWork
        self._snapshot: Snapshot | None = None
        self.copies = True  # otherwise the file is run and the class is called for each instance

    def defines(self, method: str) -> bool:
        return getattr(self.kind, method) is not getattr(Workload, method)

    def label(self, method: str) -> str:
        """The method, with its file and line."""
        code = getattr(inspect.unwrap(getattr(self.kind, method)), "__code__", None)
        return f"{method} ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else method

    @contextlib.contextmanager
    def borrow(self, *, rebuild: bool = False) -> Iterator[Copy]:
        with seeds.LOCK:
            copy = self._copy() if self.copies and not rebuild else self._rebuilt()
            try:
                yield copy
            finally:
                vars(copy.value).clear()  # so that its memory is freed now, even if it is part of a cycle

    def _copy(self) -> Copy:
        if self._snapshot is not None:
            return self._snapshot.copy()
        built = self._build(self.kind)
        try:
            snapshot = Snapshot(built)
            copy, self._snapshot = snapshot.copy(), snapshot
        except Exception:  # a user's object may hold anything
            self.copies = False
            return Copy(built, [])
        vars(built).clear()
        return copy

    def _rebuilt(self) -> Copy:
        self._snapshot = None
        return Copy(self._build(self._load()), [])

    def _load(self) -> type[Workload]:
        with user_code.running("The workload's file", self._context, loading=True):
            kind = self._reload()
        if isinstance(kind, Workload):
            raise Refused(
                f"Give the workload as its class, {type(kind).__name__}, with its arguments in workload.args."
            )
        if not (isinstance(kind, type) and issubclass(kind, Workload)):
            raise Refused(f"The workload {self.settings.name} is not a subclass of lowtide.Workload.")
        user_code.refuse_misspelt_methods(kind, Workload)
        missing = " and ".join(sorted(kind.__abstractmethods__))
        require(not missing, f"The workload {kind.__name__} must define {missing}.")
        return kind

    def _build(self, kind: type[Workload]) -> Workload:
        with user_code.running("The workload's __init__", self._context, loading=True):
            return call_with(kind, self.settings.args, "workload.args")


def _source_of(name: str, kind: type) -> bytes:
    if is_object_reference(name):
        return name.encode()  # which holds a digest
    if is_file_reference(name):
        return b"".join(UserFile.read(split_reference(name)[0]).sources.values())
    try:
        return inspect.getsource(inspect.getmodule(kind) or kind).encode()
    except (OSError, TypeError):  # an installed package may come without it
        return kind.__module__.encode()


_loaded: dict[str, Instances] = {}


def instances_of(config: TaskConfig) -> Instances:
    with seeds.LOCK:
        key = repr((config.workload.name, config.workload.args, config.seed))
        return _loaded.get(key) or _loaded.setdefault(key, Instances(config.workload, config.seed))


def forget_instances() -> None:
    _loaded.clear()
