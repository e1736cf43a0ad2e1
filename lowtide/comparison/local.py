"""Runs jobs on this machine. Each has a process of its own, so none can affect another."""

import functools
import os
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from lowtide.comparison.jobs import Advanced, CellJob, Ended
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_coordinator.storage.folder import record_stop
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.summary import Summary
from lowtide_core.errors import Failed, Refused
from lowtide_core.processes.children import Context
from lowtide_core.processes.supervisor import Crashed, Supervised


def run_here(jobs: Sequence[CellJob], cores: int, context: Context) -> Generator[Advanced | Ended, None, None]:
    """Closing the generator kills what is running, and a run can resume from that."""
    waiting, news = deque(jobs), deque[Advanced | Ended]()
    running: dict[Supervised[Summary], CellJob] = {}
    trainers = max(1, cores // max(1, len(jobs))) if context.get_start_method() == "fork" else 1
    try:
        while waiting or running:
            while waiting and len(running) < cores:
                job = waiting.popleft()
                running[Supervised(functools.partial(_run, job, trainers), _Progress(job, news), context)] = job
            Supervised.wait_for_any(running)
            for child in [child for child in running if child.poll()]:
                child.close()
                news.append(_ended(child, running.pop(child)))
            while news:
                yield news.popleft()
    finally:
        for child in running:
            child.close()
        for job in running.values():
            record_stop(job.folder, KeyboardInterrupt())


def _ended(child: Supervised[Summary], job: CellJob) -> Ended:
    try:
        child.result()
    except (Refused, Failed, KeyboardInterrupt) as error:
        if isinstance(error, Crashed):
            record_stop(job.folder, error)
        return Ended(job, str(error) or "Its process was stopped by a signal.")
    return Ended(job)


@dataclass
class _Progress(Observer):
    job: CellJob
    news: deque[Advanced | Ended]

    def committed(self, round: RoundRecord, grams: float) -> None:
        self.news.append(Advanced(self.job, (round.round + 1) / self.job.experiment.rounds))


def _run(job: CellJob, trainers: int, observer: Observer) -> Summary:
    if job.cache is not None:
        os.environ["LOWTIDE_CACHE"] = str(job.cache)
    return run_experiment(job.experiment, job.policy, job.folder, observer, trainers)
