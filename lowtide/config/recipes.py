"""A recipe sets defaults, and lowers `epochs` and `rounds` even if they are set. See docs/guides/frugal.md."""

import math

from lowtide.config.one_shot import ONE_SHOT
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.selection.support.fairness import preparation_rounds
from lowtide_core.errors import require, suggestion
from lowtide_core.settings import TomlTable, merged

_RECIPES = ("plain", "frugal", ONE_SHOT)
_SELECTION = {"strategy": "planned", "count_traffic": True, "cleanest_hour": True}
_COARSE = {"upload": "rotated:1", "download": "rotated:2"}
_FINE = {"upload": "blocks:8", "download": "blocks:8"}
_MOMENTUM = {"momentum": 0.9, "nesterov": True}
_AVERAGING = 0.9
_EPOCHS_DIVISOR = 5
_ROUNDS_PERCENT = 90
_UNCUT_ROUNDS = 50  # momentum and the running average need about so many to converge


def apply_recipe(plain: Experiment, table: TomlTable) -> TomlTable:
    """The table to run. `plain` is `table` with the plain defaults filled in."""
    require(plain.recipe in _RECIPES, f"There is no recipe '{plain.recipe}'. {suggestion(plain.recipe, _RECIPES)}")
    if plain.is_one_shot:  # its defaults are in already
        return table
    unplanned = {"cleanest_hour": True}  # nobody knows who will be free in a later round
    table = merged({"selection": unplanned if plain.mode == "fedbuff" else _SELECTION}, table)
    if "upload" not in table.get("compression", {}):  # ours are unbiased, so a residual is not worth its storage
        table = merged({"compression": {"error_feedback": False}}, table)
    # A server's optimiser can make up for less work, and absorb a coarse codec's noise. That needs a server that
    # averages, devices that start from its model alone, and data that the model does not change.
    if plain.mode not in ("fa-d", "split") or plain.reinforcement.environment is not None:
        return merged({"compression": _FINE}, table)
    aggregation = {"averaging": _AVERAGING} | (_MOMENTUM if plain.aggregation.optimizer == "sgd" else {})
    lowered: TomlTable = {"training": {"epochs": math.ceil(plain.training.epochs / _EPOCHS_DIVISOR)}}
    if not plain.data.stages:  # each stage needs its rounds, and the whole learning rate
        aggregation["decay_rounds"] = lowered["rounds"] = _rounds(plain)
    return merged(merged({"compression": _COARSE, "aggregation": aggregation}, table), lowered)


def _rounds(plain: Experiment) -> int:
    if plain.stop.needs_validation:  # the target ends the run
        return plain.rounds
    fewer = math.ceil(plain.rounds * _ROUNDS_PERCENT / 100)
    return min(plain.rounds, max(fewer, _UNCUT_ROUNDS, preparation_rounds(plain.selection, plain.fleet.devices)))
