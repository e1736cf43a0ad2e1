"""The processes in which a replay's devices train."""

import contextlib
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_core.allocator import keep_freed_buffers
from lowtide_core.errors import Failed
from lowtide_core.processes.children import (
    follow_parent,
    how_it_ended,
    process_context,
    starting_children,
    usable_cores,
)
from lowtide_core.processes.watchdog import WATCHDOG, Watchdog

T = TypeVar("T")

_PIPE_BYTES = 1 << 20  # the most that Linux gives an ordinary user


class WorkerPool(Executor):
    """An executor that fills its workers' idle moments with background work."""

    def __init__(self, executor: Executor, workers: int) -> None:
        self._executor, self._workers = executor, workers
        self._lock = threading.RLock()  # futures end on a thread of the executor's
        self._running: set[Future[Any]] = set()
        self._waiting: deque[Callable[[], Any]] = deque()
        self._background: list[Future[Any]] = []

    def submit(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with self._lock:
            self._running.add(future := self._executor.submit(call, *args, **kwargs))
            future.add_done_callback(self._on_done)
        return future

    def start_when_idle(self, calls: Iterable[Callable[[], T]]) -> Callable[[], list[T]]:
        """Returns a function that waits for their results, which must be called before any more are started."""
        with self._lock:
            self._waiting, self._background = deque(calls), []
            self._fill()

        def results() -> list[T]:
            with self._lock:
                while self._waiting:
                    self._start_next()
            return [future.result() for future in self._background]

        return results

    def close(self) -> None:
        """Drops the background work that has not begun."""
        with self._lock:
            self._waiting.clear()

    def _on_done(self, future: Future[Any]) -> None:
        if future.cancelled() or isinstance(future.exception(), BrokenExecutor):  # the executor may hold its own lock
            return
        with self._lock, contextlib.suppress(BrokenExecutor):
            self._running.discard(future)
            self._fill()

    def _fill(self) -> None:
        """It leaves one core to this process, which is at its busiest when the workers have nothing else to do."""
        while self._waiting and len(self._running) < self._workers - self._running.issubset(self._background):
            self._start_next()

    def _start_next(self) -> None:
        self._background.append(future := self._executor.submit(self._waiting.popleft()))
        self._running.add(future)
        future.add_done_callback(self._on_done)


def _start_worker(watchdog: Watchdog) -> None:
    follow_parent(watchdog)
    keep_freed_buffers()


def _widen_pipes(pool: Any) -> None:
    """Through Linux's 64 KiB, a worker would wait for this process a dozen times for each small model."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):  # a system may allow less
            for queue in (pool._call_queue, pool._result_queue):
                fcntl.fcntl(queue._writer.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


@contextlib.contextmanager
def worker_pool(resolved: ResolvedExperiment, workers: int | None) -> Iterator[WorkerPool | None]:
    experiment = resolved.experiment
    busiest = experiment.selection.widened.per_round if resolved.mode.sleeps else experiment.fleet.devices
    if resolved.workload.computes_elsewhere:
        threads = ThreadPoolExecutor(count := min(workers or usable_cores(), experiment.fleet.devices))
        try:
            yield WorkerPool(threads, count)
        finally:  # those processes are killed next, which ends any call
            threads.shutdown(wait=False, cancel_futures=True)
        return
    count = min(workers or usable_cores(), busiest)
    context = process_context()
    # A fresh interpreter takes seconds to start, and on a GPU gains nothing, so it must be asked for.
    if count == 1 or not resolved.policy.trains or (workers is None and context.get_start_method() != "fork"):
        yield None
        return
    pool = ProcessPoolExecutor(count, context, _start_worker, (WATCHDOG,))
    _widen_pipes(pool)
    processes = pool._processes
    try:
        with starting_children(context):  # all of them now, while this process is small
            starting = [pool.submit(int) for _ in range(count)]
        starting[0].result()
        with contextlib.closing(WorkerPool(pool, count)) as workers_pool:
            yield workers_pool
    except BrokenExecutor as error:
        pool.shutdown()  # it terminates the other workers
        code = next((p.exitcode for p in processes.values() if p.exitcode != -signal.SIGTERM), -signal.SIGTERM)
        raise Failed(f"A process that was training the model {how_it_ended(code)}.") from error
    except BaseException:
        for process in list(processes.values()):  # a training may have minutes to go
            process.kill()
        # One may have died halfway through a result, whose rest the pool awaits while any end can still write.
        pool._result_queue._writer.close()  # type: ignore[attr-defined]
        raise
    finally:
        pool.shutdown(cancel_futures=True)
