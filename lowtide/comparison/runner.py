"""Checks a comparison's cells, runs those that are not finished, and records how each ends."""

import contextlib
import shutil
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lowtide.comparison.grid import Grid
from lowtide.comparison.jobs import Advanced, CellJob, Ended, explain
from lowtide.comparison.local import run_here
from lowtide.comparison.manifest import FORMAT, MANIFEST, Cell, ComparisonManifest, read_manifest, write_manifest
from lowtide.comparison.observer import ComparisonObserver
from lowtide.comparison.target import ChosenTarget, find_target
from lowtide.config.legacy import with_legacy_traces
from lowtide.results import read
from lowtide.runner.supervised import warm_context
from lowtide_coordinator.storage.description import differences
from lowtide_coordinator.storage.extension import extends
from lowtide_coordinator.storage.folder import is_finished
from lowtide_coordinator.storage.record import DATABASE, Description, Record
from lowtide_coordinator.storage.status import LOCK
from lowtide_core.accounting.coefficients import Accounting
from lowtide_core.errors import Failed, Refused, require
from lowtide_core.locks import locked
from lowtide_core.processes.children import usable_cores
from lowtide_core.runtime.policy import RunPolicy


@dataclass
class _CellStatus:
    """Each cell, by its folder's name."""

    jobs: list[CellJob] = field(default_factory=list)
    finished: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    outdated: list[Path] = field(default_factory=list)  # failed before, and their experiment has been mended since


def run_grid(
    grid: Grid,
    policy: RunPolicy,
    out: Path,
    observer: ComparisonObserver,
    workers: int | None = None,
    cluster: str | None = None,
    target: ChosenTarget | None = None,
) -> None:
    """A cell that cannot run, or fails, is recorded as failed. Refused is for a grid in which none can run.

    It is also for a target that does not suit the metric, which is known once a cell has finished.
    """
    require(workers is None or cluster is None, "--workers is for this machine; a cluster uses all of its threads.")
    require(workers is None or workers >= 1, "workers must be at least 1.")
    points = {point.folder: point for point in grid.points()}
    status = _check_cells(grid, policy, out, _failed_before(out))
    if len(status.refused) == len(points):
        raise Refused(next(iter(status.refused.values())))
    errors = dict.fromkeys(status.finished, "") | status.refused
    shares: dict[Path, float] = {}
    unchecked = target

    def save() -> None:
        nonlocal unchecked
        cells = [
            Cell(name, point.settings, point.seed, "failed" if errors[name] else "finished", errors[name])
            for name, point in points.items()
            if name in errors
        ]
        manifest = ComparisonManifest(FORMAT, grid.vary, grid.seeds, cells)
        if unchecked and (finished := [cell.folder for cell in cells if not cell.error]):
            write_manifest(out, manifest)  # so that a refusal leaves a comparison that opens
            find_target([[read(out / finished[0]).summary]], unchecked)
            unchecked = None
        if target and target.is_accuracy:
            manifest = replace(manifest, target_accuracy=target.value)
        elif target:
            manifest = replace(manifest, target=target.value)
        write_manifest(out, manifest)

    try:
        out.mkdir(parents=True, exist_ok=True)
        with (
            locked(out / LOCK, f"Another comparison is running in {out}. Stop it, or choose another --out."),
            contextlib.closing(_run(status.jobs, observer, workers, cluster)) as events,
        ):
            for folder in status.outdated:
                shutil.rmtree(folder)
            save()
            observer.started(out, len(status.finished), len(points))
            for name, error in status.refused.items():
                observer.ended(points[name], error)
            for event in events:
                if isinstance(event, Advanced):
                    shares[event.job.folder] = event.share
                else:
                    shares.pop(event.job.folder, None)
                    errors[event.job.folder.name] = event.error
                    save()
                    observer.ended(points[event.job.folder.name], event.error)
                observer.advanced(len(errors) + sum(shares.values()))
    except OSError as error:
        raise Failed(
            f"The comparison in {out} stopped: {error.strerror or error}. Once that is mended, "
            "the same command resumes it."
        ) from error


def _run(
    jobs: Sequence[CellJob], observer: ComparisonObserver, workers: int | None, cluster: str | None
) -> Generator[Advanced | Ended, None, None]:
    if jobs and cluster is None:
        yield from run_here(jobs, workers or usable_cores(), warm_context(jobs[0].experiment))
    elif jobs and cluster is not None:
        try:
            from lowtide.comparison.cluster import run_on_cluster
        except ModuleNotFoundError as error:
            raise Refused("--cluster needs Dask. Install Lowtide with its 'cluster' extra.") from error
        yield from run_on_cluster(jobs, cluster, observer.notice)


def _failed_before(out: Path) -> set[str]:
    require(not out.is_file(), f"{out} is a file. --out names a folder.")
    if (out / MANIFEST).exists():
        return {cell.folder for cell in read_manifest(out).cells if cell.status == "failed"}
    for name in (DATABASE, "report.html"):
        require(not (out / name).exists(), f"{out} holds a {name} that is not a comparison's. Choose another --out.")
    return set()


def _check_cells(grid: Grid, policy: RunPolicy, out: Path, failed_before: set[str]) -> _CellStatus:
    """Writes nothing. It also loads the data, so that cells neither download nor read it anew."""
    status, accounting = _CellStatus(), _accounting_of_format_1(out)
    sound: set[str] = set()  # settings that one seed has shown to be runnable
    for point in grid.points():
        folder, setting = out / point.folder, replace(point, seed=0).folder
        begun, finished = (folder / DATABASE).exists(), is_finished(folder)
        try:
            experiment = with_legacy_traces(grid.experiment(point)) if accounting else grid.experiment(point)
            job = CellJob(replace(experiment, accounting=experiment.accounting or accounting), policy, folder)
            wanted = job.describe() if begun or setting not in sound else None
        except Exception as error:  # a user's data set can raise anything
            require(not finished, f"The cell {point} has finished, but can no longer be checked: {explain(error)}")
            status.refused[point.folder] = explain(error)
            continue
        sound.add(setting)
        if finished and wanted is not None and extends(folder, wanted):
            finished = False
        elif begun and wanted is not None and (changes := _changes(folder, wanted)):
            require(
                point.folder in failed_before and not finished,
                f"{folder} holds another experiment: {changes}. Choose another --out, or delete that cell.",
            )
            status.outdated.append(folder)
        if finished:
            status.finished.append(point.folder)
        else:
            status.jobs.append(job)
    return status


def _accounting_of_format_1(out: Path) -> Accounting | None:
    """Cells that are added to a comparison of release 0.1.0 take its accounting, so that no mean mixes two."""
    for database in out.glob(f"*/{DATABASE}"):
        with contextlib.suppress(Refused), Record.open(database.parent) as record:
            if record.description().format == 1:
                return "savazzi"
    return None


def _changes(folder: Path, wanted: Description) -> str:
    with Record.open(folder) as record:
        return "; ".join(differences(record.description(), wanted)[:4])
