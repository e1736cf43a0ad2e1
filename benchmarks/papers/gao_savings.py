"""CA-FCS's training carbon against random selection's, in Gao et al.'s settings and around them.

    python benchmarks/papers/gao_savings.py [--nsw TRACE.csv] [--states NSW VIC QLD SA TAS] [--seeds 5] [--out DIR]

Neither strategy reads a loss, so nothing is trained and no data set is needed. Each seed is a fleet that both share.
As in the paper, devices know their grids' true intensities.
"""

import argparse
from pathlib import Path

import lowtide
from lowtide.comparison.outcome import Spread

STATES = ["AU-NSW", "AU-VIC", "AU-QLD", "AU-SA", "AU-TAS"]
STRATEGIES = ["random", "ca-fcs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nsw", default="AU-NSW", help="the grid of New South Wales; default: its typical hours")
    parser.add_argument("--states", nargs=5, default=STATES, help="five grids; default: their typical hours")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/gao-savings"))
    options = parser.parse_args()
    # Typical hours are their own forecast.
    nsw, *states = (grid if grid in STATES else f"{grid}#forecast=actual" for grid in (options.nsw, *options.states))
    fashion, cifar = "gao-fashion-mnist-2", "gao-cifar100-20"
    scenarios = {
        **{f"{n}% by day": (fashion, {"fleet.daytime_share": n / 100}) for n in (10, 20, 30, 40)},
        "Five states": (fashion, {"fleet.grids": states}),
        **{f"CIFAR-100, cap {cap}": (cifar, {"selection.max_selections": cap}) for cap in (20, 40)},
    }
    print("| Scenario | Random, g | CA-FCS, g | CA-FCS's trainings | Saved for each training, % |\n" + "|---" * 5 + "|")
    for number, (name, (experiment, settings)) in enumerate(scenarios.items()):
        comparison = lowtide.compare(
            experiment,
            {"fleet.grids": [nsw]} | settings,
            vary={"selection.strategy": STRATEGIES},
            seeds=options.seeds,
            out=options.out / str(number),
            workers=options.workers,
            train=False,
        )
        if comparison.failed:
            raise SystemExit(comparison.failed[0].error)
        print(f"| {name} | {' | '.join(figures(comparison))} |", flush=True)


def figures(comparison: lowtide.Comparison) -> list[str]:
    """The saving is for each training, since a round that runs short would otherwise pass for one."""
    runs = [comparison.result(cell).summary for cell in comparison.cells]
    each = [run.grams["training"] / sum(run.selections.values()) for run in runs]
    saved = Spread.of(100 * (1 - ours / theirs) for theirs, ours in zip(each[::2], each[1::2], strict=True))
    random, ours = comparison.rows
    return [show(random.grams["training"], 3), show(ours.grams["training"], 3), show(ours.trainings, 0), show(saved, 1)]


def show(spread: Spread, decimals: int) -> str:
    return f"{spread.mean:.{decimals}f}" + (f" ± {spread.deviation:.{decimals}f}" if spread.deviation else "")


if __name__ == "__main__":
    main()
