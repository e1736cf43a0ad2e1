import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lowtide import wording
from lowtide.comparison.grid import name_values, value_names, variant_label
from lowtide.comparison.manifest import Cell, read_manifest
from lowtide.comparison.target import MIXED_METRICS, Target, common_score, find_target, parse_target
from lowtide.comparison.trade_off import TradeOff, trade_off
from lowtide.comparison.verdict import MIXED_ACCOUNTINGS, Candidate, Verdict, counting_rules, judge
from lowtide.results import Result, read
from lowtide_coordinator.storage.flags import DROP_OUT
from lowtide_coordinator.storage.record import Description
from lowtide_coordinator.storage.summary import Summary
from lowtide_coordinator.storage.summary.scores import Score
from lowtide_core.learning.algorithms import CLOSED_FORM
from lowtide_core.learning.scores import RETURN

MIXED_MODELS = (
    "These runs do not learn the same model: one-shot changes the model to a linear layer on fixed features. "
    "Weigh its grams against its score."
)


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
    """One setting, over its finished seeds. Scores are None where there are none."""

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
    score: Score | None  # its runs' own metric, which the next four are of
    best_score: Spread | None
    final_score: Spread | None
    model_score: Spread | None  # of the saved model
    worst_device: Spread | None
    epsilon: float | None = None  # the largest of any seed's; None without differential privacy
    seconds: Spread | None = None  # the sum of a run's rounds
    seconds_to_target: Spread | None = None
    wasted_grams: Spread | None = None  # part of the extra total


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
    score: Score | None  # the runs' own metric; None if they differ in it
    target: Target | None
    target_accuracy: float | None  # that target's value, if it is an accuracy
    cheapest: Verdict | None  # over the whole run; None with a single variant
    cheapest_to_target: Verdict | None
    unbeaten: TradeOff | None = None  # the variants that no other beats on both time and carbon to the target

    @property
    def failed(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.status == "failed"]

    def result(self, cell: Cell) -> Result:
        return read(self.folder / cell.folder)


def read_comparison(
    folder: str | Path, target_accuracy: float | str | None = None, *, target: float | str | None = None
) -> Comparison:
    """The comparison in `folder`, with the cells that have ended so far. A target replaces its own."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    groups: dict[str, dict[int, Result]] = {json.dumps(cell.settings): {} for cell in manifest.cells}
    for cell in manifest.cells:
        if cell.status == "finished":
            groups[json.dumps(cell.settings)][cell.seed] = read(folder / cell.folder)
    variants = [(json.loads(settings), runs) for settings, runs in groups.items() if runs]
    results = [run for _, runs in variants for run in runs.values()]
    chosen = parse_target(target_accuracy, target) or manifest.chosen_target
    found = find_target([[run.summary for run in runs.values()] for _, runs in variants], chosen)
    score = common_score(run.summary for run in results)
    names = {key: value_names(values) for key, values in manifest.vary.items()}

    rows, whole, to_target = [], [], []
    warnings = [MIXED_ACCOUNTINGS] * mixes_accountings(run.description for run in results)
    warnings += [MIXED_MODELS] * mixes_models(run.description for run in results)
    warnings += [MIXED_METRICS] * (score is None and found is None)
    for settings, runs in variants:
        label = variant_label(zip(names, name_values(settings, names), strict=True)) or "all seeds"
        folders, summaries = {seed: run.folder for seed, run in runs.items()}, [run.summary for run in runs.values()]
        whole.append(Candidate.read(label, settings, folders, None))
        to_target.append(Candidate.read(label, settings, {} if found is None else folders, found))
        rows.append(_row(to_target[-1], list(runs), summaries))
        warnings += dict.fromkeys(f"{label}: {warning}" for run in summaries for warning in _warnings(run))
    notes = list(dict.fromkeys(note for run in results for note in run.summary.notes))
    accuracy = found.value if found and found.score.is_share else None
    findings = (
        notes,
        warnings,
        score,
        found,
        accuracy,
        judge(whole),
        judge(to_target, found),
        trade_off(to_target, found),
    )
    return Comparison(folder, manifest.vary, manifest.seeds, manifest.cells, rows, *findings)


def mixes_accountings(descriptions: Iterable[Description]) -> bool:
    return len({counting_rules(description) for description in descriptions}) > 1


def mixes_models(descriptions: Iterable[Description]) -> bool:
    return len({each.experiment.get("algorithm", {}).get("name") == CLOSED_FORM for each in descriptions}) > 1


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
        common_score(runs) if any(run.metric for run in runs) else None,
        Spread.of(run.best_score for run in runs),
        Spread.of(run.final_score for run in runs),
        Spread.of(run.model_score for run in runs),
        Spread.of(map(worst_device, runs)),
        epsilon=max((run.privacy.epsilon for run in runs if run.privacy.epsilon is not None), default=None),
        seconds=Spread.of(run.rounds_seconds for run in runs),
        seconds_to_target=Spread.of(cost.seconds for cost in variant.costs.values() if cost),
        wasted_grams=Spread.of(run.wasted.grams for run in runs),
    )


def worst_device(run: Summary) -> float | None:
    """Its held-out score. A metric of its training is none."""
    return run.spread.worst.value if run.spread and run.spread.worst and run.spread.scoring != "training" else None


def _warnings(run: Summary) -> Iterator[str]:
    yield from (f"some {activity} is unknown, and in no total; see ledger.csv." for activity in run.unknown)
    unasked = {flag: rounds for flag, rounds in run.flagged_rounds.items() if flag != DROP_OUT}
    yield from wording.trouble_lines(replace(run, flagged_rounds=unasked))
