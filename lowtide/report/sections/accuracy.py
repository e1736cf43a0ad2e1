"""What was learned, and the carbon that it took."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from lowtide import formats
from lowtide.comparison.target import whole_percent
from lowtide.report import style
from lowtide.report.curves import by_round_plot, seeds_caption
from lowtide.report.run import Floats, Run
from lowtide.report.section import Cell, Column, Plot, ReportTable, Section
from lowtide.report.study import Panel, Study
from lowtide_coordinator.storage.summary.scores import RETURN

_STEP_PERCENT = 5
_LOWER_TARGETS = 2


@dataclass(frozen=True)
class Reached:
    """The rounds and the carbon that it took to reach an accuracy."""

    rounds: int
    grams: float
    training_grams: float


def section(study: Study) -> Section:
    panels = [panel for panel in study.panels() if all(_is_scored(run) for run in panel.runs)]
    returns = [plot for panel in study.panels() if (plot := by_round_plot(study, panel, RETURN, "Mean return"))]
    if not panels:
        losses = (by_round_plot(study, panel, "loss", "Test loss") for panel in study.panels())
        return Section("Learning", plots=returns or [plot for plot in losses if plot])
    plots = [*returns, *(plot for panel in panels for plot in _plots(study, panel))]
    return Section("What was learned, and at what cost", (), plots, [_reach_table(study), *_stage_tables(study)])


def reached(run: Run, accuracy: float) -> Reached | None:
    """What had been spent by the end of the first round that scored this well."""
    rounds = np.flatnonzero(run.series("accuracy") >= accuracy)
    if not len(rounds):
        return None
    first = int(rounds[0])
    return Reached(first + 1, float(run.grams_so_far[first]), float(run.training_grams_so_far[first]))


def targets(study: Study) -> list[float]:
    """The study's target, round figures about it, and any stopping target."""
    target = study.target(study.variants) or 0.0
    common, top = whole_percent(target), whole_percent(max(run.summary.best_accuracy or 0.0 for run in study.runs))
    below = range((common - 1) // _STEP_PERCENT * _STEP_PERCENT, 0, -_STEP_PERCENT)[:_LOWER_TARGETS]
    percents = {*below, *({highest} if (highest := top // _STEP_PERCENT * _STEP_PERCENT) > common else ())}
    stops = {run.setting("stop.accuracy") for run in study.runs} - {None}
    return sorted({percent / 100 for percent in percents} | stops | {target})


def _is_scored(run: Run) -> bool:
    return run.summary.best_accuracy is not None


def _is_staged(panel: Panel) -> bool:
    """When the data changes, the best of an earlier stage says nothing about a later one."""
    return any(run.summary.stages for run in panel.runs)


def _plots(study: Study, panel: Panel) -> Iterator[Plot]:
    spread = seeds_caption(study, panel)
    height_in = 2.9 + 0.08 * (len(panel.lines) - 1)  # for the legend
    name, heading = study.score.name, formats.capitalised(study.score.name)
    accuracy = heading if _is_staged(panel) else f"The best {name} so far"
    ends = " The legend gives the figures at each line's end." if len(panel.runs) > 1 else ""
    yield Plot(
        panel.name("accuracy-carbon"),
        panel.title(f"{heading} against carbon"),
        f"{accuracy}, against the carbon of every activity. {spread}{ends}",
        functools.partial(_draw_against_carbon, panel, heading, "Total carbon", lambda run: run.grams_so_far),
        height_in,
    )
    if study.compared and all(run.training_grams_so_far[-1] > 0 for run in panel.runs):
        yield Plot(
            panel.name("accuracy-training-carbon"),
            panel.title(f"{heading} against training carbon"),
            f"The same against the devices' training alone, without traffic, sleep or the server. {spread}",
            functools.partial(
                _draw_against_carbon, panel, heading, "Training carbon", lambda r: r.training_grams_so_far
            ),
            height_in,
        )
    if plot := by_round_plot(study, panel, "accuracy", heading):
        yield plot
    target = study.target(panel.lines) or 0.0
    if study.compared and any(reached(run, target) for run in panel.runs):
        default = ", the highest whole percent that the competitive variants reached; --target-accuracy sets another"
        yield Plot(
            panel.name("carbon-to-accuracy"),
            panel.title(f"Carbon to reach {formats.target(target)}"),
            f"Until the {name} first came to {formats.target(target)}{'' if study.chosen_target else default}. "
            "Bars and figures are means of the seeds that reached it, and dots single seeds.",
            functools.partial(_draw_reach, panel, target),
            style.rows_height_in(len(panel.lines)),
        )


def _draw_against_carbon(panel: Panel, score: str, what: str, spent: Callable[[Run], Floats], figure: Figure) -> None:
    axes = figure.subplots()
    totals = [float(spent(run)[-1]) for run in panel.runs]
    logarithmic = style.differ_severalfold(totals) and all(spent(run)[0] > 0 for run in panel.runs)
    staged = _is_staged(panel)
    if len(panel.runs) == 1 and not staged:
        run = panel.runs[0]
        style.line(axes, spent(run), run.series("accuracy"), color=style.FAINT, linewidth=0.8, label="each round")
    for line in panel.lines:
        grams = _held([spent(run) for run in line.runs]).mean(axis=0)
        best = _held([_latest(run) if staged else np.fmax.accumulate(run.series("accuracy")) for run in line.runs])
        label = "" if staged else "best so far"
        if len(panel.runs) > 1:
            mass = formats.mass(grams[-1], max(totals))
            label = f"{style.shortened(line.label, 36)}: {best[:, -1].mean():.1%}, {mass}"
        end = {"marker": line.marker, "markevery": [-1], "markersize": 6, "markeredgecolor": "white"}
        style.band(axes, grams, best, line.colour, label=label, markeredgewidth=0.7, **end)
    if logarithmic:
        axes.set_xscale("log")
        style.log_ticks(axes.xaxis, *axes.get_xlim())
        style.mass_axis(axes.xaxis, f"{what}, log scale", max(totals))
    else:
        axes.set_xlim(left=0)
        style.mass_axis(axes.xaxis, what, max(totals))
    axes.set_ylabel(f"{score}\n(best so far)" if len(panel.runs) > 1 and not staged else score)
    style.percent_ticks(axes.yaxis)
    style.legend(axes)


def _latest(run: Run) -> Floats:
    """The accuracy that was last taken, for each round."""
    accuracy = run.series("accuracy")
    return accuracy[np.maximum.accumulate(np.isfinite(accuracy) * np.arange(len(accuracy)))]


def _held(seeds: list[Floats]) -> Floats:
    """A seed that stopped early keeps its last figure, so that the mean ends at the mean of the runs' results."""
    longest = max(map(len, seeds))
    return np.array([np.pad(seed, (0, longest - len(seed)), "edge") for seed in seeds])


def _draw_reach(panel: Panel, target: float, figure: Figure) -> None:
    axes = figure.subplots()
    seeds = [np.array([cost.grams for run in line.runs if (cost := reached(run, target))]) for line in panel.lines]
    most = max(grams.max(initial=0) for grams in seeds)
    for row, (line, grams) in enumerate(zip(panel.lines, seeds, strict=True)):
        if not len(grams):
            style.end_label(axes, row, 0, "not reached")
            continue
        axes.barh(row, grams.mean(), 0.62, color=line.colour)
        if len(grams) > 1:
            axes.scatter(grams, np.full(len(grams), row), s=13, color="white", edgecolors=style.INK, linewidths=0.7)
        some = f"\n{len(grams)} of {len(line.runs)} seeds" if len(grams) < len(line.runs) else ""
        style.end_label(axes, row, 1.05 * most, formats.mass(grams.mean(), most) + some)
    axes.set_xlim(0, 1.05 * most or 1)
    style.name_rows(axes, [line.label for line in panel.lines])
    style.mass_axis(axes.xaxis, f"Total carbon to reach {formats.target(target)}", most)


def _reach_table(study: Study) -> ReportTable:
    rows: list[list[Cell]] = []
    for target in targets(study):
        for variant in study.variants:
            costs = [cost for run in variant.runs if (cost := reached(run, target))]
            figures = [[getattr(cost, name) for cost in costs] for name in ("rounds", "grams", "training_grams")]
            seeds = [f"{len(costs)} of {len(variant.runs)}"] if study.compared else []
            rows.append([target, *variant.values, *seeds, *map(study.pooled, figures)])
    columns = [
        Column("accuracy", study.score.short.capitalize(), formats.target),
        *study.key_columns,
        *([Column("seeds_that_reached_it", "Seeds")] if study.compared else []),
        Column("rounds", "Rounds", formats.count),
        Column("grams_total", "Total", grams=True),
        Column("grams_training", "Device training", grams=True),
    ]
    caption = f"Spent by the end of the first round in which the {study.score.name} was this high."
    if study.compared:
        caption += " Means are of the seeds that reached it, which flatters a variant where some did not."
    title = f"Carbon to reach a given {study.score.name}"
    return ReportTable("carbon-to-accuracy", title, columns, rows, caption, labels=1 + len(study.keys))


def _stage_tables(study: Study) -> Iterator[ReportTable]:
    rows: list[list[Cell]] = []
    for variant in study.variants:
        for number, stages in enumerate(zip(*(run.summary.stages for run in variant.runs), strict=False), 1):
            figures = zip(*((s.rounds, s.final_accuracy, s.grams_total, s.grams_training) for s in stages), strict=True)
            rows.append([*variant.values, number, *map(study.pooled, figures)])
    columns = [
        *study.key_columns,
        Column("stage", "Stage"),
        Column("rounds", "Rounds", formats.count),
        Column("final_accuracy", "Final accuracy", formats.percent),
        Column("grams_total", "Total", grams=True),
        Column("grams_training", "Device training", grams=True),
    ]
    if rows:
        caption = "Each figure is that stage's own."
        yield ReportTable("stages", "Stages of the data", columns, rows, caption, labels=len(study.keys) + 1)
