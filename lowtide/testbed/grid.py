"""A testbed's grid: the one that `init --grid` named, or else a guess from the machine's time zone."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from lowtide_core.grid.signal import BASIS_NAMES, SignalInfo
from lowtide_core.grid.spec import SignalSpec
from lowtide_profiles.grids import open_service, open_signal
from lowtide_profiles.typical import WORLD, load_zone
from lowtide_profiles.typical.time_zones import zone_of_time_zone


@dataclass(frozen=True)
class DefaultGrid:
    """The grid of a testbed's server and of its devices, unless they name their own, and why it was taken."""

    source: str | float
    reason: str
    guessed: bool = False
    time_zone: str | None = None  # the machine's, if the guess comes from it

    def __str__(self) -> str:
        name = load_zone(str(self.source)).info.label if self.guessed else self.source
        return f"{name}, {self.reason}"


def guess_grid(time_zone: str | None) -> DefaultGrid:
    if time_zone is not None and (zone := zone_of_time_zone(time_zone)) is not None:
        return DefaultGrid(zone, f"guessed from this machine's time zone, {time_zone}", True, time_zone)
    low, high = load_zone(WORLD).info.range or (0, 0)
    cause = f"time zone, {time_zone}, names no country" if time_zone else "time zone is unknown"
    return DefaultGrid(WORLD, f"since this machine's {cause}; the true grid may have {low:g} to {high:g} g/kWh", True)


def machine_time_zone(etc: Path = Path("/etc")) -> str | None:
    """Its IANA name, as Linux and macOS keep it. Only one link is followed: the next may lead to another country."""
    name = os.environ.get("TZ", "").removeprefix(":")
    if not name or (name.startswith("/") and "zoneinfo" not in name):
        link, name = Path(name or etc / "localtime"), ""
        with contextlib.suppress(OSError, ValueError):
            name = str(link.readlink()) if link.is_symlink() else (etc / "timezone").read_text().strip()
    return name.rpartition("zoneinfo/")[2].removeprefix("posix/").removeprefix("right/") or None


def check_source(source: str | float) -> SignalInfo:
    """Refuses a source that cannot be opened. A service is not asked: its token may be on another machine."""
    return (open_service(str(source)) or open_signal(source)).info


def mismatch(own: SignalInfo, testbeds: SignalInfo) -> str:
    """A warning, if a device's grams would not be of the server's kind. Each party opens its grid by itself."""
    if "constant" in (own.origin, testbeds.origin):
        return ""
    if own.marginal != testbeds.marginal:
        return f"Only one of {own.label} and the testbed's {testbeds.label} is marginal, and no run can have both."
    if own.basis is None or testbeds.basis is None or own.basis == testbeds.basis:
        return ""
    return (
        f"{own.label} has {BASIS_NAMES[own.basis]} values and the testbed's {testbeds.label} "
        f"{BASIS_NAMES[testbeds.basis]} ones, so totals will mix the two, and selection will favour direct grids. "
        "Where a grid has both, #lifecycle or #direct after its name chooses."
    )


def plan_copies(folder: str, text: str) -> tuple[str, dict[str, Path]]:
    """The source as it reads once its files are copied into `folder`, and each copy's relative path and original."""
    source = SignalSpec.parse(text)
    files, options = source.files(), text.removeprefix(source.name)
    if len(files) == 1:
        return f"{folder}/{files[0].name}{options}", {f"{folder}/{files[0].name}": files[0]}
    copies = {f"{folder}/{index:04}-{file.name}": file for index, file in enumerate(files)}
    return f"{folder}/*{Path(source.name).name.lstrip('*')}{options}", copies
