"""Runs experiments from Python. Each function does what the command of its name does."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from lowtide.comparison.grid import Grid, lay_out
from lowtide.comparison.observer import ComparisonObserver
from lowtide.comparison.outcome import Comparison, read_comparison
from lowtide.comparison.runner import run_grid
from lowtide.comparison.target import parse_target
from lowtide.config.experiment_file import load_experiment, read_settings
from lowtide.results import Result, read
from lowtide.runner.handle import Observer
from lowtide.runner.runs import default_folder
from lowtide.runner.supervised import run_supervised
from lowtide_coordinator.storage.folder import is_finished
from lowtide_core.errors import Refused, require
from lowtide_core.runtime.policy import DRY_RUN, REPLAY, RUN, RunPolicy

_RUNS = Path("runs")


def replay(
    experiment: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    *,
    out: str | Path | None = None,
    workers: int | None = None,
    train: bool = True,
    report: bool = False,
    progress: bool = False,
) -> Result:
    """Runs an experiment on a virtual clock, from recorded device profiles.

    Args:
        experiment: A TOML file, or a shipped experiment's name. Default: a small one.
        settings: Overrides by dotted key, such as `{"training.epochs": 2}`.
        out: The run's folder; an unfinished run there is resumed. Default: a new one in `runs/`.
        workers: Processes that train. Default: one for each core.
        train: False gives the schedule and the carbon alone.
        report: Whether to write report.html.
        progress: Whether to show progress on standard error.

    Raises:
        Refused: The input cannot be used. The message names the cause and the cure.
        Failed: The run began and could not be finished.
    """
    return _run(REPLAY if train else DRY_RUN, experiment, settings, out, workers, report, progress)


def run(
    experiment: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    *,
    out: str | Path | None = None,
    workers: int | None = None,
    report: bool = False,
    progress: bool = False,
) -> Result:
    """Runs an experiment over real MQTT, with the broker and the agents on this machine. See `replay`."""
    return _run(RUN, experiment, settings, out, workers, report, progress)


def compare(
    experiment: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    *,
    vary: Mapping[str, Iterable[object]] | None = None,
    seeds: int | None = None,
    out: str | Path | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    target_accuracy: float | str | None = None,
    train: bool = True,
    report: bool = False,
    progress: bool = False,
) -> Comparison:
    """Replays every combination of the varied values under every seed. See `replay` for the other arguments.

    A cell that fails stops no other, and raises nothing: look at `Comparison.failed`.

    Args:
        vary: Values by dotted key. The key "experiment" takes whole experiments.
        seeds: How many, counting up from the experiment's own. Default: that one alone.
        out: The comparison's folder. Cells that have finished there are not run again.
        workers: Cores to use. Default: all.
        cluster: The address of a Dask scheduler to run on instead.
        target_accuracy: Variants are compared on their carbon to reach it, such as 0.8. Default: the highest that all
            the competitive ones reached.

    Raises:
        Refused: No cell can run, or `out` holds something else.
    """
    policy = REPLAY if train else DRY_RUN
    _check_arguments(experiment, settings, progress)
    _refuse_code(vary)
    target = parse_target(target_accuracy)
    require(train or target is None, "Without training there is no accuracy to reach. Leave out the target.")
    grid = lay_out(experiment, vary or {}, settings or {}, seeds)
    folder = (_comparison_folder(grid, policy) if out is None else Path(out)).absolute()
    with contextlib.ExitStack() as stack:
        observer = ComparisonObserver()
        if progress:
            from lowtide.cli.progress import ComparisonDisplay

            observer = stack.enter_context(ComparisonDisplay.shown())
        run_grid(grid, policy, folder, observer, workers, cluster, target)
    comparison = read_comparison(folder)
    if (report or _has_report(folder)) and comparison.rows:
        write_report(folder)
    return comparison


def write_report(folder: str | Path, *, target_accuracy: float | str | None = None) -> Path:
    """Writes report.html for a run or a comparison, with its figures and tables, and returns the page's path."""
    from lowtide import report

    return report.write_report(Path(folder), target=parse_target(target_accuracy))


def _run(
    policy: RunPolicy,
    source: str | Path | None,
    settings: Mapping[str, object] | None,
    out: str | Path | None,
    workers: int | None,
    report: bool,
    progress: bool,
) -> Result:
    require(workers is None or workers >= 1, "workers must be at least 1.")
    _check_arguments(source, settings, progress)
    experiment = load_experiment(source, settings)
    folder = default_folder(_RUNS, source, experiment, policy) if out is None else Path(out)
    outdated = _has_report(folder) and not is_finished(folder)
    with contextlib.ExitStack() as stack:
        observer = Observer()
        if progress:
            from lowtide.cli.progress import RunDisplay

            observer = stack.enter_context(RunDisplay.shown())
        run_supervised(experiment, policy, folder, observer, workers)
    if report or outdated:
        write_report(folder)
    return read(folder)


def _comparison_folder(grid: Grid, policy: RunPolicy) -> Path:
    """The seeds are not in the name, so that more of them can be added."""
    identity = json.dumps([policy.kind, read_settings(grid.source, grid.fixed), grid.vary], sort_keys=True)
    return _RUNS / f"compare-{Path(grid.source or 'default').stem}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"


def _has_report(folder: Path) -> bool:
    """One that is there already must not be left to describe fewer rounds or cells than the folder holds."""
    return (folder / "report.html").exists()


def _check_arguments(experiment: object, settings: object, progress: object) -> None:
    require(
        isinstance(experiment, str | os.PathLike | None),
        "The first argument is an experiment's file or name. Give settings as settings={...}.",
    )
    require(isinstance(settings, Mapping | None), 'settings is a dict by dotted key, such as {"rounds": 5}.')
    require(not callable(progress), "progress is True or False. To follow a run, call lowtide.read on its folder.")
    _refuse_code(settings)


def _refuse_code(value: object) -> None:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _refuse_code(item)
    elif callable(value):
        name = getattr(value, "__name__", type(value).__name__)
        raise Refused(f"Code is named by its file, so that a run can resume and travel. Write 'FILE.py:{name}'.")
