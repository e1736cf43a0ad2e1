"""Which time zone a grid's zone is in, and which zone a time zone suggests. The time zone database knows countries."""

import functools
import importlib.resources
import re
from collections.abc import Mapping

# Zones in countries with several time zones. A key also stands for the ids that begin with it.
_STATED = {
    "AU-NSW": "Australia/Sydney",
    "AU-NT": "Australia/Darwin",
    "AU-QLD": "Australia/Brisbane",
    "AU-SA": "Australia/Adelaide",
    "AU-TAS": "Australia/Hobart",
    "AU-VIC": "Australia/Melbourne",
    "AU-WA": "Australia/Perth",
    "CA-ON": "America/Toronto",
    "CA-QC": "America/Toronto",
    "CAISO": "America/Los_Angeles",
    "DE": "Europe/Berlin",
    "ES-CN": "Atlantic/Canary",
    "ES": "Europe/Madrid",
    "NZ": "Pacific/Auckland",
    "PT-AC": "Atlantic/Azores",
    "PT": "Europe/Lisbon",
    "US-CAL": "America/Los_Angeles",
    "US-NE": "America/New_York",
    "US-NY": "America/New_York",
    "US-TEX": "America/Chicago",
}

# Where most of a built-in zone's people live, if that is not in its country's first time zone in the database.
_MAIN = {
    "America/Anchorage": "US-AK",
    "America/Belem": "BR-N",
    "America/Boise": "US-ID US-NW-IPCO",
    "America/Chicago": "US-AL US-AR US-CENT US-IA US-IL US-KS US-LA US-MIDW US-MN US-MO US-MS US-ND US-NE US-OK US-SD "
    "US-TEN US-TN US-TX US-WI",
    "America/Denver": "US-CO US-MT US-NM US-NW-NWMT US-NW-PACE US-NW-PSCO US-NW-WACM US-NW-WAUW US-SW-EPE US-SW-PNM "
    "US-UT US-WY",
    "America/Edmonton": "CA-AB CA-NT",
    "America/Halifax": "CA-NS CA-PE",
    "America/Iqaluit": "CA-NU",
    "America/Los_Angeles": "US-CA US-NV US-NW US-OR US-WA",
    "America/Moncton": "CA-NB",
    "America/New_York": "US-MIDW-LGEE US-NE-ISNE",
    "America/Phoenix": "US-AZ US-SW",
    "America/Recife": "BR-NE",
    "America/Regina": "CA-SK",
    "America/Sao_Paulo": "BR",
    "America/St_Johns": "CA-NL",
    "America/Toronto": "CA",
    "America/Vancouver": "CA-BC",
    "America/Whitehorse": "CA-YT",
    "America/Winnipeg": "CA-MB",
    "Asia/Krasnoyarsk": "RU-2",
    "Asia/Kuching": "MY-EM",
    "Asia/Tashkent": "UZ",
    "Asia/Vladivostok": "RU-AS",
    "Atlantic/Madeira": "PT-MA",
    "Australia/Sydney": "AU",
    "Europe/Belgrade": "XK",
    "Europe/Kyiv": "UA",
    "Europe/Moscow": "RU",
    "Pacific/Honolulu": "US-HI",
}

# Regions that make a better guess than their country, since nearly all who keep their time zone live in them.
_REGIONS_BY_TIME_ZONE = (
    "AU-NSW AU-NT AU-QLD AU-SA AU-TAS AU-VIC AU-WA CA-AB CA-BC CA-MB CA-NB CA-NL CA-NS CA-NU CA-SK CA-YT CL-SEN "
    "ES-CN-TE MY-EM PT-MA US-AK US-AZ US-HI"
)
_ABBREVIATION = re.compile(r"[A-Z][ES]T(\d[A-Z]DT)?")  # the database links CET to Brussels, and EST to Panama


def stated_time_zone(zone: str) -> str | None:
    """For the zone id in a trace or a service: its time zone, where there is no doubt of it."""
    sole = {country: zones[0] for country, zones in _time_zones_by_country().items() if len(zones) == 1}
    return _by_longest_prefix(zone, sole | _STATED)


def main_time_zone(zone: str) -> str | None:
    """For a built-in zone: the time zone of most of its people. The world has none."""
    return _by_longest_prefix(zone, _main_time_zones())


def zone_of_time_zone(time_zone: str) -> str | None:
    """The built-in zone that a machine with this time zone is probably in. None if it names no place, as UTC does."""
    zones = {name: country for country, names in _time_zones_by_country().items() for name in names}
    zones |= {str(main_time_zone(region)): region for region in _REGIONS_BY_TIME_ZONE.split()}
    if time_zone in zones or _ABBREVIATION.fullmatch(time_zone):
        return zones.get(time_zone)
    link = re.search(rf"^L (\S+) {re.escape(time_zone)}$", _read("tzdata.zi"), re.MULTILINE)  # as for Asia/Calcutta
    return zones.get(link[1]) if link else None


def country_names() -> dict[str, str]:
    """By ISO code, for every country and territory that has a time zone."""
    return {code: name for code, name in _rows("iso3166.tab") if code in _time_zones_by_country()}


@functools.cache
def _main_time_zones() -> dict[str, str]:
    first = {country: zones[0] for country, zones in _time_zones_by_country().items()}
    return first | _STATED | {zone: name for name, zones in _MAIN.items() for zone in zones.split()}


@functools.cache
def _time_zones_by_country() -> dict[str, list[str]]:
    zones: dict[str, list[str]] = {}
    for country, _, name, *_ in _rows("zone.tab"):
        zones.setdefault(country, []).append(name)
    return zones


def _by_longest_prefix(zone: str, known: Mapping[str, str]) -> str | None:
    parts = zone.upper().replace("_", "-").split("-")
    prefixes = ("-".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((known[prefix] for prefix in prefixes if prefix in known), None)


def _rows(file: str) -> list[list[str]]:
    return [line.split("\t") for line in _read(file).splitlines() if not line.startswith("#")]


def _read(file: str) -> str:
    return importlib.resources.files("tzdata").joinpath(f"zoneinfo/{file}").read_text(encoding="utf-8")
