"""The queue on disk: a folder for each submitted run, under the testbed's `queue`.

Nothing here takes a lock, and a kill leaves nothing half done. A run enters by the renaming of its whole folder. After
that only `serve` writes its state, and others ask for its cancellation with an empty file.
"""

import contextlib
import dataclasses
import json
import os
import sqlite3
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from lowtide.testbed.folder import Testbed
from lowtide_coordinator.storage.record import DATABASE, Record
from lowtide_core.errors import Refused, require
from lowtide_core.files import write_atomically
from lowtide_core.limits import MAX_TEXT
from lowtide_core.locks import is_locked
from lowtide_core.protocol import records

FORMAT = 1
SERVE_LOCK = "serve.lock"
INCOMING = ".incoming-"  # begins the name of a folder that a submitter is filling
CANCELLED = "`lowtide cancel` ended it"

Status: TypeAlias = Literal["queued", "running", "finished", "cancelled", "failed"]

_REQUEST, _STATE, _CANCEL = "request.json", "state.json", "cancel"


@dataclass(frozen=True)
class Request:
    """What was submitted. It never changes. Times are seconds since 1970."""

    name: str
    owner: str
    submitted: float
    out: str
    rounds: int
    tags: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    size: int | None = None  # of its fleet. None: every device that matches when it starts
    consents: tuple[str, ...] = ()  # that it needs of its devices: see Fleet
    alone: bool = False  # it reads the server's meter, which cannot tell two runs apart
    start_by: float | None = None  # it waits for the cleanest start up to then
    expected_s: float = 0.0
    directory: str = ""  # in which it was submitted
    tensorboard: bool = False
    format: int = FORMAT


@dataclass(frozen=True)
class State:
    """What has become of a request."""

    status: Status = "queued"
    devices: tuple[str, ...] = ()  # in the order of their indices, once it has started
    waits_for: str = ""
    cause: str = ""  # why it ended. While it is running: why it has failed, and is closing its ledger
    beside: tuple[str, ...] = ()  # the runs that went on at the same time
    start_at: float | None = None  # the cleanest start
    started: float | None = None
    ended: float | None = None


@dataclass(frozen=True)
class Job:
    """A submitted run's folder in the queue."""

    path: Path
    request: Request
    state: State

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            request = json.loads((path / _REQUEST).read_bytes())
            require(request["format"] <= FORMAT, "it was submitted by a newer Lowtide")
            state = json.loads((path / _STATE).read_bytes()) if (path / _STATE).exists() else {}
            return cls(path, records.structure(request, Request), records.structure(state, State))
        except (OSError, ValueError, LookupError, TypeError) as error:  # it must not hold up the others
            return cls(path, Request("", "", 0.0, "", 0), State("failed", cause=f"{path} cannot be read: {error}"))

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def out(self) -> Path:
        return Path(self.request.out)

    @property
    def log(self) -> Path:
        return self.path / "log"

    @property
    def lock(self) -> Path:
        """The run's process holds it."""
        return self.path / "process.lock"

    @property
    def has_ended(self) -> bool:
        return self.state.status not in ("queued", "running")

    @property
    def has_begun(self) -> bool:
        """Whether its folder holds a record, and so may have a ledger."""
        return self.state.started is not None and (self.out / DATABASE).exists()

    @property
    def is_cancelled(self) -> bool:
        return (self.path / _CANCEL).exists()

    def cancel(self) -> None:
        try:
            if not self.is_cancelled:
                (self.path / _CANCEL).touch()
        except OSError as error:
            raise Refused(f"{self.path} cannot be written to: {error.strerror}. Ask the testbed's owner.") from error

    def updated(self, **changes: Any) -> Self:
        if (state := replace(self.state, **changes)) != self.state:
            state = replace(state, cause=state.cause[:MAX_TEXT], waits_for=state.waits_for[:MAX_TEXT])
            _write_record(self.path / _STATE, state)
        return replace(self, state=state)


@dataclass(frozen=True)
class QueuedRun:
    """One line of `lowtide queue`. Times are seconds since 1970."""

    id: str
    name: str
    owner: str
    status: Status
    devices: tuple[str, ...]  # none until it starts
    round: int  # how many are committed
    rounds: int
    waits_for: str
    cause: str  # why it ended
    folder: str
    submitted: float
    started: float | None
    ended: float | None
    start_at: float | None  # the cleanest start, if it waits for that


def queue_folder(testbed: Testbed) -> Path:
    return testbed.path.resolve() / "queue"


def make_queue_folder(testbed: Testbed) -> Path:
    """It is its owner's alone, until they give a group access."""
    try:
        (folder := queue_folder(testbed)).mkdir(exist_ok=True, mode=0o700)
    except OSError as error:
        raise Refused(f"{error.filename} cannot be made: {error.strerror}. Ask the testbed's owner.") from error
    require(os.access(folder, os.R_OK | os.W_OK), f"You may not write to {folder}. Ask the testbed's owner for access.")
    return folder


def is_served(testbed: Testbed) -> bool:
    return is_locked(queue_folder(testbed) / SERVE_LOCK)


def read_jobs(testbed: Testbed, skip: Collection[str] = ()) -> list[Job]:
    """In the order of their submission."""
    folder = queue_folder(testbed)
    try:
        names = [entry.name for entry in os.scandir(folder)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Refused(f"{folder} cannot be read: {error.strerror}. Ask the testbed's owner for access.") from error
    return [Job.read(folder / name) for name in sorted(filter(str.isdecimal, names), key=int) if name not in skip]


def find_job(testbed: Testbed, id: str) -> Job:
    found = [job for job in read_jobs(testbed) if job.id == id]
    require(found, f"The queue has no run {id!r}. `lowtide queue` lists them.")
    return found[0]


def read_queue(testbed: Testbed) -> list[QueuedRun]:
    """Every submitted run, oldest first. It only reads, and works whether or not `serve` is running."""
    served = is_served(testbed)
    return [describe(job, served=served) for job in read_jobs(testbed)]


def describe(job: Job, *, served: bool) -> QueuedRun:
    request, state = job.request, job.state
    round, waits_for = request.rounds * (state.status == "finished"), state.waits_for
    if job.has_begun:
        with contextlib.suppress(Refused, sqlite3.OperationalError), Record.open(job.out) as record:
            progress = record.progress()
            round, waits_for = progress.round, progress.waiting
    if job.has_ended:
        waits_for = ""
    elif job.is_cancelled and state.status == "queued":
        state, waits_for = replace(state, status="cancelled"), ""
    elif not served:
        waits_for = "`lowtide serve`, which is not running" + ", to cancel it" * job.is_cancelled
    elif job.is_cancelled or state.cause:
        waits_for = "its devices' last ledger rows"
    what = job.id, request.name, request.owner, state.status, state.devices, round, request.rounds
    times = request.submitted, state.started, state.ended, state.start_at
    return QueuedRun(*what, waits_for, state.cause, request.out, *times)


def write_request(folder: Path, request: Request) -> None:
    _write_record(folder / _REQUEST, request)


def _write_record(path: Path, record: Request | State) -> None:
    write_atomically(path, json.dumps(dataclasses.asdict(record), indent=2).encode(), durable=True)
