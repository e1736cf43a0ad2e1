"""Finds the time zone that a file states for its times. None is ever guessed."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, tzinfo

from lowtide_core.errors import Refused, require
from lowtide_core.grid.readers.table import CsvTable, spaced
from lowtide_core.grid.readers.timestamps import read_zone
from lowtide_core.grid.spec import SignalSpec

_ZONE = re.compile(
    r"(?:Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific|US)/[\w/-]+"
    r"|(?i:(?<![a-z])(?:utc|gmt)(?: ?[+-] ?\d\d?(?::?\d\d)?)?(?![a-z\d]|[.,]\d| ?[+-] ?\d|/bst|[ _]offset))"
)
_IN_REMARK = re.compile(
    r"\b(?:time ?zone|tz|(?:times|time ?stamps?)(?: are)?(?: given)?(?= in | utc))\b(?: is| in)?\W+([^,;\n]{1,40})",
    re.IGNORECASE,
)
# The abbreviations for winter and summer time, and a zone that has both.
_SEASONS = {
    ("CET", "CEST"): "Europe/Brussels",
    ("EET", "EEST"): "Europe/Athens",
    ("WET", "WEST"): "Europe/Lisbon",
    ("GMT", "BST"): "Europe/London",
    ("EST", "EDT"): "America/New_York",
    ("CST", "CDT"): "America/Chicago",
    ("MST", "MDT"): "America/Denver",
    ("PST", "PDT"): "America/Los_Angeles",
    ("AEST", "AEDT"): "Australia/Sydney",
}
_USED_ELSEWHERE = {"BST", "EST", "CST", "CDT", "MST", "PST"}
_CURE = "Add the time zone to the file's name, such as #tz=Europe/Berlin or #tz=UTC."


def names_zone(name: str) -> bool:
    return _stated(name, ()) is not None


def find_zone(
    table: CsvTable, name: str, labels: Iterable[str], naive: Sequence[datetime], source: SignalSpec, usual: str | None
) -> tzinfo | None:
    """The zone of the `naive` times of the column `name`, whose cells end in `labels`. `usual` is the provider's.

    None only for a legacy source that states none.
    """
    places = (" ".join(sorted(labels)), name, table.legend(name), " ".join(_IN_REMARK.findall(table.remarks)))
    stated = next(filter(None, (_stated(text, naive) for text in places)), None)
    if source.tz:
        given = read_zone(source.tz)
        require(
            stated is None or source.legacy or all(given.utcoffset(at) == stated.utcoffset(at) for at in naive),
            f"{table.file} says that its times are in {stated}, and #tz= says {source.tz}. Remove one of the two. "
            "The devices' own time zone is the setting fleet.timezone, or a join file's timezone.",
        )
        return given
    if stated or usual or source.legacy:
        return stated or (read_zone(usual) if usual else None)
    raise Refused(f"{table.file} does not say exactly which time zone its times are in, such as {naive[0]}. {_CURE}")


def _stated(text: str, naive: Sequence[datetime]) -> tzinfo | None:
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    if zones := {match[0] for match in _ZONE.finditer(text)} or {match[0] for match in _ZONE.finditer(spaced(text))}:
        named = [zone for zone in zones if "/" in zone] or list(zones)
        return read_zone(named[0]) if len(named) == 1 else None
    found = set(re.findall(r"(?<![A-Za-z])[A-Z]{3,4}(?![A-Za-z])", text))
    for seasons, name in _SEASONS.items():
        if used := found.intersection(seasons):
            zone = read_zone(name)
            # "CET" in July may mean UTC+1, or the local time with its daylight saving.
            in_season = all(zone.tzname(at) in used for at in naive)
            return zone if len(used) == 2 or (in_season and not used & _USED_ELSEWHERE) else None
    return UTC if text == "Z" else None
