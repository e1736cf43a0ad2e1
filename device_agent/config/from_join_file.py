"""Turns what a join file says into the device's DeviceConfig."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import cast

from device_agent.availability.hours import open_availability
from device_agent.config import attachments
from device_agent.config.device_config import DeviceConfig
from device_agent.config.join_file import FIRST_RELEASE, TRACE_KEYS, JoinFile, check_shelf, parse_hours
from device_agent.energy.metered import open_estimator
from lowtide_core.errors import require
from lowtide_core.file_ref import FileRef, map_files
from lowtide_core.format_1 import mark_trace
from lowtide_core.grid.clock import time_zone
from lowtide_core.learning.backends import BackendChoice
from lowtide_core.learning.backends.choice import Backends
from lowtide_core.learning.settings import LocalFiles
from lowtide_core.plugins import is_file_reference, split_reference
from lowtide_core.privacy.settings import BlurChoice
from lowtide_profiles.grids import home_time_zone, open_signal
from lowtide_profiles.library import load_profile


def with_full_paths(join: JoinFile, folder: Path, home: Path, overrides: Mapping[str, str]) -> JoinFile:
    """`folder` holds the join file. `overrides` come from the command line, and are relative to the current one."""
    unpacked = home.resolve() / "attached"
    attachments.unpack_into(unpacked, join.attached)

    def anchor(key: str, ref: FileRef, text: str) -> str:
        attached = text.startswith(f"{key}/") and (unpacked / key).is_dir()
        text = ref.anchor(text, Path.cwd() if key in overrides else unpacked if attached else folder.resolve())
        is_old_trace = join.release == FIRST_RELEASE and key in TRACE_KEYS and key not in overrides
        return str(mark_trace(text)) if is_old_trace else text

    return JoinFile(**map_files({**vars(join), **overrides, "attached": {}}, JoinFile, anchor))


def open_device(join: JoinFile, home: Path) -> DeviceConfig:
    """Refuses at once what would otherwise fail only when a run begins, with nobody watching."""
    own = LocalFiles(**{each.name: getattr(join, each.name) for each in fields(LocalFiles)})
    for key in ("data", "model", "environment", "workload", "algorithm"):
        if (given := getattr(own, key)) is not None and (key == "data" or is_file_reference(given)):
            path = split_reference(given)[0] if is_file_reference(given) else Path(given)
            require(path.exists(), f"The {key} {path} is not on this device. Copy it there, or pass --{key}.")
    signal = open_signal(join.grid)
    zone = time_zone(join.timezone or home_time_zone(signal) or "UTC")
    estimator = open_estimator(join.meter, load_profile(join.profile) if join.profile else None, join.name, home)
    check_shelf(join, estimator.whole_meter.shelf if estimator.whole_meter else None)
    availability = open_availability(parse_hours(join.hours), join.require_charging, zone, home)
    allows = frozenset(what for what in ("details", "data", "activations") if getattr(join, f"share_{what}"))
    hours, reason = availability.hours, availability.unavailable_reason
    device = DeviceConfig(join.name, signal, zone.key, join.link, estimator, hours, reason, allows, own)
    device = replace(device, blur="none" if join.share_details else cast(BlurChoice, join.blur))
    device = replace(device, backends=Backends(cast(BackendChoice, join.backend), join.share_health))
    return replace(device, suspends=join.suspend != "never", wake_lock=bool(os.environ.get("LOWTIDE_WAKE_LOCK")))
