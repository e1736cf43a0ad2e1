"""Every mode on every link, and a sentence on what to choose."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lowtide.advise.closed_form import MODES, Scenario, footprint
from lowtide.advise.regions import Region, regions
from lowtide_core.accounting.link import Link
from lowtide_core.errors import require, suggestion


@dataclass(frozen=True)
class Option:
    """The energy and carbon of one mode on one link."""

    link: str
    mode: str
    rounds: float
    joules: float
    grams: float
    computing_joules: float
    communication_joules: float
    computing_grams: float
    communication_grams: float


@dataclass(frozen=True)
class Advice:
    """The modes ranked on each link, and where the ranking changes."""

    scenario: Scenario
    link: str
    best: str  # the mode that emits least on that link
    sentence: str
    best_by_link: dict[str, str]
    options: list[Option]
    regions: dict[str, list[Region]]  # by link
    # By federated mode: the rounds at which its whole ledger equals centralized training's, if there are any.
    break_even_rounds: dict[str, float | None]


def advise(scenario: Scenario, link: Link, rounds_by_mode: Mapping[str, float] | None = None) -> Advice:
    """A mode that `rounds_by_mode` leaves out needs the scenario's rounds."""
    own_rounds = rounds_by_mode or {}
    for mode in own_rounds:
        require(mode in MODES, f"There is no closed form for a mode '{mode}'. {suggestion(mode, MODES)}")
    scenarios = {mode: _with_rounds(scenario, own_rounds.get(mode, scenario.rounds)) for mode in MODES}
    links = {link.name: link} | LINKS
    options = {name: [_option(scenarios[mode], mode, each) for mode in MODES] for name, each in links.items()}
    ranked = {name: sorted(found, key=_rank) for name, found in options.items()}
    break_even = {mode: _break_even_rounds(scenario, mode, link) for mode in MODES if mode != "centralized"}
    return Advice(
        scenario,
        link.name,
        ranked[link.name][0].mode,
        _sentence(ranked[link.name], scenarios),
        {name: found[0].mode for name, found in ranked.items()},
        [option for found in options.values() for option in found],
        {name: _regions(scenarios, each) for name, each in links.items()},
        break_even,
    )


def _with_rounds(scenario: Scenario, rounds: float) -> Scenario:
    """Observations are uploaded in every round, so their uploads follow the rounds."""
    return replace(scenario, rounds=rounds, uploads=rounds if scenario.collection_joules else scenario.uploads)


def _option(scenario: Scenario, mode: str, link: Link) -> Option:
    found = footprint(scenario, mode, link)
    return Option(link.name, mode, scenario.rounds, found.joules, found.grams, **vars(found))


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


def _sentence(ranked: list[Option], scenarios: Mapping[str, Scenario]) -> str:
    best, second = ranked[:2]
    choice = f"On {best.link}, choose {best.mode}: it emits {best.grams:.3g} g"
    if best.grams == 0:
        return f"On {best.link}, choose {best.mode}: the grid emits nothing, and it uses the least energy."
    if math.isclose(best.grams, second.grams, rel_tol=0.005):
        return f"{choice}, about the same as {second.mode}."
    choice += f", {math.floor(100 * (1 - best.grams / second.grams) + 1e-9) or 'under 1'}% less than {second.mode}"
    if best.mode == "centralized":
        return f"{choice}. If the data must stay on the devices, choose {second.mode} ({second.grams:.3g} g)."
    rounds = scenarios[best.mode].rounds * second.grams / best.grams  # a federated ledger is so much a round
    return f"{choice}. That holds as long as it reaches your target within {math.floor(rounds)} rounds."
