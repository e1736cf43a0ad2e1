"""Runs an experiment on a testbed's enrolled devices."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowtide.config.defaults import resolve
from lowtide.config.experiment_file import read_settings
from lowtide.runner.handle import Observer, RunHandle, open_run
from lowtide.runner.live import coordinate
from lowtide.runner.runs import default_folder
from lowtide.testbed.folder import Testbed
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.storage.record import Record
from lowtide_coordinator.storage.summary import Summary
from lowtide_core.errors import Refused, require
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.policy import TESTBED
from lowtide_core.settings import TomlTable, merged


def run_on_testbed(
    testbed: Testbed,
    source: str | Path | None,
    settings: Mapping[str, Any],
    out: Path | None,
    observer: Observer,
    host: str | None = None,
) -> tuple[Summary, Path]:
    """The summary, and the folder that holds the run."""
    devices, endpoint = testbed.devices(), testbed.endpoint(COORDINATOR, host)
    require(devices, f"{testbed.path} has no devices. Enrol one: lowtide enroll {testbed.path} DEVICE --out FILE")

    def drive(handle: RunHandle) -> None:
        testbed.note_run(handle.folder.path)
        if not handle.folder.store.progress().fleet_joined:
            observer.notice(_awaited(handle.resolved.experiment, len(devices)))
        asyncio.run(coordinate(handle, endpoint, devices))

    with testbed.sole("coordinator"):
        experiment, out = _find_run(testbed, source, read_settings(source, settings), out)
        return open_run(prepare(experiment, TESTBED), out, observer, drive), out


def _find_run(
    testbed: Testbed, source: str | Path | None, table: TomlTable, out: Path | None
) -> tuple[Experiment, Path]:
    """A run keeps the size that it began with, so enrolling or revoking does not stop it from being resumed."""

    def folder_for(experiment: Experiment) -> Path:
        return out or default_folder(testbed.path / "runs", source, experiment, TESTBED)

    if (begun := out or testbed.latest_run()) is not None:
        with contextlib.suppress(Refused), Record.open(begun) as record:
            stored = record.description()
            size, per_round = stored.experiment["fleet"]["devices"], stored.experiment["selection"]["per_round"]
            earlier = stored.format == 1 and per_round == min(4, size)  # its default on a testbed
            experiment = resolve(merged({"selection": {"per_round": per_round}} if earlier else {}, table), size)
            if (folder := folder_for(experiment)).resolve() == begun.resolve():
                return experiment, folder
    experiment = resolve(table, len(testbed.devices()))
    return experiment, folder_for(experiment)


def _awaited(experiment: Experiment, enrolled: int) -> str:
    size, who = experiment.fleet.devices, f"the {enrolled} enrolled device(s)"
    if enrolled != size:
        who = f"{'the first ' * (enrolled > size)}{size} devices (fleet.devices), with {enrolled} enrolled"
    return f"Waiting up to {experiment.timing.join} (timing.join) for {who}. `lowtide status` shows who has come."
