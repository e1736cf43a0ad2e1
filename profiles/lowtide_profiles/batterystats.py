"""Reads Android's `dumpsys batterystats`, in every layout from Android 5 on, and in its checkin form (-c)."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from lowtide_core.errors import Refused, require

COVERS = "one app without the screen, as Android attributes it"
MAX_DUMP_BYTES = 64 << 20

_PERIOD = "Statistics since last charge"
_SECTION = "Estimated power use"
_NUMBER = r"-?\d{1,12}(?:[.,]\d+)?(?:[eE]-\d+)?"
_LABEL = r"-?\d{1,10}|u(\d{1,4})_?(ai|a|s|i)(\d{1,5})"
_UID_ROW = re.compile(rf"(?:Uid|UID)\s+(?P<label>{_LABEL}):\s+(?P<mah>{_NUMBER})(?P<rest>\s.*|)")
_CHECKIN_ROW = re.compile(r'^"?\d+"?([,;\t]) ?"?-?\d+"?\1 ?"?[ilcu]"?\1', re.MULTILINE)
_FIRST_APP_ID = {"a": 10_000, "s": 0, "i": 99_000, "ai": 90_000}
_UNIT_S = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}


@dataclass(frozen=True)
class Charge:
    """One UID's row."""

    mah: float
    screen_mah: float | None = None  # the part of `mah` that is the screen's; older layouts leave it out
    cpu_mah: float | None = None

    @property
    def own_mah(self) -> float:
        return max(0.0, round(self.mah - (self.screen_mah or 0), 10))


@dataclass(frozen=True)
class Dump:
    """What was read from the output of `dumpsys batterystats`."""

    charges: dict[int, Charge]
    on_battery_s: float | None = None
    capacity_mah: float | None = None
    volts: float | None = None  # the first in its history
    packages: dict[str, int] = field(default_factory=dict)  # the checkin form alone names them

    def charge_of(self, uid: int) -> Charge:
        require(
            self.charges,
            "It holds no measurement. Android counts only while it is on battery: unplug the phone, or run "
            "`adb shell dumpsys battery unplug` before the work and `adb shell dumpsys battery reset` after the dump.",
        )
        if uid not in self.charges:
            most = sorted(self.charges, key=lambda other: -self.charges[other].own_mah)[:5]
            raise Refused(
                f"It has no row for UID {uid}: that is another app's, or the app did not run. The UIDs that used most "
                f"are {', '.join(map(str, most))}; `adb shell pm list packages -U` gives each app's."
            )
        return self.charges[uid]


def dump_text(raw: bytes) -> str:
    """All that matters is ASCII. PowerShell's `>` pads it with NULs, and adb's CRs only add empty lines."""
    return raw.translate(bytes.maketrans(b"\r", b"\n"), b"\0").decode("ascii", "ignore")


def parse_uid(label: str) -> int:
    """From a number, or a label such as u0a123 or u0_a123."""
    found = re.fullmatch(_LABEL, label.strip().lower())
    if found is None:
        raise Refused(
            f"'{label}' is not a UID. Write it as 10123 or u0a123; `adb shell pm list packages -U` lists them."
        )
    user, kind, app = found.groups()
    return int(found[0]) if kind is None else 100_000 * int(user) + _FIRST_APP_ID[kind] + int(app)


def check_volts(volts: float) -> float:
    require(2 <= volts <= 20, f"{volts:g} V is no phone battery's voltage. Give it in volts, such as 3.85.")
    return volts


def parse_dump(text: str) -> Dump:
    if _SECTION not in text and (row := _CHECKIN_ROW.search(text)):
        return _parse_checkin(text, row[1])
    periods = {_on_battery_s(period) for period in text.split(_PERIOD)[1:]}
    require(len(periods) <= 1, "It holds several dumps. Keep one in each file: save with > rather than >>.")
    is_whole = bool(periods) or "Battery History" in text or "Time on battery" in text
    _, heading, section = text.partition(_SECTION)
    loose_rows = "" if is_whole else text  # they may have been copied out without their heading
    charges = dict(_charges(section.partition("\n")[2] if heading else loose_rows))
    if not heading and not is_whole and not charges:
        raise Refused("It is not a batterystats dump. Save one with `adb shell dumpsys batterystats > dump.txt`.")
    capacity = re.search(rf"Capacity: ({_NUMBER})", section)
    on_battery_s = periods.pop() if periods else _on_battery_s(text)
    return Dump(charges, on_battery_s, _number(capacity[1]) if capacity else None, _volts(text))


def _charges(section: str) -> Iterator[tuple[int, Charge]]:
    """Up to the next heading. Empty lines mark nothing, since a copy often gains one after every row."""
    lines = [line for line in map(str.strip, section.split("\n")) if line]
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if line.endswith(":"):
            return
        row = _UID_ROW.fullmatch(line)
        if row is not None and "packets" not in line:
            parts = row["rest"].partition("Including smearing")[0]  # what follows is not the app's own
            if "=" not in parts and re.match(r"[\w:]+=", following):  # the newest layout
                parts = following
            yield parse_uid(row["label"]), Charge(_number(row["mah"]), _part("screen", parts), _part("cpu", parts))


def _part(name: str, parts: str) -> float | None:
    found = re.search(rf"(?<![\w:]){name}=({_NUMBER})", parts)
    return _number(found[1]) if found else None


def _on_battery_s(text: str) -> float | None:
    found = re.search(r"Time on battery:([^(\n]{1,60})", text)
    split_config = re.findall(r"(\d+)(ms|[dhms])", found[1]) if found else []
    return sum(int(count) * _UNIT_S[unit] for count, unit in split_config) if split_config else None


def _volts(text: str) -> float | None:
    millivolts = (int(found[1]) for found in re.finditer(r"\b(?:volt|Bv)=(\d{4,5})\b", text))
    return next((value / 1000 for value in millivolts if 2000 <= value <= 20_000), None)


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _parse_checkin(text: str, delimiter: str) -> Dump:
    charges: dict[int, Charge] = {}
    packages: dict[str, int] = {}
    on_battery_s = capacity_mah = None
    includes_screen = False
    lines = (line.rstrip(f"{delimiter} ") for line in text.split("\n") if _CHECKIN_ROW.match(line))
    try:
        for row in csv.reader(lines, delimiter=delimiter):
            match [cell.strip() for cell in row[1:]]:
                case [_, "i", "vers", version, _, build, *_]:  # Android 12 and 13, S and T, kept version 35
                    includes_screen = int(version) > 35 or (version == "35" and build.startswith(("S", "T")))
                case [_, "i", "uid", uid, package]:
                    packages[package] = int(uid)
                case [_, "l", "bt", _, milliseconds, *_]:
                    on_battery_s = int(milliseconds) / 1000
                case [_, "l", "pws", capacity, *_]:
                    capacity_mah = _number(capacity) if re.fullmatch(_NUMBER, capacity) else None
                case [uid, "l", "pwi", "uid", *figures] if figures:
                    charge = _checkin_charge(figures, includes_screen)
                    require(charges.setdefault(int(uid), charge) == charge, f"UID {uid} has two charges")
    except (ValueError, csv.Error) as error:
        raise Refused(f"A checkin row cannot be read ({error}). Save one dump, as adb prints it.") from error
    return Dump(charges, on_battery_s, capacity_mah, _volts(text), packages)


def _checkin_charge(figures: list[str], includes_screen: bool) -> Charge:
    """A row has one figure, or from Android 8 four. Two are the halves of Android 5's decimal comma."""
    mah = ",".join(figures) if len(figures) == 2 else figures[0]
    require(re.fullmatch(_NUMBER, mah), f"'{mah[:20]}' is no charge")
    return Charge(_number(mah), _number(figures[2]) if includes_screen and len(figures) > 2 else None)
