"""The distribution of single trainings' emissions."""

import functools

import numpy as np
from matplotlib.figure import Figure

from lowtide.report import style
from lowtide.report.run import Floats, Run
from lowtide.report.section import Cell, Column, Plot, ReportTable
from lowtide.report.study import Panel, Study

_NAME, _TITLE = "training-emissions", "Carbon of one training"
_PERCENTILES = (5, 25, 50, 75, 95)
_BINS = 36
_MAX_PROFILES = 6


def plots(study: Study) -> list[Plot]:
    panels = [panel for panel in study.panels() if len(_known_grams(panel.runs))]
    if not study.compared:
        caption = "One device's work in one round. Work that came late or was thrown away is included."
        return [Plot(_NAME, _TITLE, caption, functools.partial(_draw_histogram, panel.runs[0])) for panel in panels]
    caption = "Boxes span the quartiles and mark the median; whiskers reach the 5th and 95th percentiles."
    return [
        Plot(panel.name(_NAME), panel.title(_TITLE), caption, functools.partial(_draw_boxes, panel), _height_in(panel))
        for panel in panels
    ]


def tables(study: Study) -> list[ReportTable]:
    rows: list[list[Cell]] = [
        [*variant.values, len(grams), float(grams.mean()), *np.percentile(grams, _PERCENTILES).tolist()]
        for variant in study.variants
        if len(grams := _known_grams(variant.runs))
    ]
    columns = [
        *study.key_columns,
        Column("trainings", "Trainings"),
        Column("grams_mean", "Mean", grams=True),
        *(Column(f"grams_p{p}", "Median" if p == 50 else f"{p}th", grams=True) for p in _PERCENTILES),
    ]
    caption = f"Mean and percentiles of all trainings with a known figure{', seeds pooled' if study.compared else ''}."
    return [ReportTable(_NAME, _TITLE, columns, rows, caption, labels=len(study.keys))] if rows else []


def _height_in(panel: Panel) -> float:
    return style.rows_height_in(len(panel.lines))


def _known_grams(runs: list[Run]) -> Floats:
    grams: Floats = np.concatenate([run.trainings.grams for run in runs])
    return grams[np.isfinite(grams)]


def _draw_histogram(run: Run, figure: Figure) -> None:
    axes, trainings, known = figure.subplots(), run.trainings, _known_grams([run])
    names = [device.details.profile if device.details else "profile not shared" for device in run.devices]
    profiles, of_device = np.unique(names, return_inverse=True)
    of_training = of_device[trainings.device]
    if len(profiles) > _MAX_PROFILES:
        profiles, of_training = np.array([""]), np.zeros_like(of_training)
    edges = np.histogram_bin_edges(known, _BINS, (min(0.0, known.min()), 1.05 * max(0.0, known.max())))
    below = np.zeros(_BINS)
    for index, profile in enumerate(profiles):
        counts, _ = np.histogram(trainings.grams[(of_training == index) & np.isfinite(trainings.grams)], edges)
        if counts.any():
            axes.stairs(below + counts, edges, baseline=below, fill=True, color=f"C{index}", label=str(profile))
        below = below + counts
    axes.set_ylim(bottom=0)
    axes.set_ylabel("Trainings")
    style.whole_ticks(axes.yaxis)
    style.mass_axis(axes.xaxis, "Carbon of one training", known.max())
    style.legend(axes)


def _draw_boxes(panel: Panel, figure: Figure) -> None:
    axes = figure.subplots()
    for row, line in enumerate(panel.lines):
        if len(grams := _known_grams(line.runs)):
            lowest, low, median, high, highest = np.percentile(grams, _PERCENTILES)
            axes.plot([lowest, highest], [row, row], color=line.colour, linewidth=1, marker="|")
            axes.barh(row, high - low, 0.55, low, color=line.colour)
            axes.plot([median, median], [row - 0.33, row + 0.33], color=style.INK, solid_capstyle="butt")
    axes.set_xlim(left=0)
    style.name_rows(axes, [line.label for line in panel.lines])
    style.mass_axis(axes.xaxis, "Carbon of one training", axes.get_xlim()[1])
