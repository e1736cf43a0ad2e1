"""A run is a folder. The same command on the same folder resumes it, or with more rounds extends it."""

import contextlib
import dataclasses
import hashlib
import json
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import safetensors.numpy

from lowtide_coordinator.aggregation.global_model import GlobalModel, checkpoint_key
from lowtide_coordinator.config.resolved import ResolvedExperiment, prepare
from lowtide_coordinator.devices.manager import INCOMPLETE_COPY
from lowtide_coordinator.storage.arrivals import ARRIVALS
from lowtide_coordinator.storage.description import APP_CODE, describe, differences, grid_hours, with_stored_work
from lowtide_coordinator.storage.exports import RoundsFile, write_arrivals, write_ledger
from lowtide_coordinator.storage.extension import SCRATCH, extended, extends, refuse_differences
from lowtide_coordinator.storage.flags import UNSCORED
from lowtide_coordinator.storage.migration import upgrade_blobs, upgrade_tables, with_format_1_scaling
from lowtide_coordinator.storage.progress import Changes, RoundRecord
from lowtide_coordinator.storage.record import DATABASE, Description, Record
from lowtide_coordinator.storage.status import LOCK
from lowtide_coordinator.storage.store import Store
from lowtide_coordinator.storage.summary import Summary, summarise
from lowtide_coordinator.storage.untrained import why_untrained
from lowtide_core.data.settings import Data
from lowtide_core.errors import Failed, Refused, require
from lowtide_core.files import write_atomically
from lowtide_core.limits import MAX_TEXT
from lowtide_core.locks import locked
from lowtide_core.plugins.objects import FOLDER, is_object_reference, stored_file
from lowtide_core.protocol import records
from lowtide_core.runtime.blob_store import BlobStore, FolderBlobStore, MemoryBlobStore

_SUMMARY_EVERY_S = 5.0
_OUTPUTS = ["summary.json", "experiment.json", "rounds.csv", "ledger.csv", "model.safetensors", "report.html"]
_OUTPUTS += ["pretrained", "data.json", "app.log", ARRIVALS]


class RunFolder:
    """An open run's database, blobs and exported files."""

    def __init__(self, path: Path, resolved: ResolvedExperiment, store: Store) -> None:
        self.path, self.store, self.scratch = path, store, path / SCRATCH
        self.blobs: BlobStore = (
            FolderBlobStore(self.scratch / "coordinator") if resolved.policy.trains else MemoryBlobStore()
        )
        if store.format == 1:
            upgrade_blobs(self.blobs, resolved.workload.spec)
            upgrade_tables(store.database, "main")
        if (round := store.progress().round) and checkpoint_key(round) not in self.blobs.keys():  # noqa: SIM118
            raise Refused(f"{self.scratch} does not hold the model of this unfinished run. {INCOMPLETE_COPY}")
        if (stored := store.description()).accounting != resolved.config.accounting:  # a run never mixes two
            resolved = prepare(dataclasses.replace(resolved.experiment, accounting=stored.accounting), resolved.policy)
        if stored.format == 1:
            resolved = with_format_1_scaling(resolved)
        resolved = with_stored_work(resolved, store)
        self.resolved = resolved.started_at(stored.clock_start, foresight=stored.format == 1)
        self._seconds_before, self._opened_at = store.value("seconds") or 0.0, time.monotonic()
        store.resume()
        store.set_value("grid_hours", grid_hours(self.resolved))
        self._rounds_file = RoundsFile(path / "rounds.csv", store)
        _write_json(self.path / "experiment.json", store.description())
        self._write_summary()

    def save(self, changes: Changes) -> None:
        self.store.apply(changes)
        for round in changes.rounds:
            self._note_time()
            if UNSCORED not in round.flags:
                self._show(round)

    def save_scores(self, round: RoundRecord) -> None:
        """Completes the latest round, which was committed without them."""
        self.store.replace_round(round)
        self._show(round)

    def _show(self, round: RoundRecord) -> None:
        self._rounds_file.append(round)
        if time.monotonic() >= self._summary_due:
            self._write_summary()

    def shift_clock(self, seconds: float, note: str) -> None:
        """Moves round 0 on the wall clock, so that each round keeps its place when that clock is corrected."""
        stored, foresight = self.store.description(), self.resolved.config.clock.foresight
        stored = dataclasses.replace(stored, clock_start=stored.clock_start + seconds)
        self.resolved = self.resolved.started_at(stored.clock_start, foresight=foresight)
        self.store.set_description(stored)
        self.store.set_value("grid_hours", grid_hours(self.resolved))
        self.add_note(note)

    def add_note(self, note: str) -> None:
        """For the summary and the report, unless they have it."""
        stored = self.store.description()
        self._describe(dataclasses.replace(stored, notes=[*dict.fromkeys([*stored.notes, note])]))

    def add_version(self, package: str, version: str) -> None:
        """The run keeps the one that it began with."""
        stored = self.store.description()
        self._describe(dataclasses.replace(stored, versions={package: version} | stored.versions))

    def _describe(self, description: Description) -> None:
        self.store.set_description(description)
        _write_json(self.path / "experiment.json", description)

    def abort(self, status: Literal["cancelled", "failed"], cause: str) -> None:
        """Ends the run for good, unless its rounds are over anyway. Its next coordinator only closes the ledger."""
        if not (progress := self.store.progress()).released:
            progress = dataclasses.replace(progress, aborted=status, ended=cause[:MAX_TEXT], released=True)
            self.store.apply(Changes([], [], progress, []))

    def finish(self, model: GlobalModel) -> Summary:
        if not (aborted := self.store.progress().aborted) and not self.store.can_resume():
            raise Failed(why_untrained(self.store.rounds(), self.store.progress().ended))
        self._export()
        if not aborted or (aborted == "cancelled" and self._has_trained_model()):
            self._save_model(model)
        self._note_time()
        summary = dataclasses.replace(summarise(self.store), status=aborted or "finished")
        _write_json(self.path / "summary.json", summary)
        self.store.set_value("exported", int(not aborted))
        if not self.resolved.mode.keeps_scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)
        return summary

    def _has_trained_model(self) -> bool:
        return self.resolved.mode.has_global_model and any(round.merged for round in self.store.rounds())

    def _save_model(self, model: GlobalModel) -> None:
        if state := self.resolved.workload.export(model.output):
            content = safetensors.numpy.save(state)
            write_atomically(self.path / "model.safetensors", content, durable=True)
            self.store.set_value("model_sha256", hashlib.sha256(content).hexdigest())
            self.resolved.workload.save_extras(model.output, self.path)
            self._keep_for_rebuilding()

    def stop(self, error: BaseException) -> None:
        """Writes out what the record holds of a run that is ending early. It can be resumed."""
        self.store.suspend()
        self._note_time()
        _write_stopped(self.path, self.store, error)

    def _keep_for_rebuilding(self) -> None:
        """What it takes to build the model again without the data."""
        workload = self.resolved.workload
        self.store.set_value("workload", records.pack((workload.config, workload.spec)))
        if not workload.config.data.is_built_in:  # with the scaling of its columns, and its classes' names
            _write_json(self.path / "data.json", workload.config.data.for_devices())
        if is_object_reference(workload.config.model.name):
            (self.path / FOLDER).mkdir(exist_ok=True)
            shutil.copy(stored_file(workload.config.model.name), self.path / FOLDER)

    def _export(self) -> None:
        self._rounds_file.rewrite()
        write_ledger(self.path / "ledger.csv", self.store)
        write_arrivals(self.path, self.store)

    def _write_summary(self) -> None:
        """So that a run which is killed leaves a recent one. It takes a fiftieth of the run's time at most."""
        began = time.monotonic()
        _write_json(self.path / "summary.json", summarise(self.store))
        self._summary_due = began + max(_SUMMARY_EVERY_S, 50 * (time.monotonic() - began))

    def _note_time(self) -> None:
        self.store.set_value("seconds", self._seconds_before + time.monotonic() - self._opened_at)


def record_stop(path: Path, error: BaseException) -> None:
    """Does what `RunFolder.stop` does, for a run whose process was killed first."""
    if not (path / DATABASE).exists():
        return
    with (
        contextlib.suppress(Refused, OSError, sqlite3.OperationalError),  # the first error says more
        locked(path / LOCK, ""),
        Store(path / DATABASE, resumable=True) as store,
    ):
        if not (store.value("exported") or store.value("stopped")):
            store.suspend()
            _write_stopped(path, store, error)


def record_abort(path: Path, status: Literal["cancelled", "failed"], cause: str) -> None:
    """Ends a run for good that no coordinator can close. Work that its devices have not reported stays unknown."""
    with locked(path / LOCK, f"A coordinator is running in {path}."), Store(path / DATABASE, resumable=True) as store:
        store.resume()
        store.suspend()
        if not (progress := store.progress()).aborted:
            progress = dataclasses.replace(progress, aborted=status, ended=cause[:MAX_TEXT])
        store.apply(Changes([], [], dataclasses.replace(progress, released=True, finished=True), []))
        _write_exports(path, store)


def _write_stopped(path: Path, store: Store, error: BaseException) -> None:
    cancelled = isinstance(error, KeyboardInterrupt)
    cause = str(error) if isinstance(error, Failed | Refused) else repr(error)
    store.set_value("cause", "it was stopped by Ctrl-C or a signal" if cancelled else cause)
    store.set_value("stopped", "cancelled" if cancelled else "failed")
    _write_exports(path, store)


def _write_exports(path: Path, store: Store) -> None:
    RoundsFile(path / "rounds.csv", store)  # which rewrites it
    write_ledger(path / "ledger.csv", store)
    write_arrivals(path, store)
    _write_json(path / "summary.json", summarise(store))


def _write_json(path: Path, record: Summary | Description | Data) -> None:
    write_atomically(path, json.dumps(dataclasses.asdict(record), indent=2).encode() + b"\n")


def check_out(path: Path) -> None:
    """Refuses a folder in which a run would overwrite files that are not a run's."""
    require(not path.is_file(), f"{path} is a file. --out names a folder.")
    if not (path / DATABASE).exists() and (taken := [name for name in _OUTPUTS if (path / name).exists()]):
        raise Refused(f"{path} holds a {taken[0]} that is not from a Lowtide run. Choose another --out.")


@contextlib.contextmanager
def open_folder(path: Path, resolved: ResolvedExperiment) -> Iterator[RunFolder | None]:
    """Locks the folder, and turns a failure to write into a clear error. None if the run there has finished."""
    description, database = describe(resolved), path / DATABASE
    check_out(path)
    app = resolved.experiment.flower.app
    require(
        not app or not Path(app).resolve().is_relative_to(path.resolve()),
        f"{path} holds the app. Choose another --out.",
    )
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(f"The folder {path} cannot be made: {error.strerror}.") from error
    try:
        with locked(path / LOCK, f"Another coordinator is running in {path}. Stop it, or choose another --out."):
            if database.exists() and _was_refused(path):
                database.unlink()
            if database.exists() and app and not resolved.policy.real_devices:
                _accept_mended_app(path, description)
            longer = database.exists() and extends(path, description)
            if database.exists() and not longer and _check_same(path, description):
                yield None
                return
            if not (resumable := resolved.policy.trains) or not database.exists():
                for stale in path.glob(f"{DATABASE}*"):
                    stale.unlink()
                Store.create(database, description, secrets.token_hex(4))
            with Store(database, resumable=resumable, by_round=not resolved.policy.real_time) as store:
                if longer and resumable:
                    store.reopen(extended(store.description(), description))
                folder = RunFolder(path, resolved, store)
                try:
                    yield folder
                except BaseException as error:
                    with contextlib.suppress(OSError, sqlite3.OperationalError):  # the first error says more
                        folder.stop(error)
                    raise
    except (OSError, sqlite3.OperationalError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise Failed(
            f"The run in {path} stopped: {cause}. Its committed rounds are intact; once that is mended "
            "(a full disk, for instance), the same command resumes it."
        ) from error


def is_finished(path: Path, rounds: int = 0) -> bool:
    """Whether the run there has finished, and was to have at least that many rounds."""
    try:
        with Record.open(path) as record:
            return bool(record.value("exported")) and record.description().experiment["rounds"] >= rounds
    except Refused:
        return False


def has_ended(path: Path) -> bool:
    """Whether there is a run that cannot go on."""
    with contextlib.suppress(Refused), Record.open(path) as record:
        return not record.can_resume()
    return False


def _was_refused(path: Path) -> bool:
    """Whether it failed before its first coordinator started, as when an app does not load. It then holds nothing."""
    with Record.open(path) as record:
        return record.value("stopped") == "failed" and not record.progress().incarnation


def _accept_mended_app(path: Path, wanted: Description) -> None:
    """After a failure. Its ServerApp must still ask for what it did before, or the run stops again."""
    with Record.open(path) as record:
        stored, failed, round = record.description(), record.value("stopped") == "failed", record.progress().round
    mended = dataclasses.replace(stored, hashes=stored.hashes | {APP_CODE: wanted.hashes[APP_CODE]})
    if failed and differences(stored, wanted) and not differences(mended, wanted):
        note = f"The app failed in round {round + 1}, and its code was changed before the run went on."
        with Store(path / DATABASE, resumable=True) as store:
            store.set_description(dataclasses.replace(mended, notes=[*stored.notes, note]))


def _check_same(path: Path, description: Description) -> bool:
    """Whether the run there has finished."""
    with Record.open(path) as record:
        refuse_differences(path, record.description(), description)
        finished = bool(record.value("exported"))
        how = f"has ended: {record.progress().ended}" if record.progress().aborted else "ended with nothing trained"
        require(finished or record.can_resume(), f"The run in {path} {how}. Choose another --out.")
        return finished
