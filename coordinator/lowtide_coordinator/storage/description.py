"""Describes a run for its record, and tells one experiment from another."""

import dataclasses
import hashlib
import itertools
import json
import math
import platform
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import numpy as np

from lowtide_coordinator.config.experiment import ServerRatios
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.privacy.checks import privacy_notes
from lowtide_coordinator.privacy.secure_checks import secure_aggregation_notes
from lowtide_coordinator.storage.record import FORMAT, Description, Record
from lowtide_coordinator.storage.store import Store
from lowtide_core import __version__, hub
from lowtide_core.accounting.cost import CustomWork
from lowtide_core.accounting.units import HOUR_S
from lowtide_core.file_ref import named_files
from lowtide_core.files import read_bytes
from lowtide_core.format_1 import mark_traces
from lowtide_core.learning.workloads.custom import CustomWorkload
from lowtide_core.plugins import imported_files, names_code
from lowtide_core.protocol import records
from lowtide_core.runtime.policy import POLICIES, RunKind
from lowtide_core.settings import as_table

# Time-outs may change when a run is resumed, and data may move, without the experiment becoming another.
_FREE_TO_CHANGE = ("timing.deadline", "timing.join", "timing.timeout", "data.dir", "flower.python", "notes")
_FREE_KEYS = (
    "coefficients",
    "args",
    "lora",
    "optimizer_args",
    "config",
    "node_config",
)  # tables in which an added key is a difference
_MAX_GRID_VALUES = 10_000
APP_CODE = "app's code"  # the name of that hash


def describe(resolved: ResolvedExperiment) -> Description:
    experiment = resolved.experiment
    layout = APP_CODE if experiment.flower.app else "model layout"
    hashes = {layout: resolved.config.model_spec.fingerprint, "data": resolved.workload.data_sha256()}
    hashes["model.start_from"] = resolved.start.sha256
    hashes |= {f"grid {signal.info.label}": signal.info.sha256 for signal in resolved.signals.values()}
    hashes |= {f"profile {p.name}": hashlib.sha256(records.pack(p)).hexdigest() for p in resolved.profiles}
    for key, ref, _, paths in named_files(experiment):
        if ref.hashed and not paths[0].is_dir():
            hashes[f"{key} file"] = hashlib.sha256(b"".join(read_bytes(path, 1 << 30) for path in paths)).hexdigest()
            for name, source in imported_files(paths[0]).items():
                hashes[f"{key} import {name}"] = hashlib.sha256(source).hexdigest()
    if hub.is_pretrained(experiment.model.name):
        hashes["pretrained model"] = resolved.workload.spec.fingerprint
    size = resolved.workload.work_size(resolved.workload.typical_samples)
    return Description(
        FORMAT,
        resolved.policy.kind,
        as_table(experiment),
        {name: digest for name, digest in hashes.items() if digest},
        [dataclasses.asdict(signal.info) for signal in resolved.signals.values()],
        resolved.config.clock.start,
        [*resolved.warnings, *_notes(resolved)],
        {"python": platform.python_version(), "lowtide": __version__} | {n: version(n) for n in ("torch", "numpy")},
        resolved.mode.describe(resolved),
        [experiment.data.first_round(stage) for stage in range(len(experiment.data.stages))],
        resolved.config.accounting,
        {name: [each.low, each.central, each.high] for name, each in resolved.coefficients.items()},
        [(profile.hardware, profile.cost(size).seconds) for profile in resolved.profiles],
    )


def differences(stored: Description, wanted: Description) -> list[str]:
    """Format 1 hashed profiles as records that had fewer fields, and read a function's torch Dataset whole."""
    data = stored.experiment["data"]
    outdated = ("profile ", *(["data"] if names_code([data["dataset"], data.get("stages")]) else []))
    hashes = {name: h for name, h in stored.hashes.items() if stored.format > 1 or not name.startswith(outdated)}
    found = changed_settings(stored, wanted.experiment, wanted.kind)
    return found or [f"its {name} has changed" for name, h in hashes.items() if wanted.hashes.get(name) != h]


def changed_settings(stored: Description, experiment: dict[str, Any], kind: RunKind) -> list[str]:
    """A key that only the newer experiment has came with an upgrade, and is no difference."""
    tables = stored.experiment, experiment
    before, after = (dict(_flatten(mark_traces(table) if stored.format == 1 else table)) for table in tables)
    if stored.accounting == "savazzi":  # there, to set a ratio to its default changes nothing
        for settings, (key, default) in itertools.product((before, after), ServerRatios()._asdict().items()):
            settings[f"server.{key}"] = default if (value := settings.get(f"server.{key}")) is None else value
    return [f"it was made by `lowtide {POLICIES[stored.kind].command}`"] * (stored.kind != kind) + [
        f"{key} was {json.dumps(value)} and is now {json.dumps(after.get(key))}"
        for key, value in before.items()
        if value != after.get(key) and key not in _FREE_TO_CHANGE
    ]


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and key not in _FREE_KEYS:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _notes(resolved: ResolvedExperiment) -> Iterator[str]:
    yield from (signal.info.describe() for signal in resolved.signals.values() if signal.info.origin != "constant")
    yield from filter(None, (signal.stale for signal in resolved.signals.values()))
    links = " and ".join(dict.fromkeys(f"'{kind.link.name}'" for kind in resolved.links.kinds))
    if resolved.config.accounting == "savazzi":
        yield f"The accounting is that of Savazzi et al., whose link {links} is a scenario."
    else:
        yield f"Traffic is modelled from the bytes sent, with published figures for {links}."
    if resolved.availability is not None:
        yield resolved.availability.describe(resolved.experiment.fleet.devices)
    if resolved.strategy.foreseeable and resolved.batteries_may_run_low:
        yield "A battery may run low, so no round can be planned ahead: every available device checks in for each."
    if resolved.experiment.server.meter and not resolved.policy.real_time:
        yield "A replay does not read server.meter, so the server's work is modelled."
    if frozen_bytes := resolved.config.model_spec.frozen_bytes:
        size = f"{frozen_bytes / 1e6:,.0f}" if frozen_bytes >= 1e7 else f"{frozen_bytes / 1e6:.2g}"
        if resolved.config.base_bytes:
            yield f"Each device's download of the model's frozen parameters ({size} MB) is counted once."
        elif not resolved.experiment.is_one_shot:  # random features are drawn from the seed
            yield (
                f"The model's frozen parameters ({size} MB) are taken to be installed on each device beforehand, "
                "so their download is not counted."
                + " Where a device has to fetch them, it is."
                * resolved.policy.real_devices
            )
    if (step := resolved.config.model_spec.step) and step.assumed:
        yield "The model's training step failed on a batch of zeros, so it is counted as three forward passes."
    if work := resolved.config.model_spec.work:
        yield from _work_notes(work, resolved)
    if resolved.by_cohort:
        yield "Devices that are alike share their ledger rows until they are first selected (fleet.cohorts)."
    yield from resolved.mode.notes(resolved)
    yield from secure_aggregation_notes(resolved)
    yield from privacy_notes(resolved)
    if resolved.strategy.caveat:
        yield resolved.strategy.caveat


def _work_notes(work: CustomWork, resolved: ResolvedExperiment) -> Iterator[str]:
    if recorded := [profile.name for profile in resolved.profiles if profile.has(work)]:
        yield f"The workload's energy comes from a recording of it in the profile(s) {', '.join(recorded)}."
    if work.origin == "unknown":
        yield "Each device sized the workload's work in a trial of its own. Setting workload.macs gives all one figure."
    elif len(recorded) < len(resolved.profiles):
        pin = f" Another machine may find another figure; workload.macs = {work.macs} pins this one."
        steps = f" and {work.steps:.3g} steps" * bool(work.steps)
        yield (
            f"The workload's work is {work.how}: {work.macs:,} multiply-accumulates{steps} for each sample."
            + pin * (work.origin == "calibrated")
        )


def stored_work(record: Record) -> CustomWork | None:
    return CustomWork(**json.loads(text)) if (text := record.value("work")) else None


def with_stored_work(resolved: ResolvedExperiment, store: Store) -> ResolvedExperiment:
    """A run keeps the size that it first found for a user's workload, also when another machine resumes it."""
    spec, workload = resolved.config.model_spec, resolved.workload
    if spec.work is not None and stored_work(store) is None:
        store.set_value("work", json.dumps(dataclasses.asdict(spec.work)))
    if not isinstance(workload, CustomWorkload):
        return resolved
    spec = dataclasses.replace(spec, work=stored_work(store))
    config = dataclasses.replace(resolved.config, model_spec=spec)
    return dataclasses.replace(resolved, workload=dataclasses.replace(workload, spec=spec), config=config)


def grid_hours(resolved: ResolvedExperiment) -> str:
    """Each grid over the run's span, as JSON, so that a report needs no trace. Services forbid passing theirs on."""
    start, end = resolved.config.clock.interval(0, resolved.config.rounds)
    step_s = HOUR_S * math.ceil((end - start) / HOUR_S / _MAX_GRID_VALUES)
    spans = [(at, min(at + step_s, end)) for at in np.arange(start, end, step_s).tolist()]
    grids = [signal for signal in resolved.signals.values() if signal.info.origin != "service"]
    values = {signal.info.label: [round(signal.actual(*span), 1) for span in spans] for signal in grids}
    return json.dumps({label: {"start": start, "step_s": step_s, "values": each} for label, each in values.items()})
