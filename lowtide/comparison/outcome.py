import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lowtide import wording
from lowtide.comparison.grid import name_values, value_names, variant_label
from lowtide.comparison.manifest import Cell, read_manifest
from lowtide.comparison.target import default_target, parse_target
from lowtide.comparison.verdict import MIXED_ACCOUNTINGS, Candidate, Verdict, counting_rules, judge
from lowtide.results import Result, read
from lowtide_coordinator.storage.record import Description
from lowtide_coordinator.storage.summary import Summary
from lowtide_coordinator.storage.summary.scores import RETURN, Score


@dataclass(frozen=True)
class Spread:
    """A figure's mean and standard deviation over seeds."""

    mean: float
    deviation: float | None  # the sample's standard deviation; None for a single seed

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        """Of those that are known."""
        known = [value for value in values if value is not None]
        return cls(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


@dataclass(frozen=True)
class Row:
    """One setting, over its finished seeds. Accuracies are None without training."""

    settings: dict[str, Any]
    seeds: list[int]
    best_accuracy: Spread | None
    final_accuracy: Spread | None
    trainings: Spread | None
    grams: dict[str, Spread | None]  # under the names of Summary.grams
    grams_range: list[float]  # of the extra total, from 5 to 95%; each end is a mean over the seeds
    wall_grams: Spread | None  # never to be added to the extra total
    grams_to_target: Spread | None  # of the seeds that reached it
    seeds_at_target: int
    final_return: Spread | None  # in reinforcement learning


@dataclass(frozen=True)
class Comparison:
    """A comparison's results: its cells, and each setting's means over the seeds."""

    folder: Path
    vary: dict[str, list[Any]]
    seeds: list[int]
    cells: list[Cell]
    rows: list[Row]
    notes: list[str]  # every caveat of its runs
    warnings: list[str]  # reasons to distrust a figure
    score: Score  # what the accuracies are
    target_accuracy: float | None
    cheapest: Verdict | None  # over the whole run; None with a single variant
    cheapest_to_target: Verdict | None

    @property
    def failed(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.status == "failed"]

    def result(self, cell: Cell) -> Result:
        return read(self.folder / cell.folder)


def read_comparison(folder: str | Path, target_accuracy: float | str | None = None) -> Comparison:
    """The comparison in `folder`, with the cells that have ended so far. The target replaces its own."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    groups: dict[str, dict[int, Result]] = {json.dumps(cell.settings): {} for cell in manifest.cells}
    for cell in manifest.cells:
        if cell.status == "finished":
            groups[json.dumps(cell.settings)][cell.seed] = read(folder / cell.folder)
    variants = [(json.loads(settings), runs) for settings, runs in groups.items() if runs]
    results = [run for _, runs in variants for run in runs.values()]
    bests = ([run.summary.best_accuracy for run in runs.values()] for _, runs in variants)
    target = parse_target(target_accuracy) or manifest.target_accuracy or default_target(bests)
    names = {key: value_names(values) for key, values in manifest.vary.items()}

    rows, whole, to_target = [], [], []
    warnings = [MIXED_ACCOUNTINGS] * mixes_accountings(run.description for run in results)
    for settings, runs in variants:
        label = variant_label(zip(names, name_values(settings, names), strict=True)) or "all seeds"
        folders, summaries = {seed: run.folder for seed, run in runs.items()}, [run.summary for run in runs.values()]
        whole.append(Candidate.read(label, settings, folders, None))
        to_target.append(Candidate.read(label, settings, {} if target is None else folders, target))
        rows.append(_row(to_target[-1], list(runs), summaries))
        warnings += dict.fromkeys(f"{label}: {warning}" for run in summaries for warning in _warnings(run))
    notes = list(dict.fromkeys(note for run in results for note in run.summary.notes))
    score = Score.common(run.summary.score for run in results)
    findings = notes, warnings, score, target, judge(whole), judge(to_target, target)
    return Comparison(folder, manifest.vary, manifest.seeds, manifest.cells, rows, *findings)


def mixes_accountings(descriptions: Iterable[Description]) -> bool:
    return len({counting_rules(description) for description in descriptions}) > 1


def _row(variant: Candidate, seeds: list[int], runs: list[Summary]) -> Row:
    to_target = [cost.grams for cost in variant.costs.values() if cost]
    return Row(
        variant.settings,
        seeds,
        Spread.of(run.best_accuracy for run in runs),
        Spread.of(run.final_accuracy for run in runs),
        Spread.of(sum(run.selections.values()) for run in runs),
        {activity: Spread.of(run.grams.get(activity) for run in runs) for activity in runs[0].grams},
        [fmean(ends) for ends in zip(*(run.grams_range for run in runs), strict=True)],
        Spread.of(run.wall.grams for run in runs if run.wall),
        Spread.of(to_target),
        len(to_target),
        Spread.of(run.metrics.get(RETURN) for run in runs),
    )


def _warnings(run: Summary) -> Iterator[str]:
    yield from (f"some {activity} is unknown, and in no total; see ledger.csv." for activity in run.unknown)
    yield from wording.trouble_lines(run)
