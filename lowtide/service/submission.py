"""Checks an experiment, and puts it into a testbed's queue."""

import contextlib
import errno
import functools
import getpass
import itertools
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lowtide.config.defaults import resolve
from lowtide.config.experiment_file import read_settings
from lowtide.runner.handle import Observer
from lowtide.runner.tensorboard import NOT_INSTALLED, is_installed
from lowtide.service import input_copies
from lowtide.service.fleet import ACCEPT_CODE, Fleet
from lowtide.service.low_carbon_start import expected_seconds
from lowtide.service.queue import INCOMING, Job, Request, make_queue_folder, read_jobs, write_request
from lowtide.testbed.code import describe_bundle
from lowtide.testbed.coordinator import choose_devices, with_default_grid
from lowtide.testbed.folder import Testbed
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.devices.code_sender import RunCode
from lowtide_coordinator.storage.flags import first_few
from lowtide_coordinator.storage.folder import check_out
from lowtide_coordinator.storage.record import DATABASE
from lowtide_core.bundles.parts import is_traced, missing_parts
from lowtide_core.errors import Refused, require
from lowtide_core.learning.settings import LocalFiles
from lowtide_core.locks import locked
from lowtide_core.plugins import names_code
from lowtide_core.processes.supervisor import Crashed, supervise
from lowtide_core.runtime.policy import TESTBED
from lowtide_core.settings import as_table, merged

_NO_EXTENSION = "The queue extends no run; model.start_from goes on from one's model."
_LACKS_FLOWER = "import importlib.util, sys; sys.exit(importlib.util.find_spec('flwr') is None)"


class _Needs(NamedTuple):
    """What a run asks of the testbed."""

    seconds: float  # that it is expected to last
    consents: tuple[str, ...] = ()  # see Fleet


def submit(
    testbed: Testbed,
    source: str | Path | None,
    settings: Mapping[str, Any],
    out: Path | None,
    observer: Observer,
    *,
    start_by: float | None = None,
    expected_s: float | None = None,
    tensorboard: bool = False,
) -> Job:
    """Refuses all that `lowtide coordinator` would refuse before it connects."""
    require(not tensorboard or is_installed(), NOT_INSTALLED)
    queue = make_queue_folder(testbed)
    table, grid = with_default_grid(testbed, read_settings(source, settings))
    enrolled = Fleet.read(testbed)
    chosen = choose_devices(testbed, table, enrolled.tags)
    experiment = resolve(table, count := len(chosen))
    fleet = experiment.fleet
    if experiment.flower.app:  # neither the app's own environment nor the submitter's PATH goes into the queue
        _check_flower(str(experiment.flower.python))
        table = merged(table, {"flower": {"python": experiment.flower.python}})
    require(
        fleet.devices <= count,
        f"The experiment needs {fleet.devices} devices, and {count} of those enrolled suit it. Lower fleet.devices.",
    )
    if out is not None:
        out = out.resolve()
        for own in (queue, testbed.private.resolve()):
            require(not out.is_relative_to(own), f"{own} is for the testbed's own files. Choose another --out.")
        _check_unused(out, read_jobs(testbed))
    needs = _check(experiment, enrolled, chosen, observer)
    if grid is not None:
        observer.notice(f"The server's grid is {grid}. The setting server.grid names another.")
    is_sized = fleet.names or "devices" in table["fleet"]
    request = Request(
        Path(experiment.flower.app or source or "default").stem,
        _owner(),
        time.time(),
        str(out or ""),
        experiment.rounds,
        fleet.tags,
        fleet.names,
        size=fleet.devices if is_sized else None,
        consents=needs.consents,
        alone=experiment.server.meter is not None,
        start_by=start_by,
        expected_s=expected_s or needs.seconds,
        directory=str(Path.cwd()),
        tensorboard=tensorboard,
    )
    with _incoming(queue) as folder:
        inputs = input_copies.copy_inputs(experiment, folder, queue.parent, observer.notice)
        while True:  # the renaming fails if another run has entered since `jobs` was read
            jobs = read_jobs(testbed)
            destination = queue / str(int(jobs[-1].id) + 1 if jobs else 1)
            place = out or _default_out(queue.parent / "runs" / f"{request.name}-{destination.name}", jobs)
            _check_unused(place, jobs)
            input_copies.write_settings(table, inputs, folder, destination)
            write_request(folder, replace(request, out=str(place)))
            if _move(folder, destination):
                return Job.read(destination)


def _owner() -> str:
    with contextlib.suppress(KeyError, OSError):  # in a container, a user may have no name
        return getpass.getuser()
    return ""


def _check_flower(python: str) -> None:
    """The app itself is not loaded, since its ServerApp would then begin to run."""
    try:
        lacks = subprocess.run([python, "-c", _LACKS_FLOWER], stdin=subprocess.DEVNULL, capture_output=True).returncode
    except OSError as error:
        raise Refused(f"The app's interpreter {python} cannot be run: {error.strerror}.") from error
    require(not lacks, f"Flower is not installed for {python}. Name the app's environment with flower.python.")


def _check(experiment: Experiment, fleet: Fleet, chosen: Sequence[str], observer: Observer) -> _Needs:
    check = functools.partial(_prepare, experiment, fleet, chosen)
    try:
        return supervise(check, observer) if names_code(as_table(experiment)) else check(observer)
    except Crashed as error:
        raise Refused(str(error)) from error


def _prepare(experiment: Experiment, fleet: Fleet, chosen: Sequence[str], observer: Observer) -> _Needs:
    """Says which files devices will be sent, and which devices may stay out. Their owners have the last word."""
    resolved = prepare(experiment, TESTBED)
    code_parts = missing_parts(resolved.config, LocalFiles())
    if len(fleet.without(ACCEPT_CODE, chosen)) < len(chosen) and (code := RunCode.of(experiment, resolved.config)):
        for line in describe_bundle(code):
            observer.notice(line)
    for note in fleet.own_code_notes(resolved.config, chosen):
        observer.notice(note)
    consents = [f"share_{need}" for need in resolved.config.needs] + [ACCEPT_CODE] * bool(code_parts)
    for consent in consents:
        refusing, is_code = fleet.without(consent, chosen), consent == ACCEPT_CODE
        if len(chosen) - len(refusing) < experiment.fleet.devices and not (is_code and all(map(is_traced, code_parts))):
            observer.notice(
                f"Warning: The run needs --{consent.replace('_', '-')}, and the enrolment of "
                f"{first_few(refusing, len(refusing))} lacks it. Such a device stays out of the run"
                f"{', unless it has its own copy of the code' * is_code}. fleet.tags and fleet.names choose others."
            )
    return _Needs(expected_seconds(resolved), tuple(consents))


def _check_unused(out: Path, jobs: Sequence[Job]) -> None:
    """A run that ended before it began leaves only a summary, which the next may replace."""
    earlier = [job for job in jobs if job.out == out]
    for job in earlier:
        require(job.has_ended, f"Run {job.id} of the queue writes to {out}. Choose another --out.")
    require(not (out / DATABASE).exists(), f"{out} holds a run already. Choose another --out. {_NO_EXTENSION}")
    existing = next(path for path in (out, *out.parents) if path.exists())
    require(existing == out or existing.is_dir(), f"The folder {out} cannot be made: {existing} is a file.")
    if not earlier:
        check_out(out)


def _default_out(first: Path, jobs: Sequence[Job]) -> Path:
    places = (first.with_name(f"{first.name}-{n}") if n > 1 else first for n in itertools.count(1))
    return next(place for place in places if not place.exists() and all(job.out != place for job in jobs))


@contextlib.contextmanager
def _incoming(queue: Path) -> Iterator[Path]:
    """A folder in which to put a run together. `serve` deletes those whose lock is free."""
    try:
        with (
            tempfile.TemporaryDirectory(prefix=INCOMING, dir=queue, ignore_cleanup_errors=True) as name,
            locked(Path(name, "lock"), ""),
        ):
            shutil.copymode(queue, name)
            (folder := Path(name, "run")).mkdir()
            yield folder
    except OSError as error:
        where = error.filename or queue
        raise Refused(f"The run cannot be put into the queue. {where}: {error.strerror}.") from error


def _move(folder: Path, destination: Path) -> bool:
    """Whoever may use the queue may use all that is in it, whatever the submitter's umask."""
    mode = stat.S_IMODE(destination.parent.stat().st_mode)
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(mode if path.is_dir() else mode & 0o666)
    try:
        folder.rename(destination)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
        return False
    return True
