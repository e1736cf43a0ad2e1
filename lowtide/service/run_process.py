"""What the child process of one submitted run does."""

import asyncio
import contextlib
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from lowtide.config.defaults import resolve
from lowtide.runner.handle import Observer, RunHandle
from lowtide.runner.live import coordinate
from lowtide.runner.supervised import with_tensorboard
from lowtide.service import input_copies
from lowtide.service.queue import CANCELLED, Job, read_jobs
from lowtide.testbed.coordinator import drive_on_testbed
from lowtide.testbed.folder import Testbed
from lowtide_coordinator.storage.flags import first_few
from lowtide_core.errors import Failed, Refused
from lowtide_core.exits import WORKER_THREAD, say
from lowtide_core.grid.signal import format_time
from lowtide_core.locks import locked
from lowtide_core.mqtt.connection import Endpoint
from lowtide_core.protocol.topics import COORDINATOR

_LOOK_S = 0.25
_PATIENCE_S = 10.0  # for the last ledger rows, before it looks whether other runs wait
_PREDECESSOR_S = 30.0  # for the process of a `serve` that was killed, which is on its way out
_BESIDE = (
    "It ran beside run(s) {} of the queue. Each of them counts in its wall total all that the router and the server "
    "drew at rest, and any meter that their devices share, so do not add those totals up."
)
_UNTIL = (
    "Its wall total counts the hardware at rest up to the end of its last round, at {}. A run that has its devices or "
    "the server before then counts that time too."
)


class Parent(Protocol):
    """What the child tells `serve`."""

    def notice(self, text: str) -> None: ...

    def closing(self) -> None:
        """It has seen that the run is cancelled or has failed, and collects the last ledger rows."""

    def ended(self, status: str, cause: str) -> None:
        """The summary is written, and the devices are free. It goes on to write the report."""


class _Log(Observer):
    def notice(self, text: str) -> None:
        say(text)


def run_job(testbed: Testbed, path: Path, host: str | None, parent: Parent) -> None:
    """Begins, resumes or closes the run. All that it and users' code print goes to the job's log."""
    job, testbed = Job.read(path), replace(testbed, path=testbed.path.resolve())  # it is about to change folder
    with job.log.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    with locked(job.lock, f"An earlier process of run {job.id} has not ended.", patience_s=_PREDECESSOR_S):
        if not (job.is_cancelled or job.state.cause):
            input_copies.check_linked(path)
        with contextlib.suppress(OSError):
            os.chdir(job.request.directory)
        experiment = resolve(input_copies.read_settings(path), len(job.state.devices))
        with testbed.spare_endpoint(COORDINATOR, host) as endpoint:
            drive = functools.partial(_drive, testbed, job, parent)
            run = functools.partial(drive_on_testbed, testbed, experiment, job.out, job.state.devices, endpoint, drive)
            summary = with_tensorboard(run, job.out, _Log(), asked=job.request.tensorboard)
        parent.ended(summary.status, summary.ended)
        from lowtide.report import write_report  # it loads matplotlib

        write_report(job.out)


async def _drive(
    testbed: Testbed, job: Job, parent: Parent, handle: RunHandle, endpoint: Endpoint, devices: Sequence[str]
) -> None:
    """A run that is cut short gets a second coordinator, which starts from the record and only closes the ledger."""
    failure, is_over = job.state.cause, False
    if not (failure or job.is_cancelled):
        try:
            is_over = await _coordinate_until_stopped(testbed, job, handle, endpoint, devices)
        except (Failed, Refused) as error:
            failure = str(error)
    if not is_over:
        parent.closing()
        handle.folder.abort("failed" if failure else "cancelled", failure or CANCELLED)
        handle.hurried = True
        handle.observer.notice("Collecting the devices' last ledger rows.")
        await coordinate(handle, endpoint, devices)
    _note_overlaps(Job.read(job.path), handle)


def _note_overlaps(job: Job, handle: RunHandle) -> None:
    """Says where a joule of this run's wall total may be in another's too. No extra total has such a joule."""
    clock, beside = handle.resolved.config.clock, job.state.beside
    if beside:
        handle.folder.add_note(_BESIDE.format(first_few(beside, len(beside))))
    if clock.wall and (end := clock.interval(handle.folder.store.progress().round)[0]) > time.time():
        handle.folder.add_note(_UNTIL.format(format_time(end)))


async def _coordinate_until_stopped(
    testbed: Testbed, job: Job, handle: RunHandle, endpoint: Endpoint, devices: Sequence[str]
) -> bool:
    """False if it was cancelled, or if its rounds are over and a device that owes rows is holding up the queue."""
    running, loop = asyncio.create_task(coordinate(handle, endpoint, devices)), asyncio.get_running_loop()
    patient_until = math.inf
    while not (await asyncio.wait([running], timeout=_LOOK_S))[0]:
        handle.revoked = {*devices} - {*testbed.accounts.digests()}
        handle.coordinator.note_revoked(handle.revoked)
        if handle.coordinator.progress.released:
            patient_until = min(patient_until, loop.time() + _PATIENCE_S)
        if job.is_cancelled or (loop.time() > patient_until and _is_anyone_waiting(testbed)):
            running.cancel()
            await asyncio.wait([running])
            if changes := handle.coordinator.last_changes(loop.time()):
                handle.save(changes)
            # Work that is stuck in users' code would block the export of the model. `serve` then replaces this process.
            while any(thread.name == WORKER_THREAD for thread in threading.enumerate()):
                await asyncio.sleep(0.01)
            return False
        if loop.time() > patient_until:
            patient_until = math.inf
    running.result()
    return True


def _is_anyone_waiting(testbed: Testbed) -> bool:
    return any(job.state.status == "queued" for job in read_jobs(testbed))
