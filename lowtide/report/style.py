"""The look that all plots share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import ArrayLike, NDArray

from lowtide import formats

WIDTH_IN = 4.4  # legible in one column of a paper, and on a phone
INK, FAINT = "#1d2730", "#b4bec6"
# Okabe and Ito's colours, which readers with colour blindness can tell apart; wine stands in for their yellow.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#555555")
RC: dict[Any, Any] = {
    "font.size": 9,
    "legend.fontsize": 8.5,
    "xtick.labelsize": 8.5,
    "ytick.labelsize": 8.5,
    "text.parse_math": False,  # a user's name may hold dollar signs
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6eaed",
    "grid.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.5,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    "legend.borderaxespad": 0.2,
    "legend.labelspacing": 0.3,
}
_MAX_POINTS = 1000
_LEGEND_CHARACTERS = 68
_SEVERALFOLD = 3
_TIME_UNITS = (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def thinned(length: int) -> NDArray[np.intp]:
    """Even places in a series, its first and last among them, and no more than a plot can show."""
    return np.linspace(0, length - 1, min(length, _MAX_POINTS)).round().astype(np.intp)


def line(axes: Axes, x: ArrayLike, y: ArrayLike, **look: Any) -> None:
    """Joins the known points, so that a figure taken every few rounds still makes a line."""
    xs, ys = np.asarray(x, float), np.asarray(y, float)
    known = np.flatnonzero(np.isfinite(ys))
    shown = known[thinned(len(known))]
    if not len(shown):
        return  # so that the legend names no line that is not there
    if len(shown) == 1:
        look = {"marker": "o", "markersize": 3, **look, "markevery": None}
    axes.plot(xs[shown], ys[shown], **look)


def band(axes: Axes, x: NDArray[Any], seeds: NDArray[np.float64], colour: str, **look: Any) -> None:
    """The mean of the rows of `seeds`, within their range."""
    line(axes, x, seeds.mean(axis=0), color=colour, **look)
    if len(seeds) > 1:
        known = np.flatnonzero(np.isfinite(seeds).all(axis=0))
        shown = known[thinned(len(known))]
        low, high = seeds[:, shown].min(axis=0), seeds[:, shown].max(axis=0)
        axes.fill_between(x[shown], low, high, color=colour, alpha=0.16, linewidth=0)


def marks(marker: str, index: int, lines: int) -> dict[str, Any]:
    """Staggered markers, by which lines can be told apart where they coincide, and in print without colour."""
    return {"marker": marker, "markersize": 3.5, "markevery": (0.3 * index / lines, 0.3)} if lines > 1 else {}


def legend(axes: Axes) -> None:
    """Above the plot, where it can hide no data."""
    artists: list[Any] = [*axes.lines, *axes.collections, *axes.patches, *axes.containers]
    entries = [(label, a) for a in artists if (label := str(a.get_label())) and not _is_automatic(label)]
    if not entries:
        return
    # Older versions of matplotlib leave out a label that starts with an underscore.
    labels = [f" {shortened(label, 56)}" if label[0] == "_" else shortened(label, 56) for label, _ in entries]
    rows = next((n for n in range(1, len(labels)) if _characters(labels, n) <= _LEGEND_CHARACTERS), len(labels))
    columns = math.ceil(len(labels) / rows)
    axes.figure.legend([artist for _, artist in entries], labels, loc="outside upper center", ncols=columns)


def shortened(label: str, limit: int) -> str:
    return label if len(label) <= limit else f"{label[: limit // 3]}…{label[limit // 3 - limit + 1 :]}"


def round_axis(axes: Axes) -> None:
    axes.set_xlabel("Round")
    whole_ticks(axes.xaxis)


def whole_ticks(axis: Axis, most: int = 6) -> None:
    axis.set_major_locator(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def percent_ticks(axis: Axis, most: int = 8) -> None:
    axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))


def mass_axis(axis: Axis, what: str, grams: float) -> None:
    """Labels an axis whose data are in grams, in the unit that suits `grams`."""
    unit, per_gram = formats.mass_unit(grams)
    axis.set_label_text(f"{what} ({unit} CO₂e)")
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value * per_gram, 9):,g}"))


def time_axis(axis: Axis, seconds: float) -> None:
    """Labels an axis whose data are in seconds, from 0 to about that many, in a unit that suits them."""
    unit, size_s = next((unit for unit in _TIME_UNITS if seconds >= 3 * unit[1]), _TIME_UNITS[-1])
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, seconds / size_s or 1)
    if axis.get_scale() == "log":
        axis.set_label_text("Time in rounds, log scale (s)")
        log_ticks(axis, *axis.get_view_interval())
        size_s = 1
    else:
        axis.set_label_text(f"Time in rounds ({unit})")
        axis.set_major_locator(FixedLocator([tick * size_s for tick in ticks]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value / size_s, 9):,g}"))


def differ_severalfold(totals: Sequence[float]) -> bool:
    return bool(min(totals) > 0 and max(totals) >= _SEVERALFOLD * min(totals))


def log_ticks(axis: Axis, low: float, high: float) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 400 * low else (1,), numticks=9))
    axis.set_minor_locator(NullLocator())


def name_rows(axes: Axes, labels: Sequence[str]) -> None:
    """For horizontal bars at 0, 1, 2 and so on, read from the top."""
    axes.set_yticks(range(len(labels)), [shortened(label, 26) for label in labels])
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)
    axes.locator_params(axis="x", nbins=5)


def end_label(axes: Axes, row: int, x: float, text: str) -> None:
    axes.annotate(text, (x, row), (4, 0), textcoords="offset points", va="center", fontsize=8, color=INK)


def rows_height_in(rows: int) -> float:
    return max(2.0, 1.1 + 0.3 * rows)


def _characters(labels: list[str], rows: int) -> int:
    """About how wide a legend of this many rows is. It fills column by column, each with a key and a gap."""
    columns = np.array_split([len(label) for label in labels], math.ceil(len(labels) / rows))
    return sum(int(column.max()) + 6 for column in columns)


def _is_automatic(label: str) -> bool:
    return label.startswith(("_child", "_container", "_nolegend_"))
