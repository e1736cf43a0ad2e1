"""A device's measured CPU time at each cut of a ResNet in a live run, and how far its model is from the unsplit one.

Usage: python benchmarks/split/cpu.py CIFAR10_FOLDER [MODEL [CUT...]]

The time is that of the agent's whole process while it trains, with its share of MQTT and of hashing.
"""

import sys
import tempfile
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

import numpy as np
import safetensors.numpy

from lowtide.config.experiment_file import load_experiment
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_coordinator.storage.record import Record
from lowtide_core.runtime.policy import RUN

WANTED_SAVING = 0.7
SETTING = {
    "rounds": 2,
    "data.dataset": "cifar10",
    "data.partition": "iid",
    "data.samples_per_device": 640,
    "training.epochs": 1,
    "training.batch_size": 32,
    "training.learning_rate": 0.01,
    "training.momentum": 0.9,
    "training.device": "cpu",
    "selection.strategy": "round-robin",
    "selection.per_round": 1,
    "fleet.devices": 1,
    "fleet.meter": "cpu-time,core_watts=1",  # so that its joules are CPU seconds
}


def run(out, settings):
    summary = run_experiment(load_experiment(None, settings), RUN, out, Observer(), 1)
    with Record.open(out) as record:
        cpu_s = sum(entry.joules for entry in record.ledger() if entry.activity == "training")
    return cpu_s, summary.bytes["up"] + summary.bytes["down"], safetensors.numpy.load_file(out / "model.safetensors")


def main(data, model="resnet18", *cuts):
    settings, savings = SETTING | {"data.dir": data, "model.name": model}, []
    with tempfile.TemporaryDirectory() as folder:
        whole_s, size, whole = run(Path(folder) / "whole", settings)
        print("| Cut | Device's CPU, s | Saved | Traffic, MB | Largest difference in a weight |")
        print(f"| none (fa-d) | {whole_s:.2f} | | {size / 1e6:.0f} | |", flush=True)
        for cut in map(int, cuts or range(1, 8)):
            cpu_s, size, weights = run(Path(folder) / str(cut), settings | {"mode": "split", "split.cut": cut})
            difference = max(np.abs(weights[name] - whole[name]).max() for name in whole)
            savings.append(1 - cpu_s / whole_s)
            print(f"| {cut} | {cpu_s:.2f} | {savings[-1]:.0%} | {size / 1e6:.0f} | {difference:.1g} |", flush=True)
    if max(savings) < WANTED_SAVING:
        sys.exit(f"No cut saves {WANTED_SAVING:.0%}.")


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main(*sys.argv[1:])
