"""Reads Android's `dumpsys batterystats`, in every layout from Android 5 on, and in its checkin form (-c)."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from lowtide_core.errors import Refused, require

COVERS = "one app without the screen, as Android attributes it"
MAX_DUMP_BYTES = 64 << 20
SERVICE_HEADING = "DUMP OF SERVICE batterystats"

_PERIOD = "Statistics since last charge"
_SECTION = "Estimated power use"
_NUMBER = r"-?\d{1,12}(?:[.,]\d+)?(?:[eE]-\d+)?"
_LABEL = r"-?\d{1,10}|u(\d{1,4})_?(ai|a|s|i)(\d{1,5})"
_ROW_START = rf"(?:Uid|UID)\s+(?P<label>{_LABEL})\b"
_UID_ROW = re.compile(  # the figure may be followed by details, but not by another unit
    rf"{_ROW_START}(?: ?\([^()]*\))?:\s+(?P<mah>{_NUMBER})(?: ?mAh)?(?P<rest>\s++(?![mu]?(?:Ah?|Wh?|J)\b|[%\d]).*|)"
)
_DETAILS = re.compile(rf"^[ \t]*(?P<label>{_LABEL}):[ \t]*$|Total cpu time:(?P<times>[^\np]{{1,80}})", re.MULTILINE)
_PARTS_LINE = re.compile(r"[\w:]+=|[a-z_]+$")  # or its first letters, in a dump that is cut short
_DRAINS = re.compile(rf"Computed drain: ({_NUMBER})(?:, actual drain: ({_NUMBER})(?:-({_NUMBER}))?)?")
_OTHER_SERVICE = re.compile(r"^DUMP OF SERVICE (?!batterystats)|^-{6} ", re.MULTILINE)
_CHECKIN_ROW = re.compile(r'^"?\d+"?([,;\t]) ?"?-?\d+"?\1 ?"?[ilcu]"?\1', re.MULTILINE)
_FULL_CHECKIN_CELLS = 9  # of a row of charge, of which the last is not read
_FIRST_APP_ID = {"a": 10_000, "s": 0, "i": 99_000, "ai": 90_000}
_UNIT_S = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
# A phone's slowest core draws some 10 mA when busy. Vendors with a placeholder power profile report 0.1.
_MIN_CPU_MA = 1.0
_MIN_CPU_S = 1.0  # Android reads CPU times once a second, so less may have no charge yet
_MAX_MA = 10_000.0  # some 40 W, far above what a core or a whole phone draws
_MAX_DRAINS = 5  # an app's charge is modelled and the battery's drain may be measured, so the first can be larger
_SLACK_MAH = 1.0
_SEVERAL = "It holds several dumps. Keep one in each file: save with > rather than >>."


class ImpossibleCharge(Refused):
    """A charge that the dump's own times or total drain rule out. Its message names no other app."""


@dataclass(frozen=True)
class Charge:
    """One UID's row."""

    mah: float
    screen_mah: float | None = None  # the part of `mah` that is the screen's; older layouts leave it out
    cpu_mah: float | None = None
    cpu_s: float | None = None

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
    unread: dict[int | None, str] = field(default_factory=dict)  # rows of an unknown form, by UID if they show one
    drain_mah: float = 0.0  # the largest of its totals, which may all stay 0 while a cable powers the phone
    cut_short: bool = False  # whether it ends inside a row, which is then left out

    def charge_of(self, uid: int) -> Charge:
        require(
            uid in self.charges or not self.cut_short,
            f"It is cut short, and has no whole row for UID {uid}. Save the whole dump, as adb prints it.",
        )
        if uid not in self.charges and (row := self.unread.get(uid) or (not self.charges and self.unread.get(None))):
            raise Refused(
                f"Its rows have a layout that Lowtide does not know: {row[:120]!r}. "
                "Save the checkin form instead, with `adb shell dumpsys batterystats -c`."
            )
        shown = "no time" if self.on_battery_s is None else f"{self.on_battery_s:g} s"
        require(
            self.charges or self.on_battery_s == 0,
            f"It states {shown} on battery, but no app's charge. The file may be cut short or edited, or the phone "
            "may lack a power profile. Save the whole dump, as adb prints it.",
        )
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
        charge = self.charges[uid]
        cpu_s, mah = charge.cpu_s or 0, charge.own_mah if charge.cpu_mah is None else charge.cpu_mah
        if cpu_s >= _MIN_CPU_S and mah * 3600 / cpu_s < _MIN_CPU_MA:
            raise ImpossibleCharge(
                f"It gives UID {uid} {mah:g} mAh for {cpu_s:g} s of CPU time, which is too little for any processor. "
                "This phone's power profile is missing or a placeholder, as on an emulator. Use another meter."
            )
        if excess := self._excess(charge):
            raise ImpossibleCharge(
                f"It gives UID {uid} {excess}, which is too much for any phone. "
                "The dump was edited, or this phone's power profile is wrong. Save it again, or use another meter."
            )
        return charge

    def _excess(self, charge: Charge) -> str | None:
        for mah, seconds, what in (
            (charge.cpu_mah, charge.cpu_s, "of CPU time"),
            (charge.own_mah, self.on_battery_s, "on battery"),
        ):
            if mah and seconds and mah > _MAX_MA * max(seconds, _MIN_CPU_S) / 3600 + _SLACK_MAH:
                return f"{mah:g} mAh for {seconds:g} s {what}"
        step_mah = (self.capacity_mah or 0) / 100  # a gauge may count in whole percent
        if self.drain_mah and charge.own_mah > _MAX_DRAINS * self.drain_mah + step_mah + _SLACK_MAH:
            return f"{charge.own_mah:g} mAh of a total drain of {self.drain_mah:g} mAh"
        return None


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
    if (start := text.find(SERVICE_HEADING)) >= 0:  # a bug report, which holds every service's dump
        end = _OTHER_SERVICE.search(text, start)
        text = text[start : end.start() if end else None]
    if _SECTION not in text and (row := _CHECKIN_ROW.search(text)):
        return _parse_checkin(text, row[1])
    periods = {_on_battery_s(period) for period in text.split(_PERIOD)[1:]}
    require(len(periods) <= 1 and not _sections_differ(text), _SEVERAL)
    is_whole = bool(periods) or "Battery History" in text or "Time on battery" in text
    _, heading, section = text.partition(_SECTION)
    loose_rows = "" if is_whole else text  # they may have been copied out without their heading
    charges, unread, cut_short = _charges(section.partition("\n")[2] if heading else loose_rows, is_whole)
    for uid, cpu_s in _cpu_times(section or loose_rows):
        if uid in charges:
            charges[uid] = replace(charges[uid], cpu_s=cpu_s)
    if not heading and not is_whole and not charges and not cut_short:
        raise Refused("It is not a batterystats dump. Save one with `adb shell dumpsys batterystats > dump.txt`.")
    capacity = re.search(rf"Capacity: ({_NUMBER})", section)
    on_battery_s = periods.pop() if periods else _on_battery_s(text)
    capacity_mah = _number(capacity[1]) if capacity else None
    drains = _DRAINS.search(section)
    drain_mah = max(map(_number, filter(None, drains.groups()))) if drains else 0.0
    return Dump(charges, on_battery_s, capacity_mah, _volts(text), {}, unread, drain_mah, cut_short)


def _sections_differ(text: str) -> bool:
    """Android 5 has a second section, for the time since the last unplugging."""
    periods = (period.partition("Statistics since last unplugged")[0] for period in text.split(_PERIOD))
    found = [_charges(part.partition("\n")[2], False)[0] for period in periods for part in period.split(_SECTION)[1:]]
    return any(charges != found[0] for charges in found)


def _charges(section: str, is_whole: bool) -> tuple[dict[int, Charge], dict[int | None, str], bool]:
    """The rows up to the next heading, those of an unknown form, and whether the text ends inside a row.

    Empty lines mark nothing, since a copy often gains one after every row.
    """
    charges: dict[int, Charge] = {}
    unread: dict[int | None, str] = {}
    lines = [line for line in map(str.strip, section.split("\n")) if line]
    # A few rows that were copied out may lack the last line's end, but adb never leaves it out.
    is_open = is_whole and not section.rstrip(" \t").endswith(("\n", " )"))
    is_open = is_open or any(line.count("(") > line.count(")") for line in lines[-1:])
    for left, (line, following) in zip(range(len(lines), 0, -1), itertools.pairwise([*lines, ""]), strict=True):
        if not line.lower().startswith("uid") and line.endswith(":"):
            break
        if is_open and (left == 1 or (left == 2 and "=" not in line and _PARTS_LINE.match(following))):
            return charges, unread, True
        if not line.lower().startswith("uid") or "packets" in line:
            continue
        if (row := _UID_ROW.fullmatch(line)) is None:
            start = re.match(_ROW_START, line)
            unread.setdefault(parse_uid(start["label"]) if start else None, line)
            continue
        parts = row["rest"].partition("Including smearing")[0]  # what follows is not the app's own
        if "=" not in parts and _PARTS_LINE.match(following):  # the newest layout
            parts = following
        cpu_time = re.search(rf"(?<![\w:])cpu={_NUMBER} \(([^()]{{1,60}})\)", parts)
        figures = _part("screen", parts), _part("cpu", parts), _seconds(cpu_time[1]) if cpu_time else None
        charge = Charge(_number(row["mah"]), *figures)
        require(charges.setdefault(parse_uid(row["label"]), charge) == charge, _SEVERAL)
    return charges, unread, False


def _cpu_times(text: str) -> Iterator[tuple[int, float]]:
    """From each UID's own section, further down."""
    uid = None
    for found in _DETAILS.finditer(text):
        if found["label"]:
            uid = parse_uid(found["label"])
        elif uid is not None and (seconds := _seconds(found["times"])):
            yield uid, seconds
            uid = None


def _part(name: str, parts: str) -> float | None:
    found = re.search(rf"(?<![\w:]){name}=({_NUMBER})", parts)
    return _number(found[1]) if found else None


def _on_battery_s(text: str) -> float | None:
    found = re.search(r"Time on battery:([^(\n]{1,60})", text)
    return _seconds(found[1]) if found else None


def _seconds(text: str) -> float | None:
    """The sum of all the parts of durations such as 1m 2s 500ms."""
    parts = re.findall(r"(\d+)(ms|[dhms])", text)
    return sum(int(count) * _UNIT_S[unit] for count, unit in parts) if parts else None


def _volts(text: str) -> float | None:
    millivolts = (int(found[1]) for found in re.finditer(r"\b(?:volt|Bv)=(\d{4,5})\b", text))
    return next((value / 1000 for value in millivolts if 2000 <= value <= 20_000), None)


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _parse_checkin(text: str, delimiter: str) -> Dump:
    charges: dict[int, Charge] = {}
    packages: dict[str, int] = {}
    cpu_s: dict[int, float] = {}
    on_battery_s = capacity_mah = None
    includes_screen, drain_mah = False, 0.0
    *rows, unended = text.split("\n")
    cut_short = "pwi" in unended and len(unended.split(delimiter)) < _FULL_CHECKIN_CELLS
    rows += [] if cut_short else [unended]
    lines = (line.rstrip(f"{delimiter} ") for line in rows if _CHECKIN_ROW.match(line))
    try:
        for row in csv.reader(lines, delimiter=delimiter):
            match [cell.strip() for cell in row[1:]]:
                case [_, "i", "vers", version, _, build, *_]:  # Android 12 and 13, S and T, kept version 35
                    includes_screen = int(version) > 35 or (version == "35" and build.startswith(("S", "T")))
                case [_, "i", "uid", uid, package]:
                    packages[package] = int(uid)
                case [_, "l", "bt", _, milliseconds, *_]:
                    on_battery_s = int(milliseconds) / 1000
                case [_, "l", "pws", capacity, *drains]:
                    drain_mah = max((_number(cell) for cell in drains if re.fullmatch(_NUMBER, cell)), default=0.0)
                    capacity_mah = _number(capacity) if re.fullmatch(_NUMBER, capacity) else None
                case [uid, "l", "cpu", user_ms, system_ms, *_]:
                    cpu_s[int(uid)] = (int(user_ms) + int(system_ms)) / 1000
                case [uid, "l", "pwi", "uid", *figures] if figures:
                    charge = _checkin_charge(figures, includes_screen)
                    require(charges.setdefault(int(uid), charge) == charge, f"UID {uid} has two charges")
    except (ValueError, OverflowError, csv.Error) as error:
        raise Refused(f"A checkin row cannot be read ({error}). Save one dump, as adb prints it.") from error
    charges = {uid: replace(charge, cpu_s=cpu_s.get(uid)) for uid, charge in charges.items()}
    return Dump(charges, on_battery_s, capacity_mah, _volts(text), packages, {}, drain_mah, cut_short)


def _checkin_charge(figures: list[str], includes_screen: bool) -> Charge:
    """A row has one figure, or from Android 8 four. Two are the halves of Android 5's decimal comma."""
    mah = ",".join(figures) if len(figures) == 2 else figures[0]
    require(re.fullmatch(_NUMBER, mah), f"'{mah[:20]}' is no charge")
    return Charge(_number(mah), _number(figures[2]) if includes_screen and len(figures) > 2 else None)
