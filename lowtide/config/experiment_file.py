"""Reads an experiment from its file and from `--set`."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from lowtide.config.defaults import resolve
from lowtide.config.legacy import began_with
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.selection.base import STRATEGIES
from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.file_ref import anchor_paths
from lowtide_core.flower.app import PROJECT_FILE
from lowtide_core.grid.clock import Duration, parse_duration
from lowtide_core.learning.algorithms import ALGORITHMS
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.settings import TomlTable, as_table, keys_of, merged, parse_toml, read_toml

_SHIPPED = Path(__file__).parents[1] / "experiments"


def shipped_experiments() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_experiment(
    source: str | Path | None = None, settings: Mapping[str, Any] | None = None, runs: Path | None = None
) -> Experiment:
    """`source` is a file, a Flower app's folder, or a shipped experiment. `settings` overrides it by dotted key."""
    return resolve(read_settings(source, settings, runs))


def read_settings(
    source: str | Path | None, settings: Mapping[str, Any] | None = None, runs: Path | None = None
) -> TomlTable:
    """Only the keys that the user set, with every path absolute.

    `runs` is the folder in or under which the run may have been begun. A resumed run may keep an out-of-range number
    that it began with.
    """
    table = {} if source is None else _read(Path(source))
    _drop_arguments_of_replaced(table, settings or {})
    for dotted, value in (settings or {}).items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        table = merged(table, anchor_paths(as_table(value), Experiment, Path.cwd()))
    for key, value, refusal in _out_of_bounds(table, "", dict(keys_of(Experiment))):
        require(runs is not None and began_with(runs, key, value), refusal)
    return table


def parse_settings(assignments: Iterable[str]) -> TomlTable:
    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        require(equals and key.strip(), f"--set takes KEY=VALUE, such as training.epochs=2, not '{assignment}'.")
        settings[key.strip()] = parse_value(text)
    return settings


def parse_value(text: str) -> Any:
    """A TOML value, or Python's True or False. A bare word is a string, also in a list, since shells strip quotes."""
    text = text.strip()
    if text.lower() in ("true", "false"):  # as a string, "False" would reach users' code as true
        return text.lower() == "true"
    try:
        return parse_toml(f"value = {text}")["value"]
    except ValueError:
        if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
            return [parse_value(part) for part in text[1:-1].split(",") if part.strip()]
        return text


def _drop_arguments_of_replaced(table: TomlTable, settings: Mapping[str, Any]) -> None:
    """Where a built-in replaces what the file names, as for a baseline, the file's arguments are not meant for it."""
    for section, key, known in (
        ("algorithm", "name", ALGORITHMS),
        ("selection", "strategy", STRATEGIES),
        ("model", "name", MODELS),
    ):
        name, written = settings.get(f"{section}.{key}"), table.get(section)
        if name in known.built_in() and isinstance(written, dict) and written.get(key, name) != name:
            written.pop("args", None)


def _read(path: Path) -> TomlTable:
    if not (path.is_file() or (path / PROJECT_FILE).is_file()) and str(path) in shipped_experiments():
        path = _SHIPPED / f"{path}.toml"
    if path.is_dir() or (path.is_file() and path.name == PROJECT_FILE):
        return {"flower": {"app": os.path.abspath(path if path.is_dir() else path.parent)}}  # noqa: PTH100
    require(path.suffix != ".py", f"{path} is code. An experiment is a TOML file, or a Flower app's folder.")
    if not path.is_file():
        hint = "" if path.suffix else suggestion(path.name, shipped_experiments())
        raise Refused(f"There is no experiment file '{path}'. {hint}".strip())
    return anchor_paths(as_table(read_toml(path)), Experiment, path.resolve().parent)


def _out_of_bounds(value: Any, key: str, kinds: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """One bound for every number and duration, so that none overflows later. Each setting has its own range too."""
    if isinstance(value, dict):
        for name, item in value.items():
            if (inner := f"{key}.{name}" if key else name) in kinds and inner not in ("seed", "workload.macs"):
                yield from _out_of_bounds(item, inner, kinds)
    elif isinstance(value, list):
        for item in value:
            yield from _out_of_bounds(item, key, kinds)
    elif isinstance(value, int | float):
        if not (value == 0 or 1e-30 <= abs(value) <= 1e9):
            yield key, value, f"{key} is {str(value)[:40]}, but should be 0 or a number from 1e-30 to 1e9 in size."
    elif isinstance(value, str) and Duration in (kinds[key], *get_args(kinds[key])):
        sound = True
        with contextlib.suppress(Refused):  # its section reports a misspelt one
            sound = 1e-3 <= parse_duration(value) <= 1e9
        if not sound:
            yield key, value, f"{key} is {value[:40]!r}, but should be from a millisecond to 30 years."
