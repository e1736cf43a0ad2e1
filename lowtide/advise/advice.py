"""Every mode on every link, and a sentence on what to choose."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lowtide.advise.closed_form import MODES, Scenario, footprint, ledger_of
from lowtide.advise.regions import Region, regions
from lowtide_coordinator.accounting.uncertainty import CLEAR_WIN, range_of, total_draws, win_share
from lowtide_core.accounting.coefficients import Accounting, Coefficients, load_coefficients
from lowtide_core.accounting.link import Link
from lowtide_core.errors import require, suggestion
from lowtide_profiles.links import preset_links


@dataclass(frozen=True)
class Option:
    """The energy and carbon of one mode on one link."""

    link: str
    mode: str
    rounds: float
    joules: float
    grams: float
    grams_range: list[float]  # from 5 to 95%
    wins: float  # the share of the draws in which it emits least on its link
    computing_joules: float
    communication_joules: float
    computing_grams: float
    communication_grams: float


@dataclass(frozen=True)
class Advice:
    """The modes ranked on each link, and where the ranking changes."""

    scenario: Scenario
    accounting: Accounting
    link: str
    best: str  # the mode that emits least on that link, at the central figures
    winner: str | None  # the same, if it also does in nine draws of ten
    sentence: str
    best_by_link: dict[str, str]
    options: list[Option]
    regions: dict[str, list[Region]]  # by link
    # By federated mode: the rounds at which its whole ledger equals centralized training's, if there are any.
    break_even_rounds: dict[str, float | None]


def advise(
    scenario: Scenario,
    link: Link,
    rounds_by_mode: Mapping[str, float] | None = None,
    table: Coefficients | None = None,
) -> Advice:
    """A mode that `rounds_by_mode` leaves out needs the scenario's rounds."""
    own_rounds = rounds_by_mode or {}
    for mode in own_rounds:
        require(mode in MODES, f"There is no closed form for a mode '{mode}'. {suggestion(mode, MODES)}")
    scenarios = {mode: _with_rounds(scenario, own_rounds.get(mode, scenario.rounds)) for mode in scenario.modes}
    accounting: Accounting = "physical" if link.receiver_pays else "savazzi"
    table = (table or load_coefficients()) if accounting == "physical" else {}  # the paper's figures have no ranges
    links = {link.name: link} | preset_links(accounting, table)
    draws = {
        name: {mode: total_draws(ledger_of(scenarios[mode], mode, each), table) for mode in scenarios}
        for name, each in links.items()
    }
    options = {name: _options(scenarios, each, draws[name]) for name, each in links.items()}
    ranked = {name: sorted(found, key=_rank) for name, found in options.items()}
    best = ranked[link.name][0]
    federated = [mode for mode in MODES if mode != "centralized" and "centralized" in scenarios]
    break_even = {mode: _break_even_rounds(scenario, mode, link) for mode in federated}
    return Advice(
        scenario,
        accounting,
        link.name,
        best.mode,
        best.mode if best.wins >= CLEAR_WIN else None,
        _sentence(ranked[link.name], draws[link.name]),
        {name: found[0].mode for name, found in ranked.items()},
        [option for found in options.values() for option in found],
        {name: _regions(scenarios, each) for name, each in links.items()},
        break_even,
    )


def _with_rounds(scenario: Scenario, rounds: float) -> Scenario:
    """Observations are uploaded in every round, so their uploads follow the rounds."""
    return replace(scenario, rounds=rounds, uploads=rounds if scenario.collection_joules else scenario.uploads)


def _options(scenarios: Mapping[str, Scenario], link: Link, draws: Mapping[str, NDArray[np.float64]]) -> list[Option]:
    options = []
    for mode, scenario in scenarios.items():
        found = footprint(scenario, mode, link)
        spread = range_of(draws[mode]), win_share(draws[mode], [*draws.values()])
        options.append(Option(link.name, mode, scenario.rounds, found.joules, found.grams, *spread, **vars(found)))
    return options


def _rank(option: Option) -> tuple[float, float]:
    """Rounded, so that the order of a sum cannot break a tie. On a grid without carbon, energy decides."""
    return float(f"{option.grams:.9g}"), float(f"{option.joules:.9g}")


def _regions(scenarios: Mapping[str, Scenario], link: Link) -> list[Region]:
    """Each region at the rounds of its own mode."""
    by_mode = {mode: regions(scenario, link) for mode, scenario in scenarios.items()}
    return [by_mode[region.mode][index] for index, region in enumerate(by_mode["fa"])]


def _break_even_rounds(scenario: Scenario, mode: str, link: Link) -> float | None:
    def extra_grams(rounds: int) -> float:
        at = _with_rounds(scenario, rounds)
        return footprint(at, mode, link).grams - footprint(at, "centralized", link).grams

    per_round = extra_grams(2) - extra_grams(1)  # both ledgers are straight lines in the rounds
    if per_round <= 0 or scenario.collection_joules:
        return None
    return 1 - extra_grams(1) / per_round


def _sentence(ranked: list[Option], draws: Mapping[str, NDArray[np.float64]]) -> str:
    best, second = ranked[:2]
    choice = f"On {best.link}, choose {best.mode}: it emits {best.grams:.3g} g"
    if best.grams == 0:
        return f"On {best.link}, choose {best.mode}: the grid emits nothing, and it uses the least energy."
    if best.wins < CLEAR_WIN:
        rival = max(ranked[1:], key=lambda option: option.wins)
        return (
            f"On {best.link}, no mode clearly emits least. {best.mode} ({best.grams:.3g} g) is lowest in "
            f"{math.floor(100 * best.wins)}% of the draws, and {rival.mode} ({rival.grams:.3g} g) in {rival.wins:.0%}. "
            "Choose on other grounds, or measure both."
        )
    if math.isclose(best.grams, second.grams, rel_tol=0.005):
        return f"{choice}, about the same as {second.mode}."
    choice += f", {math.floor(100 * (1 - best.grams / second.grams) + 1e-9) or 'under 1'}% less than {second.mode}"
    if best.mode == "centralized":
        clear = win_share(draws[second.mode], [draws[option.mode] for option in ranked[1:]]) >= CLEAR_WIN
        federated = " or ".join(f"{option.mode} ({option.grams:.3g} g)" for option in ranked[1 : 2 if clear else 3])
        return f"{choice}. If the data must stay on the devices, choose {federated}."
    rounds = best.rounds * second.grams / best.grams  # a federated ledger is so much a round
    return f"{choice}. That holds as long as it reaches your target within {math.floor(rounds)} rounds."
