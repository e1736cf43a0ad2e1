"""What a testbed's runs and devices are doing. A running coordinator knows of its own; the others may be asked."""

import contextlib
import sqlite3
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lowtide.monitoring.collector import Discovery, discover
from lowtide.monitoring.store import DeviceHealth, Figure, open_store
from lowtide.service.queue import QueuedRun, is_served, read_queue
from lowtide.testbed.folder import Testbed
from lowtide.wording import status_sentence
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.storage.record import Record
from lowtide_coordinator.storage.status import run_status
from lowtide_core.errors import Refused
from lowtide_core.learning.backends.software import Software
from lowtide_core.protocol.health import REPORT_EVERY_S, Shared
from lowtide_core.protocol.topics import metered_device

_SILENT_S = 2.5 * REPORT_EVERY_S


@dataclass(frozen=True)
class DeviceStatus:
    """One device in `lowtide status`. Times are seconds since 1970."""

    name: str
    state: str
    trainings: int | None = None  # in the run under way
    note: str = ""
    run: str = ""  # that run's id in the queue
    last_seen: float | None = None
    next_wake: float | None = None
    shares: tuple[Shared, ...] = ()
    versions: Software | None = None
    health: dict[str, Figure] = field(default_factory=dict)  # by the names in Readings
    last_error: str = ""
    last_error_at: float | None = None


@dataclass(frozen=True)
class RunStatus:
    """How far a run has come."""

    folder: str
    state: str  # running, finished, stopped (it can be resumed), or cancelled or failed (it cannot)
    round: int  # how many are committed
    rounds: int
    cause: str = ""  # why it stopped, or whom it waits for
    id: str = ""  # in the queue


@dataclass(frozen=True)
class Status:
    """The output of `lowtide status`."""

    broker: str
    broker_problem: str  # empty if it let us in
    run: RunStatus | None  # the latest to start
    devices: list[DeviceStatus]
    runs: list[RunStatus]  # all that are running
    now: float


def read_status(testbed: Testbed, host: str | None = None, wait_s: float = 2.0, only: str | None = None) -> Status:
    """Asks the devices that are in no run, or `only` that one. `wait_s` is how long they have to answer."""
    runs = _Runs(testbed, read_queue(testbed))
    # To ask in mid-run would add to the devices' traffic, and wake the sleepers.
    idle = [name for name in testbed.devices() if runs.is_idle(name) and only in (None, name)]
    return _status(testbed, runs, discover(testbed, host, idle, wait_s), host)


def known_status(testbed: Testbed, queue: Sequence[QueuedRun]) -> Status:
    """From what has been heard already. It asks nobody."""
    return _status(testbed, _Runs(testbed, queue), None, None)


class _Runs:
    """The runs under way, and their records of their devices."""

    def __init__(self, testbed: Testbed, queue: Sequence[QueuedRun]) -> None:
        self.latest: RunStatus | None = None
        self.running: list[RunStatus] = []
        self.members: dict[str, tuple[RunStatus, DeviceRecord]] = {}
        self._served = is_served(testbed)
        under_way = [run for run in queue if run.status == "running"]
        self.reserved = {name: run.id for run in under_way if self._served for name in run.devices}
        started = sorted((run for run in queue if run.started is not None), key=lambda run: run.started or 0)
        ids = {Path(run.folder): run.id for run in started}
        folders = [Path(run.folder) for run in started if run.status == "running" or run is started[-1]]
        folders = list(dict.fromkeys(filter(None, [*folders, testbed.latest_run()])))
        found = {Path(run.folder): (run, devices) for run, devices in _read_runs(folders)}
        for queued in under_way:  # one without a process is not dead: `serve` is about to start that, or will
            if (folder := Path(queued.folder)) not in found or found[folder][0].state == "stopped":
                state, cause = (
                    "running" if self._served else "stopped",
                    f"Waiting for {queued.waits_for or 'its process to start'}.",
                )
                found[folder] = RunStatus(queued.folder, state, queued.round, queued.rounds, cause), []
        for folder, (run, devices) in found.items():
            self.latest = run = replace(run, id=ids.get(folder, ""))
            if run.state == "running":
                self.running.append(run)
                self.members |= {device.name: (run, device) for device in devices}

    def is_idle(self, name: str) -> bool:
        """Outside `serve`, a coordinator hears every device."""
        return name not in self.members and name not in self.reserved and (self._served or not self.running)


def _read_runs(folders: Iterable[Path]) -> Iterable[tuple[RunStatus, list[DeviceRecord]]]:
    for folder in folders:
        with contextlib.suppress(Refused, sqlite3.Error), Record.open(folder) as record:  # it may have been deleted
            progress, rounds = record.progress(), record.description().experiment["rounds"]
            status, stopped = run_status(folder), "stopped" if record.can_resume() else progress.aborted or "failed"
            state = status.state if status.state in ("running", "finished") else stopped
            run = RunStatus(str(folder), state, progress.round, rounds, status_sentence(status))
            yield run, record.devices() if state == "running" else []


def _status(testbed: Testbed, runs: _Runs, discovery: Discovery | None, host: str | None) -> Status:
    with open_store(testbed) as store:
        known, now = store.devices(), time.time()

    def describe(name: str) -> DeviceStatus:
        if (measured := metered_device(name)) is not None:
            return DeviceStatus(name, "companion", note=f"measures {measured}")
        device = _from_reports(name, known.get(name, DeviceHealth()), now)
        if discovery is not None and discovery.problem:
            return replace(device, state="unknown")
        if name in runs.members:
            return _in_run(device, *runs.members[name], now)
        if discovery is None or name in runs.reserved:
            return replace(device, run=runs.reserved.get(name, ""))
        if not runs.is_idle(name):
            return replace(device, state="not in the run")
        absent = "asleep" if device.state == "asleep" else "offline"
        usable = name in discovery.heard and not known.get(name, DeviceHealth()).mismatch
        return replace(device, state="online" if usable else absent)

    broker, devices = f"{host or testbed.settings.host}:{testbed.settings.port}", map(describe, testbed.enrolled())
    return Status(broker, discovery.problem if discovery else "", runs.latest, list(devices), runs.running, now)


def _from_reports(name: str, known: DeviceHealth, now: float) -> DeviceStatus:
    """An idle device that sends no reports says nothing at all, so its silence does not show that it has gone."""
    next_wake = known.next_wake if (known.next_wake or 0) > now else None
    if known.last_seen is None or known.lost or known.mismatch:
        state = "offline"
    elif next_wake is not None:
        state = "asleep"
    else:
        state = "online" if now - known.last_seen < _SILENT_S else "offline" if known.shares else "quiet"
    device = DeviceStatus(
        name, state, note=known.mismatch, last_seen=known.last_seen, next_wake=next_wake, shares=known.shares
    )
    if "health" in known.shares:
        versions = known.software and replace(known.software, backend=known.software.backend or known.backend)
        device = replace(device, versions=versions, health=known.readings)
    return replace(device, last_error=known.error, last_error_at=known.error_at)


def _in_run(device: DeviceStatus, run: RunStatus, record: DeviceRecord, now: float) -> DeviceStatus:
    """The coordinator granted the lease, so its end tells the server nothing new."""
    state, next_wake = record.status(run.round), device.next_wake
    if record.connection == "asleep" and not record.lost:
        next_wake = now + max(0.0, record.due - time.monotonic())  # the coordinator runs on this machine
    elif next_wake is not None and state == "waiting":  # for its own hours
        state = "asleep"
    device = replace(device, state=state, next_wake=next_wake)
    return replace(device, trainings=record.trainings, note=record.trouble, run=run.id)
