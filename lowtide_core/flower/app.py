"""A Flower app as its folder describes it. Nothing here imports Flower or runs the app's code."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

from lowtide_core.bundles.contents import Contents
from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.files import read_bytes
from lowtide_core.settings import TomlTable, read_toml

PROJECT_FILE = "pyproject.toml"

Config: TypeAlias = dict[str, bool | int | float | str]

_REFERENCE = re.compile(r"[^\s:]+:[^\s:]+")
_ROUNDS = re.compile(r"((num|n|number-of|total)-)?((server|global|fl|communication)-)?rounds")
_FRACTION = re.compile(r"fraction-(train|fit)")
_PYTHON = "python.exe" if sys.platform == "win32" else "python"


@dataclass(frozen=True)
class App:
    """What an app's pyproject.toml says."""

    folder: Path
    server: str  # each is MODULE:ATTRIBUTE
    client: str
    defaults: Config  # of its run config
    nodes: int | None  # of its default federation, in projects from before Flower moved that out of them

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / PROJECT_FILE
        require(path.is_file(), f"{folder} is not a Flower app, since it has no {PROJECT_FILE}.")
        flower = _table(read_toml(path), "tool", "flwr")
        server, client = (_table(flower, "app", "components").get(key) for key in ("serverapp", "clientapp"))
        for key, reference in (("serverapp", server), ("clientapp", client)):
            require(
                isinstance(reference, str) and _REFERENCE.fullmatch(reference),
                f'{path} is not a Flower app\'s. It needs {key} = "MODULE:NAME" under [tool.flwr.app.components].',
            )
        federation = str(_table(flower, "federations").get("default"))
        nodes = _table(flower, "federations", federation, "options").get("num-supernodes")
        defaults = flattened(_table(flower, "app", "config"), f"In {path}, tool.flwr.app.config")
        return cls(folder, str(server), str(client), defaults, nodes if type(nodes) is int else None)

    def run_config(self, overrides: TomlTable) -> Config:
        given = flattened(overrides, "flower.config")
        for key in given.keys() - self.defaults.keys():
            cure = suggestion(key, self.defaults) if self.defaults else "Add it under [tool.flwr.app.config]."
            raise Refused(f"flower.config has '{key}', which is not among the app's settings. {cure}")
        for key, value in given.items():  # --set takes .9 or no for a text, and any text is true
            default = self.defaults[key]
            example = "true or false" if isinstance(default, bool) else "a number as TOML does, such as 0.5"
            require(
                isinstance(default, str) or not isinstance(value, str),
                f"flower.config.{key} is the text {value!r}, but the app's default is not a text. Write {example}, "
                f"or change the default in {PROJECT_FILE}.",
            )
        return self.defaults | given

    @property
    def rounds_key(self) -> str | None:
        """The setting that gives its number of rounds, by the usual names."""
        return self._key(_ROUNDS)

    @property
    def fraction_key(self) -> str | None:
        """Likewise, the share of the nodes that train in a round."""
        return self._key(_FRACTION)

    def contents(self, overrides: TomlTable) -> Contents:
        """Its code, with the small settings files that the code or its run config names."""
        contents = Contents()
        texts = [value for value in self.run_config(overrides).values() if isinstance(value, str)]
        contents.add_project(self.folder / PROJECT_FILE, texts)
        return contents

    def digest(self) -> str:
        """Of its code alone, since an app may write other files into its folder."""
        folder, hasher = self.folder.resolve(), hashlib.sha256()
        for path in sorted(self.contents({}).files):
            if path.suffix == ".py" or path.name == PROJECT_FILE:
                hasher.update(os.fsencode(path.relative_to(folder).as_posix()))
                hasher.update(hashlib.sha256(read_bytes(path, 1 << 30)).digest())
        return hasher.hexdigest()

    def _key(self, pattern: re.Pattern[str]) -> str | None:
        numbers = (key for key, value in self.defaults.items() if type(value) in (int, float))
        found = [key for key in numbers if pattern.fullmatch(key.rpartition(".")[2].replace("_", "-").lower())]
        return min(found, key=lambda key: "server" not in key, default=None)


def is_app(folder: Path) -> bool:
    try:
        return bool(App.read(folder))
    except Refused:
        return False


def find_python(named: str | None, folder: Path | None, setting: str) -> str:
    """The interpreter that `setting` names, or its environment. Otherwise the app's own, or the one that has `flwr`."""
    if named is not None:
        found = _python_in(Path(named)) if Path(named).is_dir() else shutil.which(named)
        require(found, f"{setting} is {named}, which is neither a Python nor an environment with one.")
        return str(found)
    environments = [folder / name for name in (".venv", "venv")] if folder else []
    environments += [Path(command).resolve().parents[1] for command in [shutil.which("flwr")] if command]
    return next(filter(None, map(_python_in, environments)), sys.executable)


def flattened(table: Mapping[str, Any], where: str) -> Config:
    """With dotted keys for nested tables, as Flower gives them to an app."""
    config = dict(_items(table))
    for key, value in config.items():
        require(
            isinstance(value, bool | int | float | str), f"{where}.{key} must be a number, a text or true or false."
        )
    return config


def _items(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _items(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _table(table: TomlTable, *keys: str) -> TomlTable:
    for key in keys:
        table = found if isinstance(found := table.get(key), dict) else {}
    return table


def _python_in(environment: Path) -> str | None:
    places = (environment / part / name for part in ("bin", "Scripts", "") for name in (_PYTHON, "python3"))
    return next((str(path) for path in places if path.is_file()), None)
