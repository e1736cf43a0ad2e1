"""Rounds and grams to a validation loss of 0.2 in each mode, in the MNIST setting of Savazzi et al.

Usage: python benchmarks/papers/savazzi_modes.py OUT [MNIST_FOLDER]

Each mode trains once, under the physical accounting. A dry run of as many rounds gives the paper's accounting.
"""

import sys
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

from lowtide.config.experiment_file import load_experiment
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_core.runtime.policy import DRY_RUN, REPLAY

SETTING = {
    "rounds": 120,
    "data.dataset": "mnist",
    "data.samples_per_device": 1000,
    "data.labels_per_device": 6,
    "data.validation": 0.05,
    "model.name": "lenet",
    "training.epochs": 1,
    "training.batch_size": 20,
    "training.learning_rate": 0.1,
    "selection.strategy": "round-robin",
    "selection.per_round": 20,
    "fleet.devices": 30,
    "fleet.grids": [900],
    "stop.loss": 0.2,
    "consensus.observe_every": 4,
}
PAPER = {"fleet.link": "savazzi-wifi", "fleet.fixed_share": 0}
NEIGHBOURS = {"iid": 1, "labels": 3}


def main(out, folder=None):
    print("| Split | Mode | Rounds | Test accuracy | Computing, g | Traffic, g | Extra, g | Savazzi, g | Ended |")
    for partition in ("iid", "labels"):
        for mode in ("centralized", "fa-d", "fa", "cfa"):
            settings = SETTING | {"mode": mode, "data.partition": partition} | ({"data.dir": folder} if folder else {})
            settings |= {"consensus.neighbours": NEIGHBOURS[partition]} if mode == "cfa" else {}
            name = f"{partition}-{mode}"
            run = run_experiment(load_experiment(None, settings), REPLAY, Path(out) / name, Observer(), 1)
            settings = {key: value for key, value in settings.items() if key != "stop.loss"} | {"rounds": run.rounds}
            experiment = load_experiment(None, settings | PAPER)
            paper = run_experiment(experiment, DRY_RUN, Path(out) / f"{name}-savazzi", Observer(), 1)
            grams = run.grams
            print(
                f"| {partition} | {mode} | {run.rounds} | {run.final_accuracy:.1%} "
                f"| {grams['training'] + grams['server']:.3f} | {grams['communication']:.3f} | {grams['total']:.3f} "
                f"| {paper.grams['total']:.3f} | {run.ended} |",
                flush=True,
            )


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main(*sys.argv[1:])
