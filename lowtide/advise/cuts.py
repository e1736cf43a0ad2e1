"""What each cut of a model would cost the experiment's fleet, and what letting the cut move would save."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text

from lowtide import formats
from lowtide.simulation.fleet import build_fleet
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.modes.split.costs import CutCosts
from lowtide_core.errors import Refused
from lowtide_core.learning.split import policies
from lowtide_core.learning.split.costs import CutCost, bytes_down, bytes_up

_MAX_ROUNDS = 366  # looked at; a longer run is sampled evenly


@dataclass(frozen=True)
class CutEnergy:
    """One training on a typical device."""

    cut: int
    device_joules: float
    server_joules: float
    network_joules: float
    idle_server_joules: float
    bytes_up: int
    bytes_down: int


@dataclass(frozen=True)
class Verdict:
    """The run's training, traffic and server halves, for devices drawn at random."""

    fixed_grams: dict[int, float]  # by cut
    best_fixed: int
    moving_grams: float
    shares: dict[int, float]  # of the trainings in which the moving cut is at each place
    break_even_grams_per_kwh: float | None  # the device's intensity at which the best split equals none


@dataclass(frozen=True)
class CutAdvice:
    """Each cut's energy, and the best cuts with and without the idle server."""

    energy: list[CutEnergy]
    idle_server_free: Verdict
    idle_server_billed: Verdict
    grams: float  # with the moving cut, and the experiment's own `bill_idle_server`
    best_fixed: int
    recorded: bool  # whether every profile holds this model's cuts


@dataclass(frozen=True)
class _Case:
    """Some of the run's trainings, all alike."""

    weight: float
    costs: list[CutCost]
    forecasts: tuple[float, float]  # g/kWh for the device and the server
    actuals: tuple[float, float]


def advise_cuts(resolved: ResolvedExperiment) -> CutAdvice | None:
    """None for a model that cannot be cut. A cut before the first weights is left out, as the policies leave it."""
    try:
        cut_costs = CutCosts(resolved)
    except Refused:
        return None
    cuts = cut_costs.cuts = tuple(cut for cut in cut_costs.cuts if not cut.raw)
    work_size = resolved.workload.work_size(cut_costs.typical_samples)
    typical, cases = cut_costs.typical(), list(_cases(resolved, cut_costs))
    if len(cuts) < 2 or not cases:
        return None
    sent = [(bytes_up(cut, work_size, resolved.codec), bytes_down(cut, work_size, resolved.codec)) for cut in cuts]
    energy = [CutEnergy(cost.cut, *cost.parts, *sizes) for cost, sizes in zip(typical, sent, strict=True)]
    trainings = resolved.config.rounds * resolved.experiment.selection.per_round
    free, counted = (_verdict(cases, typical, trainings, bill_idle=bill_idle) for bill_idle in (False, True))
    own = counted if resolved.experiment.split.bill_idle_server else free
    recorded = all(any(cut.is_of(work_size) for cut in p.cuts) for p in resolved.profiles)
    return CutAdvice(energy, free, counted, own.moving_grams, own.best_fixed, recorded)


def render(advice: CutAdvice) -> Group:
    verdicts = {"not counted": advice.idle_server_free, "counted": advice.idle_server_billed}
    table = Table(title="Split learning: joules for one training, and the run's carbon", title_justify="left", box=None)
    for heading in ("Cut", "Device", "Server", "Network", "Idle server", "Carbon", "With idle server"):
        table.add_column(heading, justify="right")
    for row in advice.energy:
        joules = (row.device_joules, row.server_joules, row.network_joules, row.idle_server_joules)
        name = f"{row.cut} (whole)" if row is advice.energy[-1] else str(row.cut)
        masses = (formats.mass(verdict.fixed_grams[row.cut]) for verdict in verdicts.values())
        table.add_row(name, *map(formats.number, joules), *masses)
    table.add_row("moving", "", "", "", "", *(formats.mass(verdict.moving_grams) for verdict in verdicts.values()))
    lines = [f"Idle server {name}: {_finding(verdict, advice.energy[-1].cut)}" for name, verdict in verdicts.items()]
    if not advice.recorded:
        lines.append("Each half's energy is modelled from its multiply-accumulates; `lowtide cuts` measures it.")
    return Group(table, *map(Text, lines))


def _cases(resolved: ResolvedExperiment, cut_costs: CutCosts) -> Iterator[_Case]:
    config, server = resolved.config, resolved.accountant.intensity
    rounds = np.linspace(0, config.rounds - 1, min(config.rounds, _MAX_ROUNDS)).round().astype(int).tolist()
    costs = [cut_costs.on(profile) for profile in resolved.profiles]
    alike = Counter((i % len(costs), device.intensity(config)) for i, device in enumerate(build_fleet(resolved)))
    for (profile, own), count in alike.items():
        for round in rounds:
            forecasts = own.forecast(round), server.forecast(round)
            if np.isfinite(forecasts).all():
                yield _Case(count, costs[profile], forecasts, (own.actual(round), server.actual(round)))


def _verdict(cases: list[_Case], typical: list[CutCost], trainings: int, *, bill_idle: bool) -> Verdict:
    total = sum(case.weight for case in cases)
    fixed = dict.fromkeys((cost.cut for cost in typical), 0.0)
    moving, shares = 0.0, dict(fixed)
    for case in cases:
        chosen = policies.least_carbon(case.costs, *case.forecasts, bill_idle=bill_idle).cut
        shares[chosen] += case.weight / total
        for cost in case.costs:
            grams = trainings * case.weight / total * cost.grams(*case.actuals, bill_idle=bill_idle)
            fixed[cost.cut] += grams
            moving += grams if cost.cut == chosen else 0.0
    best_split = min(reversed(typical[:-1]), key=lambda cost: fixed[cost.cut])
    server_grams_per_kwh = sum(case.weight * case.actuals[1] for case in cases) / total
    even = policies.break_even(best_split, typical[-1], server_grams_per_kwh, bill_idle=bill_idle)
    return Verdict(fixed, min(reversed(fixed), key=fixed.__getitem__), moving, shares, even)


def _finding(verdict: Verdict, last: int) -> str:
    whole, best = verdict.fixed_grams[last], verdict.fixed_grams[verdict.best_fixed]
    if verdict.best_fixed == last or not whole:
        text = "no fixed cut emits less than the whole model."
    else:
        text = f"cut {verdict.best_fixed} emits {formats.percent(1 - best / whole)} less than the whole model."
    if len(used := [str(cut) for cut, share in verdict.shares.items() if share]) > 1 and best:
        change = verdict.moving_grams / best - 1
        text += f" Moving among cuts {', '.join(used)} emits {formats.percent(abs(change))} "
        text += "less than that." if change <= 0 else "more than that, as the forecasts mislead it."
    if verdict.break_even_grams_per_kwh is not None:
        text += f" The best split and the whole model tie on a device's grid of {verdict.break_even_grams_per_kwh:,.0f}"
        text += " g/kWh."
    return text
