"""Runs jobs on this machine. Each has a process of its own, so none can affect another."""

import importlib
import multiprocessing
import os
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkContext, ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from typing import TypeAlias

from lowtide.comparison.jobs import Advanced, CellJob, Ended, explain
from lowtide.runner.handle import Observer
from lowtide.runner.processes import follow_parent, process_context
from lowtide.runner.runs import run_experiment
from lowtide_coordinator.storage.progress import RoundRecord

Context: TypeAlias = ForkContext | ForkServerContext | SpawnContext

_SLOW_TO_IMPORT = [__name__, "lowtide.simulation.replay", "lowtide_core.learning.backends.torch.trainer"]


def warm_context(*, may_fork: bool = True) -> Context:
    """Its processes start with torch imported: as forks of this process or, failing that, of a server."""
    context = process_context()
    if may_fork and context.get_start_method() == "fork":
        for module in _SLOW_TO_IMPORT:
            importlib.import_module(module)
        return context
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return context
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(_SLOW_TO_IMPORT)
    return server


def run_here(jobs: Sequence[CellJob], cores: int, context: Context) -> Generator[Advanced | Ended, None, None]:
    """Closing the generator kills what is running, and a run can resume from that."""
    waiting = deque(jobs)
    running: dict[Connection, tuple[CellJob, BaseProcess]] = {}
    trainers = max(1, cores // max(1, len(jobs))) if context.get_start_method() == "fork" else 1
    try:
        while waiting or running:
            while waiting and len(running) < cores:
                receiver, sender = context.Pipe(duplex=False)
                job = waiting.popleft()
                child = context.Process(target=_run, args=(job, trainers, sender))
                with sender:
                    child.start()
                running[receiver] = job, child
            for ready in wait(list(running)):
                assert isinstance(ready, Connection)
                job, process = running[ready]
                news = _hear(ready, process)
                if isinstance(news, float):
                    yield Advanced(job, news)
                else:
                    process.join()
                    del running[ready]
                    ready.close()
                    yield Ended(job, news)
    finally:
        for receiver, (_, process) in running.items():
            process.kill()
            process.join()
            receiver.close()


def _hear(receiver: Connection, process: BaseProcess) -> float | str:
    """The share of its rounds that are done or, at the end, its error."""
    try:
        news: float | str = receiver.recv()
    except EOFError:
        process.join()
        code = process.exitcode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"Its process {how}.{' It may have run out of memory.' if code == -9 else ''}"
    return news


class _Relay(Observer):
    def __init__(self, sender: Connection, rounds: int) -> None:
        self._sender, self._rounds = sender, rounds

    def committed(self, round: RoundRecord, grams: float) -> None:
        self._sender.send((round.round + 1) / self._rounds)


def _run(job: CellJob, trainers: int, sender: Connection) -> None:
    follow_parent()
    if job.cache is not None:
        os.environ["LOWTIDE_CACHE"] = str(job.cache)
    try:
        run_experiment(job.experiment, job.policy, job.folder, _Relay(sender, job.experiment.rounds), trainers)
    except Exception as error:  # a user's model or data set can raise anything
        sender.send(explain(error))
    else:
        sender.send("")
