"""Where the carbon went, and how each gram was obtained."""

import functools
import math
from collections.abc import Callable, Iterator
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from lowtide import formats
from lowtide.report import style
from lowtide.report.run import Run
from lowtide.report.section import Cell, Column, Plot, ReportTable, Section
from lowtide.report.study import Panel, Study

SOURCES = {"measured": "#009e73", "replayed": "#0072b2", "modelled": "#a9b4bd"}
_ACTIVITIES = {"training": "#d55e00", "evaluation": "#e69f00", "collection": "#f0e442", "supply": "#882255"}
_ACTIVITIES |= {"upload": "#0072b2", "download": "#56b4e9", "peer": "#009e73", "network": "#332288", "wake": "#999933"}
_ACTIVITIES |= {"idle": "#cc79a7", "sleep": "#a9b4bd", "server": "#555555", "masking": "#aa4499"}
_TERMS = (
    "Measured: a meter read the energy during the run. Replayed: a profile holds a recording of this very work. "
    "Modelled: it is worked out from bytes, from seconds, or from a profile of other work. Each is multiplied by the "
    "grid's intensity at the time. These are the parts of the extra total."
)


_BOUNDARIES = (
    "Extra is what the run caused on hardware that is on anyway. Wall is all that the devices, the router and the "
    "coordinator drew from the first round to the last; it holds most of the extra, so the two are never added. The "
    "Software Carbon Intensity (ISO/IEC 21031) is the wall total and the devices' embodied carbon for the whole run, "
    "on location-based intensities. It leaves out the network beyond the router, and making the router and the "
    "coordinator."
)


def section(study: Study) -> Section:
    if not any(run.origins for run in study.runs):
        return Section("Carbon")
    tables = [_activity_table(study), *_boundary_tables(study), _origin_table(study)]
    return Section("Where the carbon went", [_TERMS], list(_plots(study)), tables)


def grams_obtained(run: Run, source: str) -> float:
    return math.fsum(sources.get(source, 0.0) for sources in run.summary.sources.values())


def _plots(study: Study) -> Iterator[Plot]:
    if study.compared:
        for panel in study.panels():
            height_in = style.rows_height_in(len(panel.lines) + 1)
            draw = functools.partial(_draw_stacks, panel, _ACTIVITIES, lambda run, part: run.summary.grams[part])
            caption = "Whole runs, as means over the seeds."
            yield Plot(panel.name("carbon-by-activity"), panel.title("Carbon by activity"), caption, draw, height_in)
            draw = functools.partial(_draw_stacks, panel, SOURCES, grams_obtained)
            title = panel.title("Carbon by how it was obtained")
            yield Plot(panel.name("carbon-by-source"), title, "The same totals, divided another way.", draw, height_in)
        return
    run = study.runs[0]
    caption = "Each activity's carbon and share of the total, coloured by how it was obtained."
    yield Plot("carbon-by-activity", "Carbon by activity", caption, functools.partial(_draw_activities, run))
    if run.rounds:
        caption = "An interval of sleep counts in the round in which it ends."
        yield Plot("carbon-by-round", "Carbon so far", caption, functools.partial(_draw_so_far, run))


def _activities(run: Run) -> list[str]:
    recorded = {*run.summary.sources, *run.summary.unknown}
    return sorted(recorded, key=lambda activity: (-run.summary.grams[activity], activity))


def _draw_activities(run: Run, figure: Figure) -> None:
    axes, summary, activities = figure.subplots(), run.summary, _activities(run)
    ends = np.zeros(len(activities))
    for source, colour in SOURCES.items():
        grams = np.array([summary.sources.get(activity, {}).get(source, 0.0) for activity in activities])
        if grams.any():
            axes.barh(range(len(activities)), grams, 0.62, ends, color=colour, label=source)
        ends += grams
    for row, activity in enumerate(activities):
        parts = []
        if activity in summary.sources:
            share = summary.grams[activity] / (summary.grams["total"] or 1)
            parts.append(f"{formats.mass(summary.grams[activity], ends.max())}, {formats.percent(share)}")
        if activity in summary.unknown:
            parts.append(f"{formats.counted(summary.unknown[activity], 'row')} unknown")
        style.end_label(axes, row, max(0.0, ends[row]), "\n".join(parts))
    style.name_rows(axes, activities)
    axes.set_xlim(min(0.0, ends.min()), 1.45 * max(0.0, ends.max()) or 1)
    style.mass_axis(axes.xaxis, "Carbon", ends.max())
    style.legend(axes)


def _draw_so_far(run: Run, figure: Figure) -> None:
    axes, rounds = figure.subplots(), run.round_numbers
    style.line(axes, rounds, run.grams_so_far, label="all activities")
    style.line(axes, rounds, run.training_grams_so_far, label="training")
    axes.set_ylim(bottom=0)
    style.round_axis(axes)
    style.mass_axis(axes.yaxis, "Carbon so far", run.grams_so_far[-1])
    style.legend(axes)


def _draw_stacks(panel: Panel, colours: dict[str, str], grams_of: Callable[[Run, str], float], figure: Figure) -> None:
    axes = figure.subplots()
    ends = np.zeros(len(panel.lines))
    for part, colour in colours.items():
        grams = np.array([fmean(grams_of(run, part) for run in line.runs) for line in panel.lines])
        if grams.any():
            axes.barh(range(len(ends)), grams, 0.62, ends, color=colour, label=part)
        ends += grams
    for row, line in enumerate(panel.lines):
        unknown = any(run.summary.unknown for run in line.runs)
        style.end_label(axes, row, ends[row], formats.mass(ends[row], ends.max()) + ("\n+ unknown" if unknown else ""))
    style.name_rows(axes, [line.label for line in panel.lines])
    axes.set_xlim(0, 1.2 * ends.max() or 1)
    style.mass_axis(axes.xaxis, "Carbon", ends.max())
    style.legend(axes)


def _activity_table(study: Study) -> ReportTable:
    rows: list[list[Cell]] = []
    for variant in study.variants:
        summaries = [run.summary for run in variant.runs]
        total = math.fsum(summary.grams["total"] for summary in summaries)
        for activity in dict.fromkeys(activity for run in variant.runs for activity in _activities(run)):
            grams = math.fsum(summary.grams[activity] for summary in summaries)
            by_source = [summary.sources[activity] for summary in summaries if activity in summary.sources]
            obtained = [math.fsum(each.get(source, 0.0) for each in by_source) for source in SOURCES]
            pooled = study.pooled([summary.grams[activity] for summary in summaries]) if by_source else None
            shares = [grams / total if by_source and total else None, *(g / grams if grams else None for g in obtained)]
            unknown = sum(summary.unknown.get(activity, 0) for summary in summaries)
            rows.append([*variant.values, activity, pooled, *shares, unknown])
    columns = [
        *study.key_columns,
        Column("activity", "Activity"),
        Column("grams", "Carbon", grams=True),
        Column("share", "Share", formats.percent),
        *(Column(f"share_{source}", source.capitalize(), formats.percent) for source in SOURCES),
        Column("unknown_rows", "Unknown rows"),
    ]
    caption = "A row of the ledger whose figure is unknown is counted here, and is in no total."
    title = "Each activity, and how its carbon was obtained"
    return ReportTable("carbon-by-activity", title, columns, rows, caption, study.compared, len(study.keys) + 1)


def _boundary_tables(study: Study) -> Iterator[ReportTable]:
    rows: list[list[Cell]] = []
    for variant in study.variants:
        summaries = [run.summary for run in variant.runs]
        if walls := [summary.wall for summary in summaries if summary.wall]:
            figures = {
                "extra": [[s.grams["total"], *s.grams_range] for s in summaries],
                "wall": [[wall.grams, *wall.grams_range] for wall in walls],
                "embodied, while computing": [[summary.embodied_grams or 0.0] for summary in summaries],
                "embodied, for the whole run": [[wall.embodied_grams] for wall in walls],
                "Software Carbon Intensity of one run": [[wall.sci_grams] for wall in walls],
            }
            if any(summary.metered for summary in summaries):
                figures = {"wall": figures["wall"]} | figures
            for name, seeds in figures.items():
                mean, *bounds = (fmean(column) for column in zip(*seeds, strict=True))
                rows.append([*variant.values, name, formats.mass(mean), formats.mass_range(bounds) or None])
    columns = [
        *study.key_columns,
        Column("boundary", "Boundary"),
        Column("carbon", "Carbon"),
        Column("range", "5 to 95%"),
    ]
    if rows:
        title = "The two totals, and making the hardware"
        yield ReportTable("boundaries", title, columns, rows, _BOUNDARIES, labels=len(study.keys) + 1)


def _origin_table(study: Study) -> ReportTable:
    origins: dict[tuple[str, ...], tuple[int, float | None]] = {}
    for origin in (origin for run in study.runs for origin in run.origins):
        key = origin.activity, origin.boundary, origin.source, origin.meter, origin.covers, origin.note
        rows, grams = origins.get(key, (0, None))
        origins[key] = rows + origin.rows, grams if origin.grams is None else (grams or 0.0) + origin.grams
    unknown_first = sorted(origins.items(), key=lambda item: (item[1][1] is not None, -(item[1][1] or 0)))
    columns = [
        Column("activity", "Activity"),
        Column("boundary", "Total"),
        Column("source", "Obtained"),
        Column("rows", "Rows"),
        Column("grams", "Carbon", grams=True),
        Column("meter", "Meter or model"),
        Column("covers", "Covers"),
        Column("note", "Note"),
    ]
    return ReportTable(
        "carbon-origins",
        "Meters, models and unknown rows",
        columns,
        [[*key[:3], *figures, *key[3:]] for key, figures in unknown_first],
        f"The ledger's rows{', summed over all runs,' if study.compared else ''} by what gave their figure.",
        folded=not any(run.summary.unknown for run in study.runs),
    )
