"""Writes four weeks of made-up hourly readings for six houses: python houses.py [FOLDER]"""

import csv
import sys
from pathlib import Path

import numpy as np

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("houses")
folder.mkdir(exist_ok=True)
rng, hours = np.random.default_rng(0), np.arange(28 * 24)
times = np.datetime64("2024-01-01T00:00") + hours.astype("timedelta64[h]")
celsius = 4 - 4 * np.cos(2 * np.pi * (hours - 3) / 24) + 3 * np.sin(hours / 40)

for house in range(1, 7):
    morning, evening = (np.exp(-((hours % 24 - peak) ** 2) / 3) for peak in rng.normal((7, 19), 0.5))
    watts = rng.uniform(0.7, 1.3) * (300 + 900 * morning + 1800 * evening + 40 * (15 - celsius))
    with (folder / f"house-{house}.csv").open("w", newline="") as file:
        rows = zip(times, celsius.round(1), rng.normal(watts, 50).round(), strict=True)
        csv.writer(file).writerows([("time", "celsius", "watts"), *rows])
