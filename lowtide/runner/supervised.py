"""Runs an experiment that has users' code in a child process, which can be timed out."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.storage.folder import record_stop
from lowtide_coordinator.storage.summary import Summary
from lowtide_core.plugins import names_code
from lowtide_core.processes.supervisor import Crashed, supervise
from lowtide_core.runtime.policy import RunPolicy
from lowtide_core.settings import as_table


def run_supervised(
    experiment: Experiment, policy: RunPolicy, out: Path, observer: Observer, workers: int | None = None
) -> Summary:
    run = functools.partial(run_experiment, experiment, policy, out, workers=workers)
    return supervise_run(run, experiment, policy, out, observer)


def supervise_run(
    run: Callable[[Observer], Summary], experiment: Experiment, policy: RunPolicy, out: Path, observer: Observer
) -> Summary:
    """A live run also moves out of a thread that has an event loop already, as a notebook's has."""
    if not names_code(as_table(experiment)) and not (policy.real_time and _has_event_loop()):
        return run(observer)
    with recording_stop(out):
        return supervise(run, observer)


@contextlib.contextmanager
def recording_stop(out: Path) -> Iterator[None]:
    """Writes the summary and the ledger of a run whose process was killed before it could."""
    before = _summarised_at(out)
    try:
        yield
    except (Crashed, KeyboardInterrupt) as error:
        if _summarised_at(out) != before:  # or the process never opened that folder
            record_stop(out, error)
        raise


def _summarised_at(out: Path) -> int | None:
    with contextlib.suppress(OSError):
        return (out / "summary.json").stat().st_mtime_ns
    return None


def _has_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False
