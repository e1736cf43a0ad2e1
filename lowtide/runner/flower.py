"""Keeps a Flower app's processes for as long as its run is open."""

import contextlib
import secrets
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import safetensors.numpy

from lowtide.runner.working_folder import working_folder
from lowtide_coordinator.modes.flower.server_app import ServerApp
from lowtide_coordinator.storage.folder import RunFolder
from lowtide_core import seeds
from lowtide_core.files import write_atomically
from lowtide_core.flower.app import App, find_python
from lowtide_core.flower.client import ClientProcesses
from lowtide_core.flower.process import Setup
from lowtide_core.grid.clock import parse_duration
from lowtide_core.learning.workloads.flower import FlowerWorkload
from lowtide_core.runtime.blob_store import BlobStore, FolderBlobStore

_SEED = "seed"  # its key in the journal


@contextlib.contextmanager
def hosting_app(folder: RunFolder) -> Iterator[ServerApp | None]:
    """Gives the run's simulated devices the ClientApp too. Raises Refused if either half does not load.

    Yields None after the last round: an app that was only loaded again could empty the files that it had written.
    """
    resolved, path = folder.resolved, folder.path.absolute()
    experiment, policy, settings = resolved.experiment, resolved.policy, resolved.experiment.flower
    app, journal = App.read(Path(str(settings.app))), FolderBlobStore(folder.scratch.absolute() / "journal")
    with contextlib.ExitStack() as stack:
        put_back = stack.enter_context(working_folder(working := path / "app", app.folder, folder.scratch / "app"))
        if folder.store.progress().ended:
            yield None
            return
        python, config = find_python(settings.python, app.folder, "flower.python"), app.run_config(settings.config)
        setup = Setup(python, str(app.folder), app.server, app.client, config, str(working), str(path / "app.log"))
        if sys.platform == "linux" and not policy.real_devices:
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix="lowtide-"))
            setup = replace(setup, fork_server=f"{private}/fork")
        seed = (
            _secret_seed(journal)
            if policy.real_devices
            else int(seeds.stream(experiment.seed, "flower").integers(1 << 62))
        )
        if folder.store.progress().incarnation:
            with Path(setup.log).open("a") as log:
                print("Lowtide resumes the run: the ServerApp starts again, and gets its earlier replies.", file=log)
        setup = replace(setup, seed=seed, rounds=experiment.rounds, selects=not resolved.strategy.needs_app)
        server = ServerApp(replace(setup, role="server"), journal, put_back)
        stack.callback(server.close)
        stack.callback(_save_after_failure, server, path)
        folder.add_version("flwr", server.version)
        if not policy.real_devices:
            timeout_s = parse_duration(experiment.timing.timeout) if experiment.timing.timeout else float("inf")
            stack.callback((client := ClientProcesses(setup, timeout_s)).close)
            client.check()
            assert isinstance(resolved.workload, FlowerWorkload)
            folder.resolved = replace(resolved, workload=replace(resolved.workload, client=client))
        yield server


def _save_after_failure(server: ServerApp, folder: Path) -> None:
    """The error may be in the app's very last line."""
    if model := server.arrays_at_failure:
        write_atomically(folder / "model.safetensors", safetensors.numpy.save(model), durable=True)


def _secret_seed(journal: BlobStore) -> int:
    """Devices know the experiment's seed, and with it could take the server's noise out of the model."""
    if _SEED not in journal.keys():  # noqa: SIM118
        journal.put(_SEED, secrets.token_bytes(16), durable=True)
    seed = journal.get(_SEED)
    assert isinstance(seed, bytes)
    return int.from_bytes(seed)
