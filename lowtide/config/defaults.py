"""The one rule for the defaults that depend on other settings. A key that the user set always wins."""

import contextlib
from dataclasses import replace

from lowtide.config.flower import with_app_defaults
from lowtide.config.one_shot import with_one_shot_defaults, with_testbed_privacy
from lowtide.config.recipes import apply_recipe
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.modes.base import MODES
from lowtide_coordinator.selection.base import load_strategy
from lowtide_coordinator.storage.warm_start import inherited_data
from lowtide_core import hub
from lowtide_core.data.location import count_devices
from lowtide_core.errors import Refused
from lowtide_core.learning.algorithms.support import ResolvedAlgorithm
from lowtide_core.learning.settings import Training
from lowtide_core.learning.workloads.custom.paths import paths_in
from lowtide_core.settings import TomlTable, merged, parse_table

# Near torch's own defaults. Any other optimiser of torch.optim is a relative of Adam.
_RATES = {"sgd": Training.learning_rate, "adadelta": 1.0, "lbfgs": 1.0}
_RATES |= dict.fromkeys(("adagrad", "adafactor", "asgd", "rprop"), 0.01)
_ADAM_RATE = 0.001
_REGRESSION_RATE = 0.01  # of SGD: at 0.1, a squared error is close to diverging
_MIN_IN_A_SUM = 3  # of two, each could work out the other's update
_LORA_SHARE, _FINE_TUNING_SHARE = 0.5, 0.05  # of the rate for a new model


def resolve(table: TomlTable, devices: int | None = None) -> Experiment:
    """The experiment that these settings mean, in every kind of run. `devices` is the size of a testbed's fleet.

    Where the strategy cannot work with the defaults of `[selection]`, as few as possible are relaxed, and the
    experiment's notes say which. If none helps, they all stand, and `prepare` says what is wrong.
    """
    table = with_app_defaults(
        with_testbed_privacy(merged({"fleet": {"devices": devices}}, table)) if devices else table
    )
    rest = _without_selection(table)
    if not rest.workload.name and (inherited := inherited_data(rest.model.start_from, rest.data)):
        rest = _without_selection(table := merged({"data": inherited}, table))
    if files := len(paths_in(rest.data).devices) if rest.workload.name else count_devices(rest.data):
        rest = _without_selection(table := merged({"data": {"partition": "local"}, "fleet": {"devices": files}}, table))
    if not isinstance(given := table.get("selection", {}), dict):
        return parse_table(table, Experiment)  # which refuses it

    table = with_one_shot_defaults(rest, table)
    table = merged({"training": _training(rest, table.get("training", {}))}, table)
    size = rest.fleet.devices
    half = max(1, size // 2)  # the fair strategies let no device train twice running
    sized = {"per_round": max(size // 10, min(Selection.per_round, half))}
    if rest.privacy.secure_aggregation and sized["per_round"] < (rest.privacy.min_devices or 2):
        sized["per_round"] = min(size, max(_MIN_IN_A_SUM, rest.privacy.min_devices or 0))
    if "per_round" not in given and rest.rounds * sized["per_round"] < size:
        sized["min_selections"] = 0
    table = merged({"selection": sized}, table)
    per_round = table["selection"]["per_round"]
    if rest.recipe == "frugal" and given.get("strategy", "planned") == "planned" and type(per_round) is int:
        table = merged(table, {"selection": {"per_round": min(per_round, half)}})  # there it is a ceiling

    usual = _with_recipe(table)
    rounds = usual.rounds  # a recipe may have cut them
    uncapped, no_floor = {"max_selections": rounds}, {"min_selections": 0}
    round_robin: list[TomlTable] = [{"strategy": "round-robin"}] * (2 * usual.selection.widened.per_round > size)
    for relaxed in ({}, uncapped, no_floor, uncapped | no_floor, *round_robin):
        with contextlib.suppress(Refused):
            experiment = _with_recipe(merged({"selection": relaxed}, table))
            if (mode := MODES.load(experiment.mode)).selects:
                mode.check_selection(
                    experiment, load_strategy(experiment.selection.strategy, experiment.selection.args)
                )
            changes = ", ".join(f"selection.{key} = {value}" for key, value in relaxed.items() if key not in given)
            note = f"The defaults cannot work with {size} device(s) and {rounds} round(s), so the run has {changes}."
            return replace(experiment, notes=(*experiment.notes, note)) if changes else experiment
    return usual


def _without_selection(table: TomlTable) -> Experiment:
    """Valid whatever the fleet's size, on which the default of `selection.per_round` depends."""
    return parse_table(merged(table, {"selection": {"per_round": 1}}), Experiment)


def _training(plain: Experiment, given: TomlTable) -> TomlTable:
    """A learning rate that suits the optimiser, the model and the task."""
    if "learning_rate" in given or plain.workload.name:
        return {}
    training, pretrained = plain.training, hub.is_pretrained(plain.model.name)
    is_open = pretrained and "optimizer" not in given and not (training.momentum or training.optimizer_args)
    optimizer = "adam" if is_open and not ResolvedAlgorithm(plain.algorithm).needs_steps else training.optimizer
    rate = _RATES.get(optimizer.lower(), _ADAM_RATE)
    if training.is_lbfgs:  # without a line search, its full steps diverge
        return {"learning_rate": rate, "optimizer_args": {"line_search_fn": "strong_wolfe"}}
    regression_rate = _REGRESSION_RATE if optimizer.lower() == "sgd" else rate
    if pretrained:
        share = _LORA_SHARE if plain.model.lora else _FINE_TUNING_SHARE
        return {"optimizer": optimizer, "learning_rate": regression_rate * share}
    if (plain.data.task or training.implied_task) == "regression":
        return {"learning_rate": regression_rate}
    if plain.data.is_built_in or plain.data.task or rate == regression_rate:
        return {"learning_rate": rate}
    return {"learning_rate": rate, "regression_learning_rate": regression_rate}  # only the data can tell


def _with_recipe(table: TomlTable) -> Experiment:
    plain = parse_table(table, Experiment)
    return plain if plain.recipe == "plain" else parse_table(apply_recipe(plain, table), Experiment)
