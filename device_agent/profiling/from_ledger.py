"""A profile from the ledger of a live run, so that a few real devices can be replayed as many."""

import csv
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from device_agent.meters import Place
from device_agent.meters.cpu_time import CpuTime, this_hardware
from device_agent.runtime.state_dir import StateDir
from lowtide_core.accounting.cost import ABOVE_IDLE, Cost, Hardware, Scope, WorkSize
from lowtide_core.accounting.ledger import Entry
from lowtide_core.errors import Refused, require
from lowtide_core.files import decode_text
from lowtide_profiles.making import make_profile, rounded
from lowtide_profiles.profile import Profile

ONLY_HALF = "In split learning a device trains only part of the model, which says little of the whole."


class Metering(NamedTuple):
    """What a device's rows do not say of its meter."""

    hardware: Hardware
    scope: Scope
    idle_watts: float  # as last read, or 0


def profile_from_ledger(
    name: str, origin: str, work_size: WorkSize, entries: Iterable[Entry], metering: Metering
) -> Profile | None:
    """From one device's rows. None if none of its trainings had a reading whose joules are there.

    Rows may be above idle, which a profile includes.
    """
    readings, idle_joules, idle_s = [], 0.0, 0.0
    for entry in entries:
        was_read = entry.source == "measured" or entry.meter == CpuTime.name
        if entry.activity == "training" and was_read and entry.joules and entry.seconds:
            readings.append(Cost(entry.joules, entry.seconds, entry.source, entry.meter, entry.covers))
        elif entry.activity == "idle" and entry.joules is not None:
            idle_joules, idle_s = idle_joules + entry.joules, idle_s + entry.seconds
    if not readings:
        return None
    latest = readings[-1]
    alike = [cost for cost in readings if (cost.meter, cost.covers) == (latest.meter, latest.covers)]
    idle_watts = rounded(metering.idle_watts or (idle_joules / idle_s if idle_s else 0.0))
    if latest.covers.endswith(ABOVE_IDLE):
        covers = latest.covers.removesuffix(ABOVE_IDLE)
        alike = [replace(cost, joules=(cost.joules or 0) + idle_watts * cost.seconds, covers=covers) for cost in alike]
    how = "Recorded with" if latest.source == "measured" else "Modelled, not measured, with"
    profile = make_profile(name, f"{how} {latest.meter} in {origin}.", {work_size: alike}, metering.idle_watts or None)
    # An idle power from the rows alone stays among the assumed keys: the run may have taken it from another profile.
    return replace(profile, idle_watts=idle_watts, hardware=metering.hardware, scope=metering.scope)


def profile_from_home(name: str, folder: Path) -> Profile:
    """From the latest run in an agent's own ledger, which holds its joules even if it shares none."""
    path = folder / "ledger.csv"
    require(
        path.is_file() and (folder / "state.msgpack").is_file(),
        f"{folder} is not an agent's folder with a ledger. An agent names its folder when it starts; "
        "for a run's folder, use `lowtide profile-run`.",
    )
    state, profile = StateDir(folder).load(), None
    if state.run is not None and state.measured is not None:
        require("activations" not in state.run.config.needs, ONLY_HALF)
        run = state.run.run
        try:
            rows = csv.DictReader(decode_text(path.read_bytes(), path).splitlines(keepends=True))
            entries = [_entry(row) for row in rows if row["run"].removeprefix("'") == run]
        except (ValueError, KeyError, TypeError, csv.Error) as error:
            raise Refused(f"{path} is not as the agent wrote it: {error}") from error
        metering = Metering(this_hardware(Place()), state.measured.cost.scope, state.measured.cost.idle_watts)
        profile = profile_from_ledger(name, f"run {run}", state.measured.work_size, entries, metering)
    if profile is None:
        raise Refused(f"No training of the latest run in {folder} was measured. `lowtide profile record` measures one.")
    return profile


def _entry(row: dict[str, Any]) -> Entry:
    joules, texts = float(row["joules"]) if row["joules"] else None, {k: row[k] for k in ("source", "meter", "covers")}
    return Entry(int(row["round"]), row["activity"], joules=joules, seconds=float(row["seconds"]), **texts)
