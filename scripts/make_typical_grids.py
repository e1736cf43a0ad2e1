"""Computes profiles/lowtide_profiles/typical/*.toml from hourly Electricity Maps traces of 2024.

Usage: python scripts/make_typical_grids.py FILE...
A file is a download from the Electricity Maps portal, or a table of life-cycle values with a time in its
first column and a column for each zone. Where two files give the same table, the earlier one counts.
"""

import csv
import sys
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from statistics import fmean

from lowtide_profiles import typical

ZONES = ("AU-NSW", "AU-QLD", "AU-SA", "AU-TAS", "AU-VIC", "DE", "FR", "GB", "PL", "SE", "US-CAL-CISO")
YEAR = 2024
HEADER = f"""\
# Typical carbon intensity of {{zone}} in g/kWh: means of the hours of {YEAR}, not a record of any day.
# One row for each month, one value for each hour of the day in UTC.
# Computed by scripts/make_typical_grids.py from data by Electricity Maps (electricitymaps.com), ODbL 1.0.
"""


def main(paths: list[Path]) -> None:
    tables: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        header, *rows = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
        rows = [row for row in rows if row[0].startswith(str(YEAR))]
        if rows and header[3].lower() == "zone id":
            columns = {(rows[0][3], "direct"): 4, (rows[0][3], "lifecycle"): 5}
        else:
            columns = {(zone, "lifecycle"): index for index, zone in enumerate(header)}
        for (zone, basis), index in columns.items():
            if rows and zone in ZONES:
                tables[zone].setdefault(basis, table([(row[0], row[index]) for row in rows]))
    for zone in ZONES:
        body = "".join(f"\n{basis} = [\n{rows}]\n" for basis, rows in sorted(tables[zone].items()))
        Path(typical.__file__).with_name(f"{zone}.toml").write_text(HEADER.format(zone=zone) + body)


def table(points: list[tuple[str, str]]) -> str:
    cells = defaultdict(list)
    for stamp, value in points:
        time = datetime.fromisoformat(stamp)
        cells[time.month, time.hour].append(float(value))
    means = [[round(fmean(cells[month, hour]), 1) for hour in range(24)] for month in range(1, 13)]
    return "".join(f"  {row},\n" for row in means)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
