"""How the run's metric spreads over its devices."""

import functools

import numpy as np
from matplotlib.figure import Figure

from lowtide import formats, scores
from lowtide.report import style
from lowtide.report.section import Cell, Column, Plot, ReportTable, Section
from lowtide.report.study import Panel, Study
from lowtide_coordinator.storage.summary.scores import DeviceSpread, Score

_TITLE = "Across the devices"
_MAX_NAMED = 16


def section(study: Study) -> Section:
    if study.compared:
        return Section(_TITLE, plots=[plot for panel in study.panels() if (plot := _variants_plot(panel))])
    summary = study.runs[0].summary
    if (spread := summary.spread) is None:
        return Section(_TITLE)
    heading, named = formats.capitalised(summary.score.short), len(spread.devices) <= _MAX_NAMED
    plot = Plot(
        "score-by-device",
        f"{heading} by device",
        f"For {scores.SCORINGS[spread.scoring]}. The dotted line is the median.",
        functools.partial(_draw_devices, spread, summary.score),
        max(2.0, 0.9 + 0.17 * len(spread.devices)) if named else 2.9,
    )
    columns = [Column("device", "Device"), Column("score", heading, scores.shown_as(summary.score))]
    rows: list[list[Cell]] = [[each.device or "private", each.value] for each in spread.devices]
    table = ReportTable("score-by-device", plot.title, columns, rows, folded=True)
    return Section(_TITLE, [scores.spread_sentence(summary)], [plot], [table])


def _draw_devices(spread: DeviceSpread, score: Score, figure: Figure) -> None:
    """From the worst, at the top, to the best."""
    axes = figure.subplots()
    devices = spread.devices[::-1] if score.goal == "min" else spread.devices
    rows = style.thinned(len(devices))
    axes.scatter([devices[row].value for row in rows], rows, s=16 if len(devices) <= _MAX_NAMED else 6)
    axes.axvline(spread.median, color=style.INK, linewidth=0.6, linestyle=":")
    named = range(len(devices)) if len(devices) <= _MAX_NAMED else (0, len(devices) // 2, len(devices) - 1)
    axes.set_yticks(named, [style.shortened(devices[row].device or "private", 26) for row in named])
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    _label(figure, score)


def _variants_plot(panel: Panel) -> Plot | None:
    spreads = [run.summary.spread for run in panel.runs]
    if panel.score is None or not all(spreads):
        return None
    scorings = dict.fromkeys(scores.SCORINGS[spread.scoring] for spread in spreads if spread)
    caption = f"For {'; or for '.join(scorings)}. Over the devices of all seeds, a box spans the quartiles about the "
    caption += "median, and its whiskers reach the lowest and the highest."
    title, height_in = f"{formats.capitalised(panel.score.short)} by device", style.rows_height_in(len(panel.lines))
    draw = functools.partial(_draw_variants, panel, panel.score)
    return Plot(panel.name("score-by-device"), panel.title(title), caption, draw, height_in)


def _draw_variants(panel: Panel, score: Score, figure: Figure) -> None:
    axes = figure.subplots()
    for row, line in enumerate(panel.lines):
        values = [each.value for run in line.runs if run.summary.spread for each in run.summary.spread.devices]
        lowest, lower, median, upper, highest = np.percentile(values, [0, 25, 50, 75, 100])
        axes.plot([lowest, highest], [row, row], color=line.colour, linewidth=1, marker="|")
        axes.barh(row, upper - lower, 0.5, lower, color=line.colour)
        axes.plot([median, median], [row - 0.3, row + 0.3], color=style.INK)
    axes.use_sticky_edges = False
    style.name_rows(axes, [line.label for line in panel.lines])
    _label(figure, score)


def _label(figure: Figure, score: Score) -> None:
    figure.axes[0].set_xlabel(style.shortened(formats.capitalised(score.short), 56))
    if score.is_share:
        style.percent_ticks(figure.axes[0].xaxis, 5)
