"""Computes the tables in profiles/lowtide_profiles/typical/.

Usage: python scripts/make_typical_grids.py YEARLY_FOLDER HOURLY_FILE...

YEARLY_FOLDER holds:
  electricitymaps_yearly_2024.json  CO2.js, data/output/electricity-maps/yearly_2024.json
  country_codes.csv                 CO2.js, data/fixtures/countries.csv
  egrid_2023_us_states.json         codecarbon 3.3.3, data/private_infra/2023/usa_emissions.json
  owid_ember_countries.csv          codecarbon 3.3.3, data/private_infra/global_energy_mix.json, as a table with the
                                    columns iso3, country, year, g_per_kwh and total_twh
An hourly file is a download of 2024 from the Electricity Maps portal, or a table of life-cycle values with a time in
its first column and a column for each zone. Where two files give the same table, the earlier one counts.
"""

import csv
import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from statistics import fmean, quantiles

from lowtide_core.grid.readers.units import unit_factor
from lowtide_profiles import typical

YEAR = 2024
# A run records the hash of a zone's table with this heading, so a change here stops unfinished runs from resuming.
HEADER = f"""\
# Typical carbon intensity of {{zone}} in g/kWh: means of the hours of {YEAR}, not a record of any day.
# One row for each month, one value for each hour of the day in UTC.
# Computed by scripts/make_typical_grids.py from data by Electricity Maps (electricitymaps.com), ODbL 1.0.
"""


def main(out: Path, yearly_folder: Path, hourly_files: list[Path]) -> None:
    (out / "hourly.toml").write_text(hourly_tables(hourly_files), encoding="utf-8", newline="\n")

    zones = json.loads((yearly_folder / f"electricitymaps_yearly_{YEAR}.json").read_bytes())
    rows = [(zone, each["zone"]["zoneName"], YEAR, each["carbonIntensity"]["value"]) for zone, each in zones.items()]
    write_means(out / "yearly-electricitymaps.csv", rows)

    codes = {row["country_code_iso_3"]: row["country_code_iso_2"] for row in read(yearly_folder / "country_codes.csv")}
    codes["ESH"] = "EH"
    countries = read(yearly_folder / "owid_ember_countries.csv")
    rows = [(codes[c["iso3"]], c["country"], c["year"], round(float(c["g_per_kwh"]))) for c in countries]
    write_means(out / "yearly-ember.csv", [row for row in rows if row[0] not in zones])
    (out / "world.toml").write_text(world_table(countries), encoding="utf-8", newline="\n")

    states = json.loads((yearly_folder / "egrid_2023_us_states.json").read_bytes())
    year, factor = states["_source"]["year"], unit_factor("lb/MWh")
    rows = [
        (*us_zone(name, state), year, round(state["emissions"] * factor))
        for name, state in states.items()
        if not name.startswith("_")
    ]
    write_means(out / "yearly-egrid.csv", rows)


def hourly_tables(paths: list[Path]) -> str:
    tables: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        header, *rows = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
        if not (rows := [row for row in rows if row[0].startswith(str(YEAR))]):
            continue
        if header[3].lower() == "zone id":
            columns = {(rows[0][3], "direct"): 4, (rows[0][3], "lifecycle"): 5}
        else:
            columns = {(zone, "lifecycle"): index for index, zone in enumerate(header) if index}
        for (zone, basis), index in columns.items():
            tables[zone].setdefault(basis, month_by_hour([(row[0], row[index]) for row in rows]))
    return "".join(
        f"[{zone}]\n{HEADER.format(zone=zone)}" + "".join(f"\n{b} = [\n{rows}]\n" for b, rows in sorted(bases.items()))
        for zone, bases in sorted(tables.items())
    )


def month_by_hour(points: list[tuple[str, str]]) -> str:
    cells = defaultdict(list)
    for stamp, value in points:
        time = datetime.fromisoformat(stamp)
        cells[time.month, time.hour].append(float(value))
    means = [[round(fmean(cells[month, hour]), 1) for hour in range(24)] for month in range(1, 13)]
    return "".join(f"  {row},\n" for row in means)


def world_table(countries: list[dict[str, str]]) -> str:
    """The mean is of all electricity. The range is of countries, since it stands for not knowing the country."""
    rates = [float(country["g_per_kwh"]) for country in countries]
    mean = fmean(rates, [float(country["total_twh"]) for country in countries])
    low, *_, high = quantiles(rates, n=20, method="inclusive")
    return (
        "# Life-cycle g/kWh: the mean of all electricity generated, and the 5 to 95% range of the countries' means.\n"
        "# Computed by scripts/make_typical_grids.py from data by Ember and Our World in Data, CC BY 4.0.\n"
        f"mean = {mean:.0f}\nrange = [{low:.0f}, {high:.0f}]\n"
    )


def us_zone(name: str, state: dict[str, object]) -> tuple[str, str]:
    if name == "usa":
        return "US", "United States"
    return f"US-{state['regionCode']}", name.title().replace(" Of ", " of ")


def read(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def write_means(path: Path, rows: Iterable[tuple[object, ...]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([("zone", "name", "year", "grams_per_kwh"), *sorted(rows)])


if __name__ == "__main__":
    main(Path(typical.__file__).parent, Path(sys.argv[1]), [Path(argument) for argument in sys.argv[2:]])
