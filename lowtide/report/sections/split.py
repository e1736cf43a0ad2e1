"""Split learning: energy by cut, and the cut over time against the signal that moved it."""

import functools

import numpy as np
from matplotlib.figure import Figure

from lowtide import formats
from lowtide.report import style
from lowtide.report.run import Run
from lowtide.report.section import Column, Plot, ReportTable, Section
from lowtide_coordinator.modes.split.costs import IDLE_COVERS
from lowtide_core.learning.split import protocol
from lowtide_core.learning.split.costs import CutCost
from lowtide_core.protocol import records

_SIGNALS = {
    "production_watts": ("On-site power", "Watts"),
    "reduction": ("Reduction asked for", "Share"),
    "device_grams_per_kwh": ("Devices' grid", "g/kWh"),
}
_PARTS = ("Device", "Server", "Network", "Idle server")


def section(run: Run) -> Section:
    facts = run.description.mode_info
    costs = [records.structure(cost, CutCost) for cost in facts.get("cuts", ())]
    if not costs:
        return Section("Split learning")
    caption = (
        f"One training of {facts['samples']:,} samples, as expected from the fleet's profiles and link. "
        f"Cut {costs[-1].cut} leaves the model whole. Without `lowtide cuts`, a half's energy is modelled "
        "from its share of the multiply-accumulates."
    )
    draw = functools.partial(_draw_energy, costs)
    plots = [Plot("split-energy", "Energy by cut", caption, draw, style.rows_height_in(min(len(costs), 16)))]
    tables = [_energy_table(run, costs)]
    paragraphs = []
    if np.isfinite(run.series("cut")).any():
        caption = (
            "Means over each round's devices. The thin lines are the cuts of least carbon with the idle server "
            "counted and not counted. Those and the devices' signal come only from devices that share their details."
        )
        plots.append(Plot("split-cut", "The cut over time", caption, functools.partial(_draw_cuts, run), 4.2))
        paragraphs = [_both_totals(run), *_compliance(run)]
    return Section("Split learning", paragraphs, plots, tables)


def _energy_table(run: Run, costs: list[CutCost]) -> ReportTable:
    columns = [
        Column("cut", "Cut", formats.count),
        *(Column(f"{part.lower().replace(' ', '_')}_joules", f"{part} (J)") for part in _PARTS),
        Column("trainings", "Trainings", formats.count),
    ]
    rows = [(c.cut, *c.parts, int(np.nansum(run.series(f"devices_at_cut_{c.cut}")))) for c in costs]
    return ReportTable("split-energy", "Energy by cut", columns, rows, "The last column counts the merged updates.")


def _both_totals(run: Run) -> str:
    total, counted = run.summary.grams["total"], run.setting("split.bill_idle_server")
    without = total - sum(origin.grams or 0.0 for origin in run.origins if origin.covers == IDLE_COVERS)
    including = total if counted else total + float(np.nansum(run.series("grams_idle_server")))
    text = (
        f"The run emitted {formats.mass(without)} without the server's idle time and {formats.mass(including)} "
        f"with it. Every other total here {'includes it' if counted else 'leaves it out'} (split.bill_idle_server)."
    )
    one, other = run.series(protocol.CARBON_CUT_IDLE_BILLED), run.series(protocol.CARBON_CUT_IDLE_FREE)
    if known := int(np.isfinite(one).sum()):
        differing = int((np.abs(one - other) > 1e-9).sum())
        text += f" That setting changes the cut of least carbon in {differing:,} of {formats.counted(known, 'round')}."
    return text


def _compliance(run: Run) -> list[str]:
    failing = np.nan_to_num(run.series("not_complying"))
    if not failing.any():
        return []
    trainings, rounds = formats.counted(int(failing.sum()), "training"), np.count_nonzero(failing)
    return [
        f"No cut complied with the {run.setting('split.cut')} policy in {trainings}, in "
        f"{formats.counted(int(rounds), 'round')}. Those devices took the cut of least energy."
    ]


def _draw_energy(costs: list[CutCost], figure: Figure) -> None:
    axes, joules = figure.subplots(), np.array([cost.parts for cost in costs])
    for index, part in enumerate(_PARTS):
        colour, hatch = (style.FAINT, "///") if part == "Idle server" else (f"C{index}", None)
        left = joules[:, :index].sum(axis=1)
        axes.barh(range(len(costs)), joules[:, index], 0.7, left, label=part, color=colour, hatch=hatch)
    style.name_rows(axes, [f"Cut {cost.cut}" for cost in costs[:-1]] + ["Whole"])
    axes.set_xlabel("Joules for one training")
    style.legend(axes)


def _draw_cuts(run: Run, figure: Figure) -> None:
    signal_axes, cut_axes = figure.subplots(2, sharex=True)
    rounds, cuts = run.round_numbers, run.series("cut")
    key = next((key for key in _SIGNALS if np.isfinite(run.series(key)).any()), "device_grams_per_kwh")
    label, unit = _SIGNALS[key]
    if np.isfinite(run.series(key)).any():
        style.line(signal_axes, rounds, run.series(key), color="C2", label=label, drawstyle="steps-mid")
    if unit == "g/kWh":
        server = run.series("server_grams_per_kwh")
        style.line(signal_axes, rounds, server, color="C7", label="Server's grid", drawstyle="steps-mid")
    signal_axes.set_ylabel(unit)
    style.line(cut_axes, rounds, cuts, color="C0", label="Cut taken", drawstyle="steps-mid", linewidth=3, alpha=0.6)
    for name, label, colour, dashes in (
        (protocol.CARBON_CUT_IDLE_FREE, "Least carbon", style.INK, ":"),
        (protocol.CARBON_CUT_IDLE_BILLED, "The same, idle server counted", "C1", "--"),
    ):
        if np.isfinite(series := run.series(name)).any():
            style.line(cut_axes, rounds, series, color=colour, label=label, drawstyle="steps-mid", lw=1, ls=dashes)
    if (failing := run.series("not_complying") > 0).any():
        style.line(cut_axes, rounds[failing], cuts[failing], color="C6", label="None complies", marker="x", ls="")
    cut_axes.set_ylabel("Cut")
    style.whole_ticks(cut_axes.yaxis)
    style.round_axis(cut_axes)
    for drawn in signal_axes.lines:  # one legend serves both panels
        cut_axes.plot([], [], color=drawn.get_color(), label=drawn.get_label())
    style.legend(cut_axes)
