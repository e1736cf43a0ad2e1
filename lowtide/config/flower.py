"""The defaults of an experiment that is a Flower app, from the app's own settings."""

from collections.abc import Iterator
from pathlib import Path

from lowtide_coordinator.config.experiment import Experiment
from lowtide_core.errors import require
from lowtide_core.flower.app import App, find_python, flattened
from lowtide_core.learning.settings import FLOWER
from lowtide_core.settings import TomlTable, merged, parse_table

_APPS_OWN = ("data", "model", "training", "workload", "algorithm", "aggregation", "compression", "reinforcement")
_DEVICES, _ROUNDS = 10, 100  # where the app does not say


def with_app_defaults(table: TomlTable) -> TomlTable:
    """The same table if it names no app."""
    if not (settings := parse_table({"flower": table.get("flower", {})}, Experiment).flower).app:
        return table
    app, usual = App.read(Path(settings.app)), {"mode": FLOWER, "recipe": "plain"}
    for name in (*_APPS_OWN, "split", "consensus", *usual):
        require(
            table.get(name, usual.get(name)) in (usual.get(name), {}),
            f"A Flower app does its own training and merging, so '{name}' has no effect on it. Leave that out; "
            "flower.config changes the app's own settings.",
        )
    for name, unused in (("fleet", "backend"), ("stop", "epsilon")):
        require(unused not in _keys(table, name), f"A Flower app does its own training, so leave out {name}.{unused}.")
    flattened(settings.node_config, "flower.node_config")
    key = app.rounds_key
    if key and type(table.get("rounds")) is int and key not in flattened(settings.config, "flower.config"):
        table = merged(table, {"flower": {"config": {key: table["rounds"]}}})
    config = app.run_config(table["flower"].get("config", {}))
    rounds = config[key] if key else _ROUNDS
    require(type(rounds) is int and rounds >= 1, f"The app's {key} is {rounds!r}, but should be 1 or more.")
    if key and type(given := table.get("rounds")) is int:
        require(given >= int(rounds), f"rounds is {given}, but the app is to run {rounds} ({key}). Set one of the two.")
    defaults: TomlTable = {"mode": FLOWER, "rounds": rounds, "workload": {"name": FLOWER}}
    defaults |= {"fleet": {"devices": app.nodes or _DEVICES}, "selection": {"strategy": "app"}}
    python = find_python(settings.python, app.folder, "flower.python")
    table = merged(merged(defaults, table), {"flower": {"python": python}})
    if notes := list(_unused_settings(table)):
        table = merged(table, {"notes": [*parse_table({"notes": table.get("notes", [])}, Experiment).notes, *notes]})
    devices = parse_table({"fleet": table["fleet"], "selection": {"per_round": 1}}, Experiment).fleet.devices
    fraction = config[app.fraction_key] if app.fraction_key else 0
    if isinstance(fraction, int | float) and 1 <= (count := int(devices * fraction)) <= devices // 2:
        table = merged({"selection": {"per_round": count}}, table)  # as many as the app would train
    return table


def _unused_settings(table: TomlTable) -> Iterator[str]:
    """These are not refused, since a comparison gives them to the app's own sampling and to other strategies alike."""
    keys = [f"selection.{key}" for key in _keys(table, "selection") if key != "strategy"]
    if keys and table["selection"]["strategy"] == "app":
        yield f"The app samples its own devices, without regard to {', '.join(keys)}, unless selection.strategy is set."
    if "quorum" in _keys(table, "timing"):
        yield "The app merges as few updates as it likes: timing.quorum only sets how many devices must be present."


def _keys(table: TomlTable, name: str) -> list[str]:
    return list(found) if isinstance(found := table.get(name), dict) else []
