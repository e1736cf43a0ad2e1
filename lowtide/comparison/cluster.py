"""Runs jobs on a Dask cluster that shares no folder with this machine: files go out, and run folders come back."""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import shutil
import socket
import tempfile
from collections.abc import Callable, Generator, Sequence
from importlib.metadata import version
from pathlib import Path

from distributed import Client, Future, KilledWorker, Worker, WorkerPlugin, as_completed, get_worker
from distributed.utils import silence_logging_cmgr

from lowtide.comparison.input_bundle import InputBundle, bundle_inputs, pack, unpack
from lowtide.comparison.jobs import CellJob, Ended, explain
from lowtide.comparison.local import run_here
from lowtide.runner.supervised import warm_context
from lowtide_coordinator.storage.description import differences
from lowtide_coordinator.storage.record import DATABASE
from lowtide_coordinator.storage.store import Store
from lowtide_core.errors import Failed, Refused, require

_CONNECT_S = 15


def run_on_cluster(
    jobs: Sequence[CellJob], address: str, notice: Callable[[str], None]
) -> Generator[Ended, None, None]:
    """Each thread of a worker takes one job. Dask gives a lost worker's jobs to another."""
    # The same command takes the same name, and so replaces what a killed client left on the scheduler.
    place = f"{socket.gethostname()} {jobs[0].folder.resolve().parent}"
    name = f"lowtide-{hashlib.sha256(place.encode()).hexdigest()[:16]}"
    delivery = _Delivery(bundle_inputs(jobs))
    # Dask would log a traceback for each fault that is reported here in a sentence.
    with silence_logging_cmgr(logging.CRITICAL), _connect(address) as client:
        try:
            _deliver(client, delivery, name)
            threads = sum(client.nthreads().values())
            notice(f"The cluster has {threads} thread(s)." if threads else "Waiting for the cluster's first worker.")
            calls = ((functools.partial(_run, job, name, version("lowtide")), job) for job in jobs)
            futures = {client.submit(call, pure=False): job for call, job in calls}
            for future in as_completed(list(futures), loop=client.loop):  # type: ignore[no-untyped-call]
                if future.status not in ("cancelled", "lost"):
                    yield _receive(future, futures.pop(future))
                    future.release()
            if futures:
                raise Failed(f"The scheduler at {address} went away. The same command resumes it.")
        finally:
            if client.status == "running":
                with contextlib.suppress(OSError, ValueError):  # it may be gone, or never have been registered
                    client.unregister_worker_plugin(name)


def _connect(address: str) -> Client:
    try:
        return Client(address, timeout=_CONNECT_S, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as error:
        raise Refused(
            f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, "
            "and give the address that it prints."
        ) from None


def _deliver(client: Client, delivery: "_Delivery", name: str) -> None:
    try:
        client.register_plugin(delivery, name=name)
    except Exception as error:  # whatever a worker raised
        raise Failed(
            f"The cluster could not take the comparison's files: {explain(error)}. "
            "Its scheduler and every worker need this version of Lowtide."
        ) from error


class _Delivery(WorkerPlugin):
    """The scheduler hands it to every worker, also to one that joins later."""

    def __init__(self, bundle: InputBundle) -> None:
        self.bundle = bundle
        self.withdrawn = False

    async def setup(self, worker: Worker) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="lowtide-", dir=worker.local_directory))
        await asyncio.to_thread(unpack, self.bundle.archive, self.root)

    async def teardown(self, worker: Worker) -> None:
        self.withdrawn = True
        await asyncio.to_thread(shutil.rmtree, self.root, ignore_errors=True)


def _run(job: CellJob, name: str, wanted_version: str) -> bytes | str:
    """On a worker. Returns the run's folder as an archive, or why there is none."""
    if version("lowtide") != wanted_version:
        return f"The worker has Lowtide {version('lowtide')}. Install {wanted_version} there."
    worker = get_worker()
    delivery = worker.plugins[name]
    assert isinstance(delivery, _Delivery)
    with tempfile.TemporaryDirectory(dir=worker.local_directory) as scratch:
        here = delivery.bundle.relocate(job, delivery.root, Path(scratch))
        with contextlib.closing(run_here([here], 1, warm_context(here.experiment, may_fork=False))) as events:
            for event in events:
                if delivery.withdrawn:
                    return "The comparison was stopped."
                if isinstance(event, Ended) and event.error:
                    return event.error
        return pack({".": here.folder})


def _receive(future: "Future[bytes | str]", job: CellJob) -> Ended:
    try:
        outcome = future.result()
    except KilledWorker:
        return Ended(job, "Every worker that took this cell was lost.")
    except Exception as error:  # whatever a worker raised
        return Ended(job, explain(error))
    if isinstance(outcome, str):
        return Ended(job, outcome)
    with tempfile.TemporaryDirectory(prefix=".arriving-", dir=job.folder.parent) as scratch:
        arrived = Path(scratch, "run")
        unpack(outcome, arrived)
        try:
            _adopt(arrived, job)
        except Refused as error:
            return Ended(job, explain(error))
        shutil.rmtree(job.folder, ignore_errors=True)  # what an earlier attempt on this machine left unfinished
        arrived.rename(job.folder)
    return Ended(job)


def _adopt(folder: Path, job: CellJob) -> None:
    """Gives the run this machine's paths, once its hashes show that the worker read the same files."""
    wanted = job.describe()
    with Store(folder / DATABASE, resumable=True) as store:
        description = dataclasses.replace(store.description(), experiment=wanted.experiment)
        found = differences(description, wanted)
        require(not found, f"The worker ran something else: {'; '.join(found)}.")
        text = json.dumps(dataclasses.asdict(description), indent=2)
        store.set_value("description", text)
    (folder / "experiment.json").write_text(f"{text}\n", encoding="utf-8")
