"""Times each mode, strategy, algorithm, option and command, small and large, by the command line and through Python.

Usage: python -m benchmarks.speed.features FASHION_MNIST_FOLDER [WORD]    (WORD picks the cases whose names hold it)
"""

import os
import sys
import tempfile
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

import lowtide
from benchmarks.speed.scaling import measure, options
from lowtide_coordinator.modes.base import MODES
from lowtide_coordinator.selection.base import STRATEGIES
from lowtide_core.learning.algorithms import ALGORITHMS

WORKLOAD = f"{Path(__file__).parents[2] / 'examples/scikit/digits.py'}:Digits"
NOISE = {"privacy.clip": 0.3, "privacy.noise": 1}
NEEDS = {  # of algorithms
    "fedbn": {"model.name": "resnet18", "data.samples_per_device": 10, "rounds": 2},
    "krum": {"selection.per_round": 5},
}
OPTIONS = {
    "stragglers": {"fleet.speed_spread": "phones", "fleet.dropout": 0.1, "selection.extra": 1},
    "noise": NOISE,
    "secure aggregation": {"privacy.secure_aggregation": True},
    "noise on devices": NOISE | {"privacy.secure_aggregation": True},
    "blur": {"fleet.share_details": False, "fleet.blur": "rounds"},
}


def cases(data):
    small = {"rounds": 4, "training.epochs": 1}
    large = small | {"data.dataset": "fashion-mnist", "data.dir": data, "fleet.devices": 300, "rounds": 10}
    for size, base in (("small", small), ("large", large)):
        for mode in sorted(set(MODES.built_in()) - {"flower"}):
            yield f"mode {mode}, {size}", base | {"mode": mode} | ({"split.cut": 3} if mode == "split" else {})
        for strategy in sorted(set(STRATEGIES.built_in()) - {"app", "one-turn"}):
            yield f"strategy {strategy}, {size}", base | {"selection.strategy": strategy, "rounds": 12}
        for algorithm in ALGORITHMS.built_in():
            yield f"algorithm {algorithm}, {size}", base | NEEDS.get(algorithm, {}) | {"algorithm.name": algorithm}
        yield f"workload in scikit-learn, {size}", base | {"workload.name": WORKLOAD}
        yield f"recipe frugal, {size}", base | {"recipe": "frugal"}
        for name, settings in OPTIONS.items():
            yield f"option {name}, {size}", base | settings


def cpu_s():
    return sum(os.times()[:4])


def main(data, word=""):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        lowtide.replay(None, {"rounds": 1}, out=scratch / "warm")
        print(f"{'CPU seconds':36} {'replay()':>9} {'run()':>9} {'command':>9}")
        for number, (name, settings) in enumerate(cases(data)):
            if word in name:
                spent = []
                for start in (lowtide.replay, lowtide.run):
                    before = cpu_s()
                    start(None, settings, out=scratch / f"{number}-{start.__name__}")
                    spent.append(cpu_s() - before)
                spent.append(measure("replay", *options(settings), "--out", scratch / str(number))[1])
                print(f"{name:36}", *(f"{seconds:9.2f}" for seconds in spent), flush=True)
        for command in (
            ["doctor"],
            ["profile", "list"],
            ["grid", "show", "GB"],
            ["advise"],
            ["report", scratch / "warm"],
            ["init", scratch / "lab", "--host", "127.0.0.1"],
            ["enroll", scratch / "lab", "pi", "--out", scratch / "pi.join"],
            ["compare", "--vary", "selection.strategy=random,ca-fcs", "--seeds", 2, "--out", scratch / "grid"],
        ):
            if word in f"command {command[0]}":
                print(f"{'command ' + command[0]:56} {measure(*command)[1]:9.2f}", flush=True)


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main(*sys.argv[1:])
