"""Starts the queue's runs, each in a child process, and records how they end."""

import contextlib
import functools
import json
import multiprocessing
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

from lowtide.monitoring.store import open_store
from lowtide.service import input_copies
from lowtide.service.ended_runs import announce_ended
from lowtide.service.fleet import Fleet
from lowtide.service.low_carbon_start import plan_start
from lowtide.service.queue import CANCELLED, INCOMING, Job, queue_folder, read_jobs
from lowtide.service.run_process import run_job
from lowtide.service.scheduling import decide
from lowtide.testbed.folder import Testbed
from lowtide_coordinator.storage.folder import record_abort
from lowtide_coordinator.storage.record import DATABASE, Record
from lowtide_core.errors import Failed, Refused
from lowtide_core.exits import printable
from lowtide_core.files import write_atomically
from lowtide_core.locks import is_locked
from lowtide_core.processes.supervisor import Crashed, Supervised

_NOTICING_S = 5.0  # for a cancelled run's process to stop its work
_CLOSING_S = 120.0  # and to close the ledger
_REPLAN_S = 1800.0
_MAX_RESTARTS = 3  # of a process that was killed from outside
_ABANDONED_S = 60.0  # a younger incoming folder may be about to be locked


@dataclass
class _Child:
    """A run's process, and what it has told of itself."""

    job: Job
    closes: bool  # it was started only to close the ledger
    process: Supervised[None] = field(init=False)
    kill_at: float | None = None
    outcome: tuple[str, str] | None = None  # the run's status and its cause

    def notice(self, text: str) -> None:
        with contextlib.suppress(OSError), self.job.log.open("a", encoding="utf-8") as log:
            print(text, file=log)

    def closing(self) -> None:
        self.closes, self.kill_at = True, time.monotonic() + _CLOSING_S

    def ended(self, status: str, cause: str) -> None:
        self.outcome, self.kill_at = (status, cause), None


class RunQueue:
    """Schedules and supervises the queue's runs. Call `step` often, from the main thread, and `close` at the end.

    A run is recorded as running, with its devices, before its process starts, and that process dies with this one. So
    after any kill, the next RunQueue has only to start a process for each such run.
    """

    def __init__(self, testbed: Testbed, host: str | None, notify: Callable[[str], None]) -> None:
        self._testbed, self._host, self._notify = testbed, host, notify
        self._children: dict[str, _Child] = {}
        self._restarts = Counter[str]()
        self._ended: set[str] = set()
        self._fleet = Fleet()
        self._enrolled: object = None  # what `_fleet` was read from
        self._planner = ThreadPoolExecutor(1)
        self._plans: dict[str, tuple[float, Future[float]]] = {}  # each with when it was asked for
        self._troubles: set[str] = set()
        announce_ended(testbed, host, read_jobs(testbed))

    def step(self) -> None:
        """Whatever goes wrong with one run's files is tried again, and holds up no other run."""
        self._guarded(self._read_enrolments)
        self._ended &= set(names := [entry.name for entry in queue_folder(self._testbed).iterdir()])
        for name in filter(lambda name: name.startswith(INCOMING), names):
            self._guarded(functools.partial(self._delete_if_abandoned, name))
        for id in self._children.keys() - names:
            (child := self._children.pop(id)).process.close()
            if not child.outcome:
                self._notify(f"Run {id} was deleted from the queue, so it stops with its ledger unclosed.")
        for job in read_jobs(self._testbed, self._ended):
            self._guarded(functools.partial(self._follow, job))
        jobs = {job.id: job for job in read_jobs(self._testbed, self._ended) if not job.has_ended}
        if any(job.state.status == "queued" for job in jobs.values()):
            for id, decision in decide(list(jobs.values()), self._fleet, time.time(), self._absent()).items():
                self._guarded(functools.partial(self._apply, jobs, id, decision.devices, decision.waits_for))

    def close(self) -> None:
        """To a run this is a kill, which leaves it unfinished and not cancelled."""
        for child in self._children.values():
            child.process.close()
        self._planner.shutdown(wait=False, cancel_futures=True)

    def _guarded(self, call: Callable[[], None]) -> None:
        try:
            call()
        except (OSError, sqlite3.Error, Refused) as error:
            if str(error) not in self._troubles:
                self._troubles.add(str(error))
                self._notify(f"The queue has a problem, and keeps trying: {printable(str(error))}")

    def _read_enrolments(self) -> None:
        testbed = self._testbed
        paths = testbed.accounts.path, testbed.enrolment_note("any").parent
        if (enrolled := [(p.stat().st_ino, p.stat().st_mtime_ns) for p in paths if p.exists()]) != self._enrolled:
            self._fleet = Fleet.enrolled_in(testbed)
            self._fleet.publish(testbed)
            self._enrolled = enrolled

    def _absent(self) -> set[str]:
        """The devices that have never been heard from, or whose connection has broken."""
        with contextlib.suppress(Refused), open_store(self._testbed) as store:
            present = {name for name, health in store.devices().items() if health.last_seen and not health.lost}
            return self._fleet.tags.keys() - present
        return set()

    def _delete_if_abandoned(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            folder = queue_folder(self._testbed) / name
            if time.time() - folder.stat().st_mtime > _ABANDONED_S and not is_locked(folder / "lock"):
                shutil.rmtree(folder, ignore_errors=True)

    def _follow(self, job: Job) -> None:
        if (child := self._children.get(job.id)) is not None:
            self._watch(job, child)
        elif job.has_ended:
            self._ended.add(job.id)
        elif (job.is_cancelled or job.state.cause) and not job.has_begun:
            self._end_unbegun(job)
        elif job.state.status == "queued":
            self._plan(job)
        elif not self._end_if_closed(job):
            child = _Child(job, closes=job.is_cancelled or bool(job.state.cause))
            run = functools.partial(run_job, self._testbed, job.path, self._host)
            child.process = Supervised(run, child, multiprocessing.get_context("spawn"))  # this process has threads
            self._children[job.id] = child

    def _plan(self, job: Job) -> None:
        """Again from time to time, since forecasts change; but not once its start has come."""
        now, (start_by, start_at) = time.time(), (job.request.start_by, job.state.start_at)
        if start_by is None or now >= min(start_by, start_at or start_by):
            return
        if job.id not in self._plans or now > self._plans[job.id][0] + _REPLAN_S:
            self._plans[job.id] = now, self._planner.submit(plan_start, self._testbed, job, now)
        if (plan := self._plans[job.id][1]).done():
            job.updated(start_at=now if plan.exception() else plan.result())

    def _apply(self, jobs: dict[str, Job], id: str, devices: tuple[str, ...], waits_for: str) -> None:
        if not devices or jobs[id].is_cancelled:
            jobs[id].updated(waits_for=waits_for)
            return
        job, beside = jobs[id], [other for other in jobs.values() if other.state.status == "running"]
        if (job.out / DATABASE).exists():
            job.updated(status="failed", cause=f"{job.out} has come to hold another run", ended=time.time())
            return
        if any(other.out == job.out and other.has_ended for other in read_jobs(self._testbed)):
            (job.out / "summary.json").unlink(missing_ok=True)  # see _end_unbegun
        for other in beside:
            jobs[other.id] = other.updated(beside=(*other.state.beside, id))
        ids = tuple(other.id for other in beside)
        jobs[id] = job.updated(status="running", devices=devices, waits_for="", beside=ids, started=time.time())
        self._notify(f"Run {id} ({printable(job.request.name)}) starts on {len(devices)} device(s).")

    def _watch(self, job: Job, child: _Child) -> None:
        gone, now = child.process.poll(), time.monotonic()
        if job.is_cancelled and child.kill_at is None and not child.outcome:
            child.kill_at = now + (_CLOSING_S if child.closes else _NOTICING_S * job.has_begun)
        if child.outcome and not job.has_ended:
            self._end(job, *child.outcome)
        if not gone and (child.kill_at is None or now < child.kill_at):
            return
        self._children.pop(job.id).process.close()
        try:
            if gone:
                child.process.result()
            elif child.closes:
                raise Failed(f"Its process did not close the ledger within {_CLOSING_S:g} s.")
        except KeyboardInterrupt:  # somebody sent its process a signal, and the run resumes
            pass
        except (Failed, Refused) as error:
            child.notice(str(error))
            if not child.outcome:
                self._fail(job, child, error)

    def _fail(self, job: Job, child: _Child, error: Exception) -> None:
        """A first failure is noted, and a new process closes the ledger. If that fails too, it is closed here."""
        if isinstance(error, Crashed) and not error.in_users_code and self._restarts[job.id] < _MAX_RESTARTS:
            self._restarts[job.id] += 1
        elif not (child.closes and job.has_begun):
            job.updated(cause=str(error))
        else:
            with contextlib.suppress(OSError, sqlite3.Error, Refused):  # its folder may be what has failed
                record_abort(job.out, *_outcome(job, str(error)))
            if not self._end_if_closed(job):
                self._end(job, *_outcome(job, str(error)))
            announce_ended(self._testbed, self._host, [Job.read(job.path)])

    def _end_if_closed(self, job: Job) -> bool:
        """By the summary, which is written last. The run's status there may also be that of a stop that it outlives."""
        try:
            with Record.open(job.out) as record:
                progress, (status, cause) = record.progress(), record.status()
            written = json.loads((job.out / "summary.json").read_bytes())["status"]
        except (Refused, OSError, ValueError):
            return False
        if closed := progress.finished and status == written != "unfinished":
            self._end(job, status, cause)
        return closed

    def _end_unbegun(self, job: Job) -> None:
        """It has no record, so its summary says only how it ended."""
        status, cause = _outcome(job, "")
        with contextlib.suppress(OSError):
            job.out.mkdir(parents=True, exist_ok=True)
            if not (job.out / "summary.json").exists():
                summary = {"format": 1, "status": status, "ended": cause, "rounds": 0}
                write_atomically(job.out / "summary.json", json.dumps(summary, indent=2).encode())
        self._end(job, status, cause)

    def _end(self, job: Job, status: str, cause: str) -> None:
        job.updated(status=status, cause=cause, waits_for="", ended=time.time())
        self._plans.pop(job.id, None)
        self._notify(f"Run {job.id} {status}: {printable(cause)}")
        input_copies.delete_data(job.path)


def _outcome(job: Job, error: str) -> tuple[Literal["cancelled", "failed"], str]:
    return (
        ("cancelled", CANCELLED) if job.is_cancelled and not job.state.cause else ("failed", job.state.cause or error)
    )
