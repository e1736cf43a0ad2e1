"""Runs an experiment on a testbed's enrolled devices."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lowtide.config.defaults import resolve
from lowtide.config.experiment_file import read_settings
from lowtide.config.legacy import as_begun
from lowtide.monitoring.collector import collecting
from lowtide.runner.handle import Observer, RunHandle, open_run
from lowtide.runner.live import coordinate
from lowtide.runner.runs import default_folder
from lowtide.runner.supervised import supervise_run
from lowtide.service.queue import is_served
from lowtide.testbed.code import with_code
from lowtide.testbed.folder import Testbed
from lowtide.testbed.grid import DefaultGrid
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.config.resolved import ResolvedExperiment, prepare
from lowtide_coordinator.storage.description import changed_settings
from lowtide_coordinator.storage.extension import with_rounds_of
from lowtide_coordinator.storage.record import Record
from lowtide_coordinator.storage.summary import Summary
from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.grid.spec import SignalSpec
from lowtide_core.mqtt import event_loop
from lowtide_core.mqtt.connection import Endpoint
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.policy import TESTBED
from lowtide_core.settings import TomlTable, as_table, merged, parse_table


def run_on_testbed(
    testbed: Testbed,
    source: str | Path | None,
    settings: Mapping[str, Any],
    out: Path | None,
    observer: Observer,
    host: str | None = None,
    *,
    tensorboard: bool = False,
) -> tuple[Summary, Path]:
    """The summary, and the folder that holds the run."""
    cure = f"Queue the run instead: lowtide submit {testbed.path} EXPERIMENT --wait"
    require(not is_served(testbed), f"`lowtide serve` is running, and gives out the devices. {cure}")
    with testbed.sole("coordinator"):
        table = read_settings(source, settings, out or testbed.path / "runs")
        devices, is_limited = choose_devices(testbed, table), any(_limits(table))
        begun = _find_begun_run(testbed, source, table, out)
        experiment, out, grid = begun or _new_run(testbed, source, table, out, len(devices))
        if grid is not None:
            observer.notice(f"The server's grid is {grid}. The setting server.grid names another.")
        run = functools.partial(_run, testbed, experiment, out, devices, is_limited, host)
        return supervise_run(run, experiment, TESTBED, out, observer, tensorboard=tensorboard), out


def _run(
    testbed: Testbed,
    experiment: Experiment,
    out: Path,
    devices: list[str],
    is_limited: bool,
    host: str | None,
    observer: Observer,
) -> Summary:
    endpoint = testbed.endpoint(COORDINATOR, host)
    with collecting(testbed, host, observer.notice):
        parts = testbed, experiment, out, devices, endpoint, coordinate
        return drive_on_testbed(*parts, observer, has_neighbours=is_limited)


def drive_on_testbed(
    testbed: Testbed,
    experiment: Experiment,
    out: Path,
    devices: Sequence[str],
    endpoint: Endpoint,
    driver: Callable[[RunHandle, Endpoint, Sequence[str]], Coroutine[Any, Any, None]],
    observer: Observer,
    *,
    has_neighbours: bool = True,
) -> Summary:
    """Begins or resumes one run in this process, for `lowtide coordinator` and for `lowtide serve` alike."""

    def drive(handle: RunHandle) -> None:
        testbed.note_run(handle.folder.path)
        handle.has_neighbours = has_neighbours
        if not handle.folder.store.progress().fleet_joined:
            observer.notice(_awaited(handle.resolved.experiment, len(devices)))
        event_loop.run(driver(handle, endpoint, devices))

    resolved = with_code(_prepare(testbed, as_begun(experiment, out)), testbed, devices, observer.notice)
    return open_run(resolved, out, observer, drive)


def matching(enrolled: Mapping[str, Collection[str]], tags: Collection[str], names: Collection[str]) -> list[str]:
    """Of the enrolled devices with their tags, those that have all of `tags` and are among any `names`."""
    tagged = (name for name, own in enrolled.items() if _has_tags(own, tags))
    return [name for name in tagged if name in names or not names]


def _has_tags(own: Collection[str], tags: Collection[str]) -> bool:
    """In any case, since a spreadsheet capitalises what is typed into an inventory."""
    return {*map(str.casefold, tags)} <= {*map(str.casefold, own)}


def choose_devices(
    testbed: Testbed, table: TomlTable, enrolled: Mapping[str, Collection[str]] | None = None
) -> list[str]:
    """Those that the settings allow. Refused if there is none, or if a name or a tag fits none."""
    tags, names = _limits(table)
    if enrolled is None:
        enrolled = {name: testbed.enrolment(name).tags if tags else () for name in testbed.devices()}
    require(enrolled, f"{testbed.path} has no devices. Enrol one: lowtide enroll {testbed.path} DEVICE --out FILE")
    known = {tag for own in enrolled.values() for tag in own}
    for tag in tags:
        cure = suggestion(tag, known) if known else "`lowtide enroll --tag` gives a device one."
        require(_has_tags(known, [tag]), f"fleet.tags has {tag!r}, and no enrolled device does. {cure}")
    chosen = matching(enrolled, tags, names)
    for name in names:
        require(name in enrolled, f"fleet.names has {name!r}, which is not enrolled. {suggestion(name, enrolled)}")
        require(name in chosen, f"fleet.names has {name}, which lacks one of fleet.tags. Leave one of the two out.")
    require(chosen, f"No device has all of fleet.tags: {', '.join(tags)}. Give fewer.")
    return chosen


def _limits(table: TomlTable) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The tags and names. They are read ahead of the other settings, whose defaults depend on the fleet's size."""
    given = {key: table["fleet"][key] for key in ("tags", "names") if _is_set(table, "fleet", key)}
    fleet = parse_table({"fleet": given}, Experiment).fleet
    return fleet.tags, fleet.names


class _Run(NamedTuple):
    experiment: Experiment
    folder: Path
    grid: DefaultGrid | None  # the server's, unless the experiment names it


def _new_run(testbed: Testbed, source: str | Path | None, table: TomlTable, out: Path | None, devices: int) -> _Run:
    table, grid = with_default_grid(testbed, table)
    experiment = resolve(table, devices)
    return _Run(experiment, out or _default_folder(testbed, source, experiment), grid)


def with_default_grid(testbed: Testbed, table: TomlTable) -> tuple[TomlTable, DefaultGrid | None]:
    """A grid that the experiment gives the fleet is also the server's, unless the testbed was told its own."""
    grid = testbed.grid()
    named = _is_set(table, "server", "grid") or (grid.guessed and _is_set(table, "fleet", "grids"))
    defaults = {"fleet": {"grids": [grid.source]}, "server": {} if named else {"grid": grid.source}}
    return merged(defaults, table), None if named else grid


def _find_begun_run(testbed: Testbed, source: str | Path | None, table: TomlTable, out: Path | None) -> _Run | None:
    """A run keeps the size and the grids that it began with, whatever has happened to the testbed since."""
    for begun in [out] if out else filter(None, [testbed.latest_run(), *sorted((testbed.path / "runs").glob("*"))]):
        with contextlib.suppress(Refused), Record.open(begun) as record:
            if out is None and not record.can_resume():
                continue
            stored = record.description()
            fleet, server, selection = (stored.experiment[key] for key in ("fleet", "server", "selection"))
            kept: TomlTable = {"fleet": {"grids": fleet["grids"]}, "server": {"grid": server["grid"]}}
            if stored.format == 1 and selection["per_round"] == min(4, fleet["devices"]):  # its default on a testbed
                kept["selection"] = {"per_round": selection["per_round"]}
            experiment = resolve(merged(kept, table), fleet["devices"])
            wanted = as_table(experiment)
            if changed_settings(with_rounds_of(stored, wanted) if out else stored, wanted, TESTBED.kind):
                continue
            if (folder := out or _default_folder(testbed, source, experiment)).resolve() == begun.resolve():
                grid = DefaultGrid(experiment.server_grid, "which the run began with")
                return _Run(experiment, folder, None if _is_set(table, "server", "grid") else grid)
    return None


def _prepare(testbed: Testbed, experiment: Experiment) -> ResolvedExperiment:
    """If the folder has moved since the run began, its trace is read where it is now. The run checks its hash."""
    source, own = experiment.server_grid, os.path.normpath(str(testbed.settings.grid))
    if not str(source).endswith(os.sep + own) or SignalSpec.parse(str(source)).files():
        return prepare(experiment, TESTBED)
    moved = prepare(replace(experiment, server=replace(experiment.server, grid=testbed.grid().source)), TESTBED)
    return replace(moved, experiment=experiment, signals={source: moved.signals[moved.experiment.server_grid]})


def _default_folder(testbed: Testbed, source: str | Path | None, experiment: Experiment) -> Path:
    return default_folder(testbed.path / "runs", source, experiment, TESTBED)


def _is_set(table: TomlTable, section: str, key: str) -> bool:
    return isinstance(table.get(section), dict) and key in table[section]


def _awaited(experiment: Experiment, enrolled: int) -> str:
    size, who = experiment.fleet.devices, f"the run's {enrolled} device(s)"
    if enrolled != size:
        who = f"{'the first ' * (enrolled > size)}{size} devices (fleet.devices), with {enrolled} enrolled"
    return f"Waiting up to {experiment.timing.join} (timing.join) for {who}. `lowtide status` shows who has come."
