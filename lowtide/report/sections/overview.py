"""The top of the page: what was run, what came of it, and what a reader must know before trusting that."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath

from lowtide import formats
from lowtide.report.run import Run
from lowtide.report.section import Cell, Column, ReportTable, Section
from lowtide.report.sections.carbon import SOURCES, grams_obtained
from lowtide.report.sections.participation import counts, fairness
from lowtide.report.study import MAX_PANELS, Study
from lowtide_core.accounting.ledger import COMMUNICATION

_KINDS = {
    "replay": "replayed on a virtual clock",
    "dry-run": "schedule and carbon alone, without training",
    "run": "run on one machine over MQTT",
    "testbed": "run on a testbed",
}
_OBTAINED = {"measured": "measured by a meter", "replayed": "replayed from recorded profiles", "modelled": "modelled"}
_PARTS = (("training", "Device training", ("training",)), ("communication", "Communication", COMMUNICATION))
_RESULTS: tuple[tuple[Column, Callable[[Run], float | None]], ...] = (
    (Column("best_accuracy", "Best accuracy", formats.percent), lambda run: run.summary.best_accuracy),
    (Column("final_accuracy", "Final accuracy", formats.percent), lambda run: run.summary.final_accuracy),
    (Column("grams_total", "Total", grams=True), lambda run: run.summary.grams["total"]),
    (Column("grams_training", "Device training", grams=True), lambda run: run.summary.grams["training"]),
    (Column("grams_hindsight", "Best fair training", grams=True), lambda run: run.summary.hindsight),
    (Column("grams_communication", "Communication", grams=True), lambda run: run.summary.grams["communication"]),
    (Column("fairness", "Fairness", "{:.3f}".format), fairness),
    (Column("rounds", "Rounds", formats.count), lambda run: run.summary.rounds),
)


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
    warnings: list[str]
    notes: list[str]


def summarise_study(study: Study) -> Overview:
    headlines = [] if study.compared else list(_headlines(study.runs[0]))
    return Overview(study.name, _subtitle(study), headlines, list(_warnings(study)), list(_notes(study)))


def section(study: Study) -> Section:
    tables = [_results_table(study)] if study.variants else []
    if study.gaps:
        columns = [*study.key_columns, Column("seed", "Seed", str), Column("folder", "Folder"), Column("why", "Why")]
        rows: list[list[Cell]] = [[*gap.values, gap.seed, gap.folder, gap.why] for gap in study.gaps]
        tables.append(ReportTable("missing-cells", "Cells without a result", columns, rows, "They are in no figure."))
    return Section("Results", tables=tables)


def _results_table(study: Study) -> ReportTable:
    rows: list[list[Cell]] = [
        [*variant.values, len(variant.runs), *(study.pooled(list(map(read, variant.runs))) for _, read in _RESULTS)]
        for variant in study.variants
    ]
    columns = [*study.key_columns, Column("seeds", "Seeds"), *(column for column, _ in _RESULTS)]
    caption = "Mean ± standard deviation over the seeds. Accuracy is on the test set; carbon is in CO₂e. "
    caption += "Best fair training is the least, in hindsight, that any schedule under the fairness rules emits."
    return ReportTable("results", "Accuracy, carbon and fairness", columns, rows, caption)


def _subtitle(study: Study) -> str:
    """What all the runs have in common."""
    facts = [list(_facts(run)) for run in study.runs]
    common = [fact for fact in facts[0] if all(fact in others for others in facts)] if facts else []
    if study.compared:
        varied = f" of {', '.join(study.keys)}" if study.keys else ""
        common.insert(0, f"Comparison{varied} in {formats.counted(len(study.runs), 'run')}")
    return " · ".join(common)


def _facts(run: Run) -> Iterator[str]:
    yield f"mode {run.setting('mode')}"
    if any(round.devices for round in run.rounds):
        yield f"strategy {PurePath(run.setting('selection.strategy')).name}"
    if run.setting("recipe") != "plain":
        yield f"recipe {run.setting('recipe')}"
    sources = [run.setting("reinforcement.environment") or run.setting("data.dataset")]
    names = [PurePath(name).name for name in (run.setting("model.name"), *(run.setting("data.stages") or sources))]
    yield f"{names[0]} on {', then '.join(names[1:])}"
    yield formats.counted(run.setting("fleet.devices"), "device")
    yield formats.counted(len(run.rounds) if run.summary.ended else run.setting("rounds"), "round")
    yield _KINDS[run.description.kind]


def _headlines(run: Run) -> Iterator[Headline]:
    summary, total = run.summary, run.summary.grams["total"]
    if not run.origins:
        return
    if summary.best_accuracy is not None and summary.final_accuracy is not None:
        label = "Final accuracy" if summary.ended else "Latest accuracy"
        yield Headline(label, f"{summary.final_accuracy:.1%}", f"{summary.best_accuracy:.1%} at best")
    totals = [Headline("Total carbon", formats.mass(total), f"CO₂e, extra; {_between(summary.grams_range, total)}")]
    if summary.unknown:
        totals[0] = replace(totals[0], detail=f"{totals[0].detail}, and some unknown")
    if (wall := summary.wall) is not None:
        detail = f"all that the hardware drew; {_between(wall.grams_range, wall.grams)}"
        metered = any(origin.activity == "unattributed" for origin in run.origins)
        totals.insert(0 if metered else 1, Headline("At the wall", formats.mass(wall.grams), detail))
    yield from totals
    for part, label, activities in _PARTS:
        share = f"{formats.percent(summary.grams[part] / (total or 1))} of the total"
        if part == "communication":
            share += f", for {formats.number(sum(summary.bytes.values()) / 1e6)}\N{NO-BREAK SPACE}MB"
        unknown = any(activity in summary.unknown for activity in activities)
        if unknown and not any(activity in summary.sources for activity in activities):
            yield Headline(label, "unknown", "no row has a figure")
        else:
            share += ", and some unknown" if unknown else ""
            yield Headline(label, formats.mass(summary.grams[part], total), share)
    if summary.training_saved is not None and any(round.devices for round in run.rounds):
        change = f"{abs(summary.training_saved):.1%} {'less' if summary.training_saved >= 0 else 'more'}"
        yield Headline("Training carbon", change, "than random selection, by the estimates")
    if (index := fairness(run)) is not None:
        times = counts(run)
        yield Headline("Fairness", f"{index:.2f}", f"{times.min()} to {times.max()} trainings a device")


def _between(bounds: list[float], beside: float) -> str:
    return " to ".join(formats.mass(bound, beside) for bound in bounds)


def _warnings(study: Study) -> Iterator[str]:
    if not study.compared and (run := study.runs[0]).summary.status != "finished":
        done = f"{len(run.rounds):,} of {formats.counted(run.setting('rounds'), 'round')}"
        yield f"This run is unfinished. The figures below cover {done}, and more ledger rows may be to come."
    if (missing := study.planned_runs - len(study.runs)) > 0:
        not_run = f" ({waiting} not yet run)" if (waiting := missing - len(study.gaps)) > 0 else ""
        cells = formats.counted(study.planned_runs, "cell")
        yield f"There is no result from {missing} of {cells}{not_run}, so every figure is of the rest."
    if len({(run.summary.accounting, run.description.format) for run in study.runs}) > 1:
        yield "These runs differ in their accounting, or some were begun by release 0.1.0. Compare totals with care."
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
    if sum(len(panel.lines) for panel in study.panels()) < len(study.variants):
        yield f"Plots show the first {MAX_PANELS} groups of variants. The tables hold them all."


def _run_notes(run: Run, compared: bool) -> Iterator[str]:
    if run.summary.ended and len(run.rounds) < run.setting("rounds"):
        yield f"Ended early: {run.summary.ended}."
    for flag, rounds in run.summary.flagged_rounds.items():
        yield f"Flagged “{flag}” in rounds.csv: {'some rounds' if compared else formats.counted(rounds, 'round')}."
    yield from run.summary.notes
