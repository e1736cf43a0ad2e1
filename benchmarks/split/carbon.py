"""The moving cut of ResNet-18 against every fixed one, over two days of recorded grids.

Usage: python benchmarks/split/carbon.py CIFAR10_FOLDER TRACES_FOLDER [PROFILE]

TRACES_FOLDER holds Electricity Maps' hourly files for 2024, and forecasts are perfect. Nothing is trained, since every
cut gives the same model, and the same bytes are sent and counted without it.
"""

import sys
import tempfile
from argparse import ArgumentParser, RawTextHelpFormatter
from collections import Counter
from pathlib import Path

from lowtide.config.experiment_file import load_experiment
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_coordinator.storage.record import Record
from lowtide_core.runtime.policy import DRY_RUN

CABLE = "ethernet"
CUTS = range(1, 9)
SETTING = {
    "mode": "split",
    "rounds": 24,
    "data.dataset": "cifar10",
    "data.partition": "iid",
    "data.samples_per_device": 500,
    "model.name": "resnet18",
    "training.batch_size": 50,
    "selection.strategy": "round-robin",
    "selection.per_round": 2,
    "fleet.devices": 8,
    "fleet.window_hours": 24,
    "clock.round": "2h",
}
# The devices' zones, the server's, and what else differs.
SCENARIOS = {
    "Two grids": (["AU-NSW", "AU-SA"], "AU-SA", {"fleet.link": CABLE, "server.phi": 1.0}),
    "Two grids, idle server counted": (
        ["AU-NSW", "AU-SA"],
        "AU-SA",
        {"fleet.link": CABLE, "server.phi": 1.0, "split.bill_idle_server": True},
    ),
    "Sun and wind": (["AU-SA"], "GB", {"fleet.link": CABLE, "server.phi": 1.5}),
    "One grid": (["AU-NSW"], "AU-NSW", {"fleet.link": CABLE}),
    "One grid, Wi-Fi": (["AU-NSW"], "AU-NSW", {"fleet.link": "wifi"}),
}


def emitted(settings):
    with tempfile.TemporaryDirectory() as folder:
        summary = run_experiment(load_experiment(None, settings), DRY_RUN, Path(folder) / "run", Observer(), 1)
        with Record.open(Path(folder) / "run") as record:
            used = Counter(int(e.detail.split()[1]) for e in record.ledger() if e.activity == "training")
    return summary.grams["total"], used


def main(data, traces, profile=None):
    def trace(zone):
        return str(Path(traces) / f"{zone}_2024_hourly.csv#forecast=actual")

    print("| Scenario | Whole, g | Best fixed cut | Its g | Moving, g | Less than the best | Trainings at each cut |")
    for name, (zones, server, extra) in SCENARIOS.items():
        settings = SETTING | {"data.dir": data, "fleet.grids": list(map(trace, zones)), "server.grid": trace(server)}
        settings |= extra | ({"fleet.profiles": [profile]} if profile else {})
        fixed = {cut: emitted(settings | {"split.cut": cut})[0] for cut in CUTS}
        moving, used = emitted(settings | {"split.cut": "carbon"})
        best = min(fixed, key=fixed.get)
        print(
            f"| {name} | {fixed[CUTS[-1]]:.4f} | {best} | {fixed[best]:.4f} | {moving:.4f} "
            f"| {1 - moving / fixed[best]:.1%} | {', '.join(f'{cut}: {n}' for cut, n in sorted(used.items()))} |",
            flush=True,
        )
        if moving > fixed[best]:
            sys.exit(f"The moving cut emitted {moving - fixed[best]:.2g} g more than cut {best}.")


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main(*sys.argv[1:])
