"""The grid's intensity, and the hours in which devices trained."""

import functools
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lowtide import formats
from lowtide.report import style
from lowtide.report.run import Floats, GridHours, Run
from lowtide.report.section import Plot, Section
from lowtide.report.study import Panel, Study
from lowtide_core.accounting.units import DAY_S, HOUR_S, JOULES_PER_KWH
from lowtide_core.errors import Refused
from lowtide_core.grid.clock import time_zone

_INTENSITY = "Intensity (g CO₂e/kWh)"
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_DAY = np.arange(25)


def section(study: Study) -> Section:
    if not any(len(run.trainings.round) and run.rounds for run in study.runs):
        return Section("The grid")
    paragraphs = []
    if private := max(sum(device.details is None for device in run.devices) for run in study.runs):
        paragraphs.append(
            f"The grid and the hours of {formats.counted(private, 'device')} are not in the record, which has them "
            "only where a device's owner has turned on share_details. No plot here covers those devices."
        )
    plots = [plot for panel in study.panels() for plot in _plots(study, panel)]
    return Section("The grid and the chosen hours", paragraphs, plots)


def paid_intensity(run: Run) -> Floats:
    """The g/kWh at which each round's trainings were priced. NaN where no device shared its joules."""
    trainings = run.trainings
    known = np.isfinite(trainings.grams) & (trainings.joules > 0) & (trainings.round < len(run.rounds))
    grams, joules = (
        np.bincount(trainings.round[known], figures[known], len(run.rounds))
        for figures in (trainings.grams, trainings.joules)
    )
    return np.asarray(grams * JOULES_PER_KWH / np.where(joules > 0, joules, np.nan), float)


def chosen_hours(run: Run) -> Floats:
    """Trainings by the device's local hour, each spread evenly over the hours in which it could have run."""
    clock, chosen = run.clock, np.zeros(24)
    windows = [device.details and (device.details.timezone, device.details.hours) for device in run.devices]
    # A round of a day or more holds every hour, so only shorter rounds need be told apart.
    rounds = run.trainings.round * (clock.round_s < DAY_S)
    groups = Counter(zip((windows[index] for index in run.trainings.device.tolist()), rounds.tolist(), strict=True))
    for (window, round), times in groups.items():
        if window and (zone := _zone(window[0])):
            within = _local_hours(*clock.interval(round), zone)
            hours = list(within.intersection(window[1]) or within)
            chosen[hours] += times / len(hours)
    return chosen


def _plots(study: Study, panel: Panel) -> Iterator[Plot]:
    grids = _shared_grids(panel)
    if any(np.isfinite(paid_intensity(run)).any() for run in panel.runs):
        caption = "The intensity at which each round's trainings were priced, weighted by their energy."
        if study.compared:
            caption += " Lines are means over the seeds."
        if grids:
            caption += " The grey band spans the lowest to the highest intensity of the run's grids in that round."
        draw = functools.partial(_draw_by_round, panel, grids)
        yield Plot(panel.name("grid-by-round"), panel.title("Intensity by round"), caption, draw)
    if any(chosen_hours(run).any() for run in panel.runs):
        grids = {label: grid for label, grid in grids.items() if grid.step_s <= HOUR_S}  # a long run keeps no hours
        caption = "When devices trained, by their own clocks; a training is spread evenly over its device's window."
        if any(run.setting("selection.cleanest_hour") for run in panel.runs):
            caption += " With cleanest_hour it really took one hour of that window."
        if len(panel.lines) > 1:
            caption += " Each row shows shares of its trainings, all to one scale."
        if grids:
            which = f", for {len(_DASHES)} of the grids" if len(grids) > len(_DASHES) else ""
            caption += f" Above is the mean intensity at each hour{which}."
        draw = functools.partial(_draw_by_hour, panel, grids)
        height_in = max(2.9, style.rows_height_in(len(panel.lines)) + 1.3 * bool(grids))
        yield Plot(panel.name("grid-by-hour"), panel.title("The chosen hours"), caption, draw, height_in)


def _shared_grids(panel: Panel) -> dict[str, GridHours]:
    """A comparison of grids or of dates has no one grid to draw behind its variants."""
    settings = {(run.clock, *run.grids) for run in panel.runs}
    return max(panel.runs, key=lambda run: len(run.rounds)).grids if len(settings) == 1 else {}


def _draw_by_round(panel: Panel, grids: dict[str, GridHours], figure: Figure) -> None:
    axes = figure.subplots()
    if grids:
        _draw_range(axes, max(panel.runs, key=lambda run: len(run.rounds)), grids)
    for index, line in enumerate(panel.lines):
        marks = style.marks(line.marker, index, len(panel.lines))
        rounds = min(len(run.rounds) for run in line.runs)
        paid = np.mean([paid_intensity(run)[:rounds] for run in line.runs], axis=0)
        label = line.label if len(panel.runs) > 1 else "trainings"
        style.line(
            axes, line.runs[0].round_numbers[:rounds], paid, color=line.colour, linewidth=1.1, label=label, **marks
        )
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    axes.set_ylabel(_INTENSITY)
    style.round_axis(axes)
    style.legend(axes)


def _draw_range(axes: Axes, run: Run, grids: dict[str, GridHours]) -> None:
    """Each point takes in all the time until the next, so that thinning loses no extreme."""
    rounds = style.thinned(len(run.rounds))
    edges = run.clock.start + np.append(rounds, len(run.rounds)) * run.clock.round_s
    low, high = np.full((2, len(rounds)), np.nan)
    for grid in grids.values():
        firsts = np.searchsorted(grid.instants + grid.step_s / 2, edges[:-1], side="right")
        lasts = np.searchsorted(grid.instants - grid.step_s / 2, edges[1:])
        for point, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
            low[point] = np.fmin.reduce(grid.grams_per_kwh[first:last], initial=low[point])
            high[point] = np.fmax.reduce(grid.grams_per_kwh[first:last], initial=high[point])
    numbers = run.round_numbers[rounds]
    axes.fill_between(numbers, low, high, color=style.FAINT, alpha=0.4, linewidth=0.5, label="the grid's range")


def _draw_by_hour(panel: Panel, grids: dict[str, GridHours], figure: Figure) -> None:
    zones = {d.details.grid: _zone(d.details.timezone) for d in reversed(panel.runs[0].devices) if d.details}
    shown = [(label, grid, zone) for label, grid in grids.items() if (zone := zones.get(label))]
    heights = [3] * bool(shown) + [1 + len(panel.lines)]
    all_axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    above, below = all_axes[0], all_axes[-1]
    for (label, grid, zone), dashes in zip(shown, _DASHES, strict=False):
        look = {"color": style.INK, "linestyle": dashes, "linewidth": 1.1, "label": style.shortened(label, 26)}
        style.line(above, _DAY[:-1] + 0.5, _hourly_means(grid, zone), **look)
    if shown:
        above.set_ylim(min(0, above.get_ylim()[0]), 1.05 * above.get_ylim()[1])
        above.set_ylabel("g CO₂e/kWh")
        style.whole_ticks(above.yaxis, 4)
        style.legend(above)
    chosen = np.array([np.sum([chosen_hours(run) for run in line.runs], axis=0) for line in panel.lines])
    shares = chosen / np.maximum(chosen.sum(axis=1, keepdims=True), 1)
    if len(panel.lines) == 1:
        below.stairs(shares[0], _DAY, fill=True, color=panel.lines[0].colour)
        below.set_ylabel("Trainings")
        style.percent_ticks(below.yaxis, 4)
    else:
        for row, line in enumerate(panel.lines):
            floor = row + 0.45
            below.stairs(floor - 0.9 * shares[row] / shares.max(), _DAY, baseline=floor, fill=True, color=line.colour)
        style.name_rows(below, [line.label for line in panel.lines])
        below.set_ylim(len(panel.lines) - 0.55, -0.55)
    below.set(xlim=(0, 24), xlabel="Local time")
    below.set_xticks(_DAY[::6], [f"{hour:02}:00" for hour in _DAY[::6]])


def _hourly_means(grid: GridHours, zone: ZoneInfo) -> Floats:
    known = np.isfinite(grid.grams_per_kwh)
    hours = [datetime.fromtimestamp(instant, zone).hour for instant in grid.instants[known].tolist()]
    times = np.bincount(np.array(hours, int), minlength=24)
    return np.bincount(np.array(hours, int), grid.grams_per_kwh[known], 24) / np.where(times > 0, times, np.nan)


@functools.lru_cache(maxsize=4096)
def _local_hours(start: float, end: float, zone: ZoneInfo) -> frozenset[int]:
    if end - start >= DAY_S:
        return frozenset(range(24))
    instants = [*np.arange(start, end, HOUR_S).tolist(), max(start, end - 0.001)]
    return frozenset(datetime.fromtimestamp(instant, zone).hour for instant in instants)


def _zone(name: str) -> ZoneInfo | None:
    """A device names its own zone, which this machine may not know."""
    try:
        return time_zone(name)
    except Refused:
        return None
