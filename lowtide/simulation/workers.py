"""The processes in which a replay's devices train."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor

from lowtide.runner.processes import follow_parent, process_context, usable_cores
from lowtide_coordinator.config.resolved import ResolvedExperiment


@contextlib.contextmanager
def worker_pool(resolved: ResolvedExperiment, workers: int | None) -> Iterator[Executor | None]:
    experiment = resolved.experiment
    busiest = experiment.selection.per_round if resolved.mode.sleeps else experiment.fleet.devices
    count = min(workers or usable_cores(), busiest)
    context = process_context()
    # A fresh interpreter takes seconds to start, and on a GPU gains nothing, so it must be asked for.
    if count == 1 or not resolved.policy.trains or (workers is None and context.get_start_method() != "fork"):
        yield None
        return
    pool = ProcessPoolExecutor(count, context, follow_parent)
    try:
        pool.submit(int).result()  # starts the workers now, while this process is small
        yield pool
    except BaseException:
        for process in list(pool._processes.values()):  # a training may have minutes to go
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
