"""Finds built-in zones by a part of their id or name, or by a misspelling of either."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from lowtide_profiles.typical import typical_zones, zone_names
from lowtide_profiles.typical.time_zones import country_names, zone_of_time_zone

_OTHER_NAMES = {"GB": ("UK", "United Kingdom", "England", "Scotland", "Wales"), "US": ("USA",), "AE": ("UAE",)}
_OTHER_NAMES |= {"NL": ("Holland",), "TR": ("Türkiye",)}
_OTHER_NAMES |= {"US-CAL-CISO": ("California",), "US-NY-NYIS": ("New York",), "US-TEX-ERCO": ("Texas", "ERCOT")}
_MAX_SUGGESTIONS = 3
_MIN_LIKENESS = 0.7


def find_zones(text: str) -> list[str]:
    """The zones with that id, that id's regions, or else the zones with those words in their id or name."""
    wanted = _plain(text)
    if within := [zone for zone in zone_names() if f"{_plain(zone)} ".startswith(f"{wanted} ")]:
        return within
    named = {zone for zone in zone_names() if any(f" {wanted}" in f" {name}" for name in _spellings(zone))}
    return [zone for zone in zone_names() if zone in named or zone.partition("-")[0] in named]


def suggest_zones(text: str, others: Iterable[str] = ()) -> str:
    """A sentence that names the likeliest zones, or the likeliest of `others`, and says where all are listed."""
    wanted = _plain(text)[:100]
    spellings = {zone: _spellings(zone) for zone in zone_names()} | {other: {_plain(other)} for other in others}
    likeness = {zone: max(_likeness(wanted, name) for name in names) for zone, names in spellings.items()}
    if (by_time_zone := zone_of_time_zone(text)) is not None:
        likeness[by_time_zone] = 1.0
    best = max(likeness.values())
    nearest = [zone for zone, score in likeness.items() if score >= max(best - 0.02, _MIN_LIKENESS)]
    nearest.sort(key=lambda zone: zone not in typical_zones())
    named = [f"'{zone}'" + (f" ({zone_names()[zone]})" if zone in zone_names() else "") for zone in nearest]
    question = f"Did you mean {' or '.join(named[:_MAX_SUGGESTIONS])}? " if named else ""
    return f"{question}`lowtide grid list NAME` finds a country or a region."


def _spellings(zone: str) -> set[str]:
    """With the last part of a region's id, such as NSW. Two letters would be taken for a country."""
    last = zone.rpartition("-")[2]
    names = (zone, zone_names()[zone], country_names().get(zone, zone), *_OTHER_NAMES.get(zone, ()))
    return set(map(_plain, (*names, *[last] * (len(last) > 2))))


def _likeness(typed: str, name: str) -> float:
    if typed == name:
        return 1.0
    if sorted(typed) == sorted(name):  # swapped letters, which difflib rates poorly in a short id
        return 0.95
    begins = len(typed) > 3 and name.startswith(typed)
    return max(0.9 * begins, 0.94 * difflib.SequenceMatcher(None, typed, name).ratio())


def _plain(text: str) -> str:
    """Lower-case words, without accents or punctuation."""
    letters = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return " ".join(re.findall(r"[^\W_]+", letters.lower()))
