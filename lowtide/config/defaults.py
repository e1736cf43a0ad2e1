"""The one rule for the defaults that depend on other settings. A key that the user set always wins."""

import contextlib
from dataclasses import replace

from lowtide.config.recipes import apply_recipe
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.modes.base import MODES
from lowtide_coordinator.selection.base import load_strategy
from lowtide_core.errors import Refused
from lowtide_core.settings import TomlTable, merged, parse_table


def resolve(table: TomlTable, devices: int | None = None) -> Experiment:
    """The experiment that these settings mean, in every kind of run. `devices` is the default size of the fleet.

    Where the strategy cannot work with the defaults of `[selection]`, as few as possible are relaxed, and the
    experiment's notes say which. If none helps, they all stand, and `prepare` says what is wrong.
    """
    table = merged({"fleet": {"devices": devices}} if devices else {}, table)
    rest = parse_table(merged(table, {"selection": {"per_round": 1}}), Experiment)
    if not isinstance(given := table.get("selection", {}), dict):
        return parse_table(table, Experiment)  # which refuses it

    size = rest.fleet.devices
    half = max(1, size // 2)  # the fair strategies let no device train twice running
    sized = {"per_round": max(size // 10, min(Selection.per_round, half))}
    if "per_round" not in given and rest.rounds * sized["per_round"] < size:
        sized["min_selections"] = 0
    table = merged({"selection": sized}, table)
    per_round = table["selection"]["per_round"]
    if rest.recipe == "frugal" and given.get("strategy", "planned") == "planned" and type(per_round) is int:
        table = merged(table, {"selection": {"per_round": min(per_round, half)}})  # there it is a ceiling

    usual = _with_recipe(table)
    rounds = usual.rounds  # a recipe may have cut them
    uncapped, no_floor = {"max_selections": rounds}, {"min_selections": 0}
    round_robin: list[TomlTable] = [{"strategy": "round-robin"}] * (2 * usual.selection.per_round > size)
    for relaxed in ({}, uncapped, no_floor, uncapped | no_floor, *round_robin):
        with contextlib.suppress(Refused):
            experiment = _with_recipe(merged({"selection": relaxed}, table))
            if MODES.load(experiment.mode).selects:
                selection = experiment.selection
                load_strategy(selection.strategy, selection.args).check(selection, size, experiment.rounds)
            changes = ", ".join(f"selection.{key} = {value}" for key, value in relaxed.items() if key not in given)
            note = f"The defaults cannot work with {size} device(s) and {rounds} round(s), so the run has {changes}."
            return replace(experiment, notes=(*experiment.notes, note)) if changes else experiment
    return usual


def _with_recipe(table: TomlTable) -> Experiment:
    plain = parse_table(table, Experiment)
    return plain if plain.recipe == "plain" else parse_table(apply_recipe(plain, table), Experiment)
