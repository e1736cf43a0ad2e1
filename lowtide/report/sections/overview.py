"""The top of the page: what was run, what came of it, and what a reader must know before trusting that."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import TypeAlias

from lowtide import formats, scores, wording
from lowtide.comparison.outcome import MIXED_MODELS, mixes_accountings, mixes_models, worst_device
from lowtide.comparison.target import MIXED_METRICS
from lowtide.comparison.trade_off import trade_off
from lowtide.comparison.verdict import MIXED_ACCOUNTINGS, judge
from lowtide.report.run import Run
from lowtide.report.section import Cell, Column, ReportTable, Section
from lowtide.report.sections.carbon import SOURCES, grams_obtained
from lowtide.report.sections.participation import counts, fairness
from lowtide.report.study import MAX_PANELS, Study
from lowtide_coordinator.storage.summary import Summary
from lowtide_coordinator.storage.summary.scores import Score
from lowtide_core.learning.scores import RETURN

_Figure: TypeAlias = tuple[Column, Callable[[Run], float | None]]

_KINDS = {
    "replay": "replayed on a virtual clock",
    "dry-run": "schedule and carbon alone, without training",
    "run": "run on one machine over MQTT",
    "testbed": "run on a testbed",
}
_OBTAINED = {"measured": "measured by a meter", "replayed": "replayed from recorded profiles", "modelled": "modelled"}
_PARTS = {"training": "Device training", "server": "Server", "communication": "Communication", "other": "All else"}
_EPSILON: _Figure = Column("epsilon", "Epsilon", formats.epsilon), lambda run: run.summary.privacy.epsilon
_WASTED: _Figure = Column("grams_wasted", "Of all, wasted", grams=True), lambda run: run.summary.wasted.grams


@dataclass(frozen=True)
class Headline:
    """One figure at the top of the page."""

    label: str
    value: str
    detail: str


@dataclass(frozen=True)
class Overview:
    """The title, the main figures and the warnings."""

    title: str
    subtitle: str
    headlines: list[Headline]
    verdicts: list[str]
    warnings: list[str]
    notes: list[str]


def summarise_study(study: Study) -> Overview:
    headlines = [] if study.compared else list(_headlines(study.runs[0]))
    findings = list(_verdicts(study)), list(_warnings(study)), list(_notes(study))
    return Overview(study.name, _subtitle(study), headlines, *findings)


def section(study: Study) -> Section:
    tables = [_results_table(study)] if study.variants else []
    if study.gaps:
        columns = [*study.key_columns, Column("seed", "Seed", str), Column("folder", "Folder"), Column("why", "Why")]
        rows: list[list[Cell]] = [[*gap.values, gap.seed, gap.folder, gap.why] for gap in study.gaps]
        title, caption = "Cells without a result", "They are in no figure."
        tables.append(ReportTable("missing-cells", title, columns, rows, caption, labels=len(study.keys) + 1))
    return Section("Results", tables=tables)


def _results_table(study: Study) -> ReportTable:
    figures: list[_Figure] = [
        *_score_figures(study),
        *[_EPSILON] * any(run.summary.privacy.noise for run in study.runs),
        (Column("seconds", "Time", formats.duration), lambda run: run.summary.rounds_seconds),
        (Column("grams_total", "Total", grams=True), lambda run: run.summary.grams["total"]),
        *((Column(f"grams_{part}", label, grams=True), _part_of(part)) for part, label in _PARTS.items()),
        *[_WASTED] * any(run.summary.wasted.tasks for run in study.runs),
        (Column("grams_hindsight", "Best fair training", grams=True), lambda run: run.summary.hindsight),
        (Column("fairness", "Fairness", "{:.3f}".format), fairness),
        (Column("rounds", "Rounds", formats.count), lambda run: run.summary.rounds),
    ]
    rows: list[list[Cell]] = [
        [*variant.values, len(variant.runs), *(study.pooled(list(map(read, variant.runs))) for _, read in figures)]
        for variant in study.variants
    ]
    columns = [*study.key_columns, Column("seeds", "Seeds"), *(column for column, _ in figures)]
    named = f"Scores are the {study.score.name}" if study.score else "Each metric has columns of its own"
    caption = f"Mean ± standard deviation over the seeds. {named}; carbon is extra CO₂e. "
    caption += "Best fair training is the least, in hindsight, that any schedule under the fairness rules emits."
    return ReportTable("results", "Learning, carbon and fairness", columns, rows, caption, labels=len(study.keys))


def _score_figures(study: Study) -> Iterator[_Figure]:
    """The columns of each run's own metric, which are empty for the runs that have another."""
    summaries = [run.summary for run in study.runs]

    def of(metric: str, read: Callable[[Summary], float | None]) -> Callable[[Run], float | None]:
        return lambda run: read(run.summary) if run.summary.metric == metric else None

    for metric, score in ({s.metric: s.score for s in summaries if s.metric} or {"accuracy": Score()}).items():
        show = scores.shown_as(score)
        if score.goal:
            yield Column(f"best_{metric}", f"Best {score.short}", show), of(metric, lambda s: s.best_score)
        yield Column(f"final_{metric}", f"Final {score.short}", show), of(metric, lambda s: s.final_score)
        if any(s.metric == metric and s.model_score not in (None, s.final_score) for s in summaries):
            yield Column(f"model_{metric}", "Saved model", show), of(metric, lambda s: s.model_score)
        if any(s.metric == metric and worst_device(s) is not None for s in summaries):
            yield Column(f"worst_device_{metric}", "Worst device", show), of(metric, worst_device)
    if all(s.metric == RETURN for s in summaries):
        yield Column("best_accuracy", "Best solved", formats.percent), lambda run: run.summary.best_accuracy
        yield Column("final_accuracy", "Final solved", formats.percent), lambda run: run.summary.final_accuracy


def _part_of(part: str) -> Callable[[Run], float]:
    return lambda run: wording.part_grams(run.summary.grams, part)


def _verdicts(study: Study) -> Iterator[str]:
    """To reach the target, and over the whole run."""
    for target in dict.fromkeys((study.target(study.variants), None)) if len(study.variants) > 1 else ():
        candidates = study.candidates(target)
        yield from (found.sentence for found in (judge(candidates, target), trade_off(candidates, target)) if found)


def _subtitle(study: Study) -> str:
    """What all the runs have in common."""
    facts = [list(_facts(run)) for run in study.runs]
    common = [fact for fact in facts[0] if all(fact in others for others in facts)] if facts else []
    if study.compared:
        varied = f" of {', '.join(study.keys)}" if study.keys else ""
        common.insert(0, f"Comparison{varied} in {formats.counted(len(study.runs), 'run')}")
    return " · ".join(common)


def _facts(run: Run) -> Iterator[str]:
    app = run.setting("flower.app")
    yield f"Flower app {PurePath(app).name}" if app else f"mode {run.setting('mode')}"
    if any(round.devices for round in run.rounds):
        yield f"strategy {PurePath(run.setting('selection.strategy')).name}"
    if run.setting("recipe") != "plain":
        yield f"recipe {run.setting('recipe')}"
    sources = [run.setting("reinforcement.environment") or run.setting("data.dataset")]
    names = [PurePath(name).name for name in (run.setting("model.name"), *(run.setting("data.stages") or sources))]
    own = run.setting("workload.name")
    if not app:
        yield f"workload {PurePath(own).name}" if own else f"{names[0]} on {', then '.join(names[1:])}"
    if (algorithm := run.setting("algorithm.name")) not in (None, "fedavg"):
        yield f"algorithm {PurePath(algorithm).name}"
    yield formats.counted(run.setting("fleet.devices"), "device")
    yield formats.counted(len(run.rounds) if run.summary.status == "finished" else run.setting("rounds"), "round")
    yield _KINDS[run.description.kind]


def _headlines(run: Run) -> Iterator[Headline]:
    if not run.origins:
        return
    summary = run.summary
    yield from _scores(summary)
    if (epsilon := summary.privacy.epsilon) is not None:
        yield Headline("Epsilon, at most", formats.epsilon(epsilon), wording.privacy_terms(summary.privacy))
    yield from _totals(summary)
    yield from _parts(summary)
    if summary.wasted.tasks:
        yield Headline("Wasted", formats.mass(summary.wasted.grams, summary.grams["total"]), wording.waste(summary))
    if summary.rounds:
        each = formats.duration(summary.rounds_seconds / summary.rounds)
        yield Headline("Time in rounds", formats.duration(summary.rounds_seconds), f"{each} a round")
    if summary.training_saved is not None:
        saved = wording.saving(summary.training_saved)
        yield Headline("Device training's carbon", saved, "than random selection, by the estimates")
    if (index := fairness(run)) is not None:
        times = counts(run)
        yield Headline("Fairness", f"{index:.2f}", f"{times.min()} to {times.max()} selections a device")


def _scores(summary: Summary) -> Iterator[Headline]:
    when = "Final" if summary.status == "finished" else "Latest"
    show = scores.shown_as(summary.score)
    if saved := scores.saved_model(summary):
        yield Headline("The saved model", *saved)
    if summary.metric:
        final = "not a number" if summary.final_score is None else show(summary.final_score)
        best = "" if summary.best_score is None else f"{show(summary.best_score)} at best"
        yield Headline(f"{when} {summary.score.name}", final, best)
    for score, value in scores.other_scores(summary)[:2]:
        yield Headline(f"{when} {score.name}", scores.shown_as(score)(value), "")
    if summary.spread and summary.spread.worst and (worst := worst_device(summary)) is not None:
        detail = f"{summary.spread.worst.device or 'private'}; the median is {show(summary.spread.median)}"
        yield Headline(f"Worst of {len(summary.spread.devices):,} devices", show(worst), detail)


def _totals(summary: Summary) -> list[Headline]:
    """What a meter saw comes first."""
    total, unknown = summary.grams["total"], ", and some unknown" * bool(summary.unknown)
    detail = f"CO₂e, extra; {formats.mass_range(summary.grams_range, total)}{unknown}"
    totals = [Headline("Extra carbon" if summary.metered else "Total carbon", formats.mass(total), detail)]
    if (wall := summary.wall) is not None:
        detail = f"all that the hardware drew in {formats.duration(wall.seconds)}; "
        detail += f"{formats.mass_range(wall.grams_range, wall.grams)}. Not to be added to the extra"
        totals.insert(0 if summary.metered else 1, Headline("At the wall", formats.mass(wall.grams), detail))
    return totals


def _parts(summary: Summary) -> Iterator[Headline]:
    """Of the extra total, which they add up to. The largest comes first."""
    total, grams = summary.grams["total"], {part: wording.part_grams(summary.grams, part) for part in _PARTS}
    for part in sorted(grams, key=grams.__getitem__, reverse=True):
        known, unknown = (
            [a for a in wording.PARTS[part] if a in found] for found in (summary.sources, summary.unknown)
        )
        share = f"{formats.percent(grams[part] / (total or 1))} of the extra"
        if part == "communication":
            share += f", for {formats.number(sum(summary.bytes.values()) / 1e6)}\N{NO-BREAK SPACE}MB"
        elif part == "other":
            share += f": {', '.join(known)}"
        if known:
            yield Headline(_PARTS[part], formats.mass(grams[part], total), share + ", and some unknown" * bool(unknown))
        elif unknown:
            yield Headline(_PARTS[part], "unknown", "no row has a figure")


def _warnings(study: Study) -> Iterator[str]:
    if not study.compared and (run := study.runs[0]).summary.status != "finished":
        done = f"{len(run.rounds):,} of {formats.counted(run.setting('rounds'), 'round')}"
        yield f"This run is unfinished. The figures below cover {done}, and devices may hold more ledger rows."
    if not study.compared:
        yield from wording.trouble_lines(study.runs[0].summary)
    if (missing := study.planned_runs - len(study.runs)) > 0:
        not_run = f" ({waiting} not yet run)" if (waiting := missing - len(study.gaps)) > 0 else ""
        cells = formats.counted(study.planned_runs, "cell")
        yield f"There is no result from {missing} of {cells}{not_run}, so every figure is of the rest."
    if mixes_accountings(run.description for run in study.runs):
        yield MIXED_ACCOUNTINGS
    if mixes_models(run.description for run in study.runs):
        yield MIXED_MODELS
    if study.score is None and study.target(study.variants) is None:
        yield MIXED_METRICS
    if unknown := sum(sum(run.summary.unknown.values()) for run in study.runs):
        activities = ", ".join(sorted({activity for run in study.runs for activity in run.summary.unknown}))
        yield f"The carbon of {formats.counted(unknown, 'ledger row')} ({activities}) is unknown, and is in no total."


def _notes(study: Study) -> Iterator[str]:
    grams = {source: math.fsum(grams_obtained(run, source) for run in study.runs) for source in SOURCES}
    if total := math.fsum(grams.values()):
        parts = ", ".join(f"{formats.percent(g / total)} {_OBTAINED[source]}" for source, g in grams.items() if g)
        yield f"The carbon is {parts}." + ("" if grams["measured"] else " None of it was measured as the work ran.")
    holders: dict[str, dict[str, None]] = {}
    for variant in study.variants:
        for note in (note for run in variant.runs for note in _run_notes(run, study.compared)):
            holders.setdefault(note, {})[study.label(variant)] = None
    for note, labels in holders.items():
        yield note if len(labels) == len(study.variants) else f"{note} (Applies to: {'; '.join(labels)}.)"
    if any(run.rounds for run in study.runs):
        yield "This page counts rounds from 1, and rounds.csv and ledger.csv from 0."
    if sum(len(panel.lines) for panel in study.panels()) < len(study.variants):
        yield f"Plots show the first {MAX_PANELS} groups of variants. The tables hold them all."


def _run_notes(run: Run, compared: bool) -> Iterator[str]:
    if run.summary.status == "finished" and len(run.rounds) < run.setting("rounds"):
        yield f"Ended early: {run.summary.ended}."
    if compared:
        yield from (f"Some rounds {wording.flag_in_words(flag)}." for flag in run.summary.flagged_rounds)
    yield from run.summary.notes
