"""The recipe one-shot against plain CA-FCS, on W1's fleet.

Usage: python -m benchmarks.carbon.one_shot DATA [--dataset mnist] [--model cnn] [--splits two] [--seeds 3] [--out DIR]

DATA is the data set's folder. A run that has finished under --out is not run again: delete it when the code changes.
"""

from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path
from statistics import fmean

import lowtide
from benchmarks.carbon.frugal import SPLITS, W1, spread


def replays(options, split, recipe):
    settings = W1 | SPLITS[split] | {"data.dataset": options.dataset, "data.dir": options.data, "recipe": recipe}
    settings |= {"model.name": options.model, "fleet.grids": ["AU-NSW"]}
    name = f"{options.dataset}-{options.model}-{split}-{recipe}"
    return [
        lowtide.replay(None, settings | {"seed": seed}, out=options.out / f"{name}-{seed}").summary
        for seed in range(options.seeds)
    ]


def grams(runs):
    return fmean(run.grams["total"] for run in runs)


def grams_with_range(runs):
    low, high = (fmean(run.grams_range[end] for run in runs) for end in (0, 1))
    return f"{grams(runs):.3g} ({low:.2g} to {high:.2g})"


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--dataset", default="fashion-mnist")
    parser.add_argument("--model", default="mlp", help="that CA-FCS trains")
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=SPLITS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/one-shot"))
    options = parser.parse_args()
    print("| Split | CA-FCS's best, % | One-shot, % | CA-FCS, g | One-shot, g | Times less |\n|---" + "|--:" * 5 + "|")
    for split in options.splits:
        plain, once = (replays(options, split, recipe) for recipe in ("plain", "one-shot"))
        scores = spread(100 * run.best_accuracy for run in plain), spread(100 * run.final_accuracy for run in once)
        cells = split, *scores, grams_with_range(plain), grams_with_range(once), f"{grams(plain) / grams(once):.0f}"
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
