"""The defaults of `recipe = "one-shot"` and of the algorithm closed-form. See docs/guides/one-shot.md."""

import math

from lowtide_coordinator.config.experiment import Experiment
from lowtide_core.errors import require
from lowtide_core.grid.clock import parse_duration
from lowtide_core.learning.algorithms import CLOSED_FORM
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.settings import RANDOM_FEATURES
from lowtide_core.settings import TomlTable, merged, parse_table

ONE_SHOT = "one-shot"
_FOR_MANY_TURNS = ("ca-fcs", "ca-fcs-periodic", "planned")  # they share out many turns fairly
_COMPANY = 10  # devices in a round, at least
_WEEK_S, _MAX_ROUNDS = 7 * 86_400, 32


def with_testbed_privacy(table: TomlTable) -> TomlTable:
    """A device's sums reveal much. This default comes before all others, since keys of `[privacy]` depend on it."""
    method = {key: table[key] for key in ("recipe", "algorithm", "fleet") if key in table}
    given = parse_table(method | {"selection": {"per_round": 1}}, Experiment)
    is_secure = (given.recipe == ONE_SHOT or given.is_one_shot) and given.fleet.devices > 1
    return merged({"privacy": {"secure_aggregation": True}}, table) if is_secure else table


def with_one_shot_defaults(plain: Experiment, table: TomlTable) -> TomlTable:
    """`plain` is `table`, parsed. An untrained built-in model and a strategy for many turns give way, even if set."""
    if plain.recipe == ONE_SHOT:
        name = table.get("algorithm", {}).get("name", CLOSED_FORM)
        require(name == CLOSED_FORM, "The recipe one-shot is the algorithm closed-form. Leave out algorithm.name.")
    elif not plain.is_one_shot:
        return table
    size, strategy = plain.fleet.devices, table.get("selection", {}).get("strategy", "one-turn")
    notes = list(plain.notes)
    defaults = {
        "algorithm": {"name": CLOSED_FORM},
        "selection": {"cleanest_hour": True, "per_round": min(size, max(_COMPANY, plain.privacy.min_devices or 0))},
        "timing": {"quorum": 0},  # any device's sums are worth having
    }
    table = merged(defaults, table)
    if strategy in ("one-turn", *_FOR_MANY_TURNS):
        within = min(math.ceil(_WEEK_S / parse_duration(plain.clock.round)), plain.timing.horizon, _MAX_ROUNDS)
        table = merged({"selection": {"args": {"within": within}}}, table)
        table = merged(table, {"selection": {"strategy": "one-turn"}})
        notes += [f"One-shot runs the strategy one-turn in place of {strategy}."] * (strategy != "one-turn")
    if plain.model.name in MODELS.built_in() and plain.model.name != RANDOM_FEATURES:
        if "name" in table.get("model", {}) or "hidden" in plain.model.args:
            notes.append(f"One-shot runs the model {RANDOM_FEATURES} in place of {plain.model.name}.")
        arguments = {key: value for key, value in plain.model.args.items() if key != "hidden"}  # that is the MLP's
        table = table | {"model": table.get("model", {}) | {"name": RANDOM_FEATURES, "args": arguments}}
    return table | {"notes": notes}
