"""The federated Q-learner of examples/robots.toml in each mode over three seeds, beside a random policy.

Usage: python benchmarks/papers/robots.py OUT [MODE...]
"""

import csv
import sys
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path
from statistics import fmean

import numpy as np

from lowtide.config.experiment_file import load_experiment
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_core.learning.environments.base import Environment
from lowtide_core.runtime.policy import REPLAY

EXAMPLE = Path(__file__).parents[2] / "examples" / "robots.toml"
SEEDS = (0, 1, 2)


def random_policy(episodes=5000):
    world, rng = Environment("robot-grid", 1000), np.random.default_rng(0)
    completed = [list(world.episode(lambda _: int(rng.integers(world.actions)), seed)) for seed in range(episodes)]
    returns = [sum(step.reward for step in steps) for steps in completed]
    print(
        f"Random policy, {episodes} episodes: mean return {fmean(returns):.1f}, "
        f"reaches the goal in {fmean(steps[-1].terminal for steps in completed):.1%}, "
        f"solves {fmean(earned >= world.threshold for earned in returns):.1%}."
    )


def main(out, *modes):
    random_policy()
    print("| Mode | Final return, by seed | Rounds until first solved | Total, g | Of which collection, g |")
    for mode in modes or ("fa-d", "fa", "cfa", "centralized"):
        finals, firsts, runs = [], [], []
        for seed in SEEDS:
            folder = Path(out) / f"{mode}-{seed}"
            runs.append(
                run_experiment(load_experiment(EXAMPLE, {"mode": mode, "seed": seed}), REPLAY, folder, Observer(), 1)
            )
            with (folder / "rounds.csv").open(encoding="utf-8") as file:
                rows = [row for row in csv.DictReader(file) if row["loss"]]
            finals.append(f"{-float(rows[-1]['loss']):.1f}")
            firsts.append(next((str(int(row["round"]) + 1) for row in rows if float(row["accuracy"]) == 1), "never"))
        total, collection = (fmean(run.grams[activity] for run in runs) for activity in ("total", "collection"))
        print(f"| {mode} | {', '.join(finals)} | {', '.join(firsts)} | {total:.3f} | {collection:.4f} |", flush=True)


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main(*sys.argv[1:])
