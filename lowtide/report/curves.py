"""Plots of one figure, round by round."""

import functools
import re

import numpy as np
from matplotlib.figure import Figure

from lowtide import formats
from lowtide.report import style
from lowtide.report.section import Plot, Section
from lowtide.report.study import Panel, Study
from lowtide_core.learning.scores import VALIDATION

_MAX_CURVES = 4
_TAKEN_STEMS = ("carbon", "grid", "score", "metric", "cut", "split")
_MEANINGS = {
    "accuracy_spread": "The standard deviation of the test scores of the devices' own models.",
    "consensus_distance": "The root mean square distance of the devices' models from their mean, over that mean's "
    "length. It is estimated from short sketches of the models.",
}


def section(study: Study) -> Section:
    """The first few metrics beside the run's own and the loss. One that never changes needs no plot."""
    values: dict[str, set[float]] = {}
    titles: dict[str, str] = {}
    for run in study.runs:
        titles |= {score.metric: score.name for score in run.summary.other_scores}
        for name, value in (item for round in run.rounds for item in round.metrics.items()):
            if name not in (run.summary.metric, "loss") and not name.startswith(VALIDATION):
                values.setdefault(name, set()).add(value)
    names = [name for name, seen in values.items() if len(seen) > 1][:_MAX_CURVES]
    plots = (
        by_round_plot(
            study, panel, name, formats.capitalised(titles.get(name) or name.replace("_", " ")), f"metric-{n}"
        )
        for panel in study.panels()
        for n, name in enumerate(names, 1)
        if not (panel.score and panel.score.metric == name)
    )
    return Section("Other figures by round", plots=[plot for plot in plots if plot])


def file_stem(metric: str, otherwise: str) -> str:
    """The metric's name, if that is safe in a file's, and cannot be taken for another figure's."""
    plain = re.fullmatch(r"[a-z][a-z0-9]{0,15}([_-][a-z0-9]{1,15}){0,3}", metric)
    return metric.replace("_", "-") if plain and not metric.startswith(_TAKEN_STEMS) else otherwise


def by_round_plot(study: Study, panel: Panel, series: str, what: str, stem: str = "score") -> Plot | None:
    """`stem` names the files, where the metric's name cannot."""
    if not any(np.isfinite(run.series(series)).any() for run in panel.runs):
        return None
    meaning = _MEANINGS.get(series, f"The metric “{series}” of rounds.csv.")
    if panel.score and series == panel.score.metric:
        meaning = f"After each round. {panel.score.meaning}".strip()
    elif series == "accuracy":
        meaning = "After each round."
    if panel.runs[0].summary.stages[1:]:
        meaning += " A dotted line marks a new stage of the data."
    name, title = panel.name(f"{file_stem(series, stem)}-by-round"), panel.title(f"{what} by round")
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
    axes.set_ylabel(style.shortened(what, 44))
    if series in ("accuracy", "accuracy_spread"):
        style.percent_ticks(axes.yaxis)
    if len(panel.lines) > 1:
        style.legend(axes)
