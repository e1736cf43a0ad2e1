"""Plots of one figure, round by round."""

import functools

import numpy as np
from matplotlib.figure import Figure

from lowtide.report import style
from lowtide.report.section import Plot, Section
from lowtide.report.study import Panel, Study
from lowtide_coordinator.storage.summary.scores import RETURN

_MAX_CURVES = 4
_MEANINGS = {
    RETURN: "The mean over the test episodes of the sum of their rewards, after each round.",
    "accuracy_spread": "The standard deviation of the test scores of the devices' own models.",
    "consensus_distance": "The root mean square distance of the devices' models from their mean, over that mean's "
    "length. It is estimated from short sketches of the models.",
}


def section(study: Study) -> Section:
    """Whatever the mode records beside accuracy and loss. A figure that never changes needs no plot."""
    values: dict[str, set[float]] = {}
    for round in (round for run in study.runs for round in run.rounds):
        for name, value in round.metrics.items():
            values.setdefault(name, set()).add(value)
    names = [name for name, seen in values.items() if len(seen) > 1 and name.isidentifier() and name != RETURN]
    titles = {name: name.replace("_", " ").capitalize() for name in names[:_MAX_CURVES]}
    plots = (by_round_plot(study, panel, *named) for panel in study.panels() for named in titles.items())
    return Section("Other figures by round", plots=[plot for plot in plots if plot])


def by_round_plot(study: Study, panel: Panel, series: str, what: str) -> Plot | None:
    if not any(np.isfinite(run.series(series)).any() for run in panel.runs):
        return None
    meaning = _MEANINGS.get(series, f"The column “{series}” of rounds.csv.")
    if series == "accuracy":
        meaning = f"After each round. {study.score.meaning}".strip()
    if panel.runs[0].summary.stages[1:]:
        meaning += " A dotted line marks a new stage of the data."
    name, title = panel.name(f"{series.replace('_', '-')}-by-round"), panel.title(f"{what} by round")
    return Plot(name, title, f"{meaning} {seeds_caption(study, panel)}", functools.partial(_draw, panel, series, what))


def seeds_caption(study: Study, panel: Panel) -> str:
    seeds = sorted({len(line.runs) for line in panel.lines})
    if seeds == [1]:
        return "One seed, so the spread is unknown." if study.compared else ""
    many = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else seeds[0]
    return f"Lines are means of {many} seeds, round by round, and bands span the lowest to the highest."


def _draw(panel: Panel, series: str, what: str, figure: Figure) -> None:
    axes = figure.subplots()
    for index, line in enumerate(panel.lines):
        marks = style.marks(line.marker, index, len(panel.lines))
        rounds = min(len(run.rounds) for run in line.runs)  # further on, a mean would be of the slower seeds alone
        seeds = np.array([run.series(series)[:rounds] for run in line.runs])
        style.band(
            axes, line.runs[0].round_numbers[:rounds], seeds, line.colour, label=line.label, linewidth=1.1, **marks
        )
    for stage in panel.runs[0].summary.stages[1:]:
        axes.axvline(stage.first_round + 0.5, color=style.INK, linewidth=0.6, linestyle=":")
    style.round_axis(axes)
    axes.set_ylabel(what)
    if "accuracy" in series:
        style.percent_ticks(axes.yaxis)
    if len(panel.lines) > 1:
        style.legend(axes)
