"""One app's energy, from a saved batterystats dump or a bug report."""

import re
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from lowtide_core.accounting.cost import Cost, WorkSize
from lowtide_core.accounting.units import joules_from_charge
from lowtide_core.errors import Refused, require
from lowtide_profiles.batterystats import (
    COVERS,
    MAX_DUMP_BYTES,
    SERVICE_HEADING,
    check_volts,
    dump_text,
    parse_dump,
    parse_uid,
)
from lowtide_profiles.making import make_profile
from lowtide_profiles.profile import Profile

_ASSUMED_WATTS = 2.0  # as in the Pixel profiles; it sets durations, never energy
_MAX_REPORT_BYTES = 512 << 20


@dataclass(frozen=True)
class Imported:
    """One app's charge from a dump, converted to joules."""

    uid: int
    mah: float  # the app's own, without the screen
    volts: float
    joules: float
    volts_from: str
    screen_mah: float | None  # what was left out
    cpu_mah: float | None
    on_battery_s: float | None
    capacity_mah: float | None

    def as_profile(self, name: str, dump: Path, work_size: WorkSize, trainings: int, seconds: float | None) -> Profile:
        """`trainings` equal ones ran in the dump's time, each for `seconds`."""
        require(self.joules > 0, f"UID {self.uid} used no charge, so there is nothing to make a profile of.")
        joules = self.joules / trainings
        cost = Cost(joules, seconds or joules / _ASSUMED_WATTS, "measured", "adb", COVERS)
        source = f"Imported from the batterystats dump {dump.name}, at {self.volts:g} V from {self.volts_from}."
        profile = make_profile(name, source, {work_size: [cost]}, None)
        assumed = profile.assumed if seconds else ("active_watts", "seconds", *profile.assumed)
        return replace(profile, volts=self.volts, battery_mah=self.capacity_mah or None, assumed=assumed)


def import_dump(path: Path, uid: str, volts: float | None = None) -> Imported:
    """`uid` is a number, a label such as u0a123, or, for the checkin form, a package."""
    try:
        dump = parse_dump(dump_text(_read(path)))
        number = dump.packages[uid] if uid in dump.packages else parse_uid(uid)
        charge = dump.charge_of(number)
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}.") from error
    except Refused as error:
        raise Refused(f"{path}: {error}") from error
    chosen = dump.volts if volts is None else check_volts(volts)
    if chosen is None:
        raise Refused(
            f"{path} gives UID {number} {charge.own_mah:g} mAh, but has no history, and so no voltage. "
            "Pass the battery's, such as --voltage 3.85."
        )
    joules = joules_from_charge(charge.own_mah, chosen)
    energy = charge.own_mah, chosen, joules, "the dump's history" if volts is None else "--voltage"
    return Imported(number, *energy, charge.screen_mah, charge.cpu_mah, dump.on_battery_s, dump.capacity_mah)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        if not file.peek().startswith(b"PK\3\4"):
            return _battery_section(file)
        try:
            with zipfile.ZipFile(file) as archive, archive.open(_report_in(archive)) as report:
                return _battery_section(report)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
            raise Refused(f"The archive cannot be unpacked ({error}). Copy it again, or unzip it yourself.") from None


def _report_in(archive: zipfile.ZipFile) -> str:
    """`adb bugreport` puts the report at the top of the archive, and other logs in folders."""
    files = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    reports = [name for name in files if re.fullmatch(r"(bugreport|dumpstate-).*\.txt", name.rpartition("/")[2])]
    require(len(reports or files) == 1, "The archive has no single bug report. Unzip it, and name the file.")
    return (reports or files)[0]


def _battery_section(file: IO[bytes]) -> bytes:
    """A whole bug report may be several times the limit, so what comes before its battery statistics is passed over."""
    raw = file.read(MAX_DUMP_BYTES + 1)
    if len(raw) > MAX_DUMP_BYTES and b"== dumpstate:" in raw[:1000]:
        for _ in range(_MAX_REPORT_BYTES // MAX_DUMP_BYTES):
            if (start := raw.find(SERVICE_HEADING.encode())) >= 0:
                return raw[start:] + file.read(start)
            raw = raw[-len(SERVICE_HEADING) :] + file.read(MAX_DUMP_BYTES)
        raise Refused(f"The bug report has no battery statistics in its first {_MAX_REPORT_BYTES >> 20} MiB.")
    require(len(raw) <= MAX_DUMP_BYTES, f"It is over the limit of {MAX_DUMP_BYTES >> 20} MiB.")
    return raw
