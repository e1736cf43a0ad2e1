"""Lays out a comparison: every combination of the varied values, under every seed."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from lowtide.config.experiment_file import load_experiment, parse_value, read_settings
from lowtide_coordinator.config.experiment import Experiment
from lowtide_core.errors import require
from lowtide_core.plugins.objects import REFERENCE

EXPERIMENT = "experiment"  # varied like a key, it names whole experiment files
MAX_CELLS = 10_000

_FOLDERS = re.compile(r'(?:^|(?<="))/[^"]*/(?=[^"])')  # of an absolute path, which may stand in a list
_TOKEN = re.compile(r"""(?<![\w./])(?:"(?:[^"\\]|\\.)*"|'[^']*')|.""", re.DOTALL)  # a quoted string, or a character


@dataclass(frozen=True)
class Point:
    """One combination of values, under one seed."""

    settings: dict[str, Any]
    seed: int

    @property
    def folder(self) -> str:
        """Readable, and the same in any grid that holds this point, so that a comparison can be widened."""
        values = [format_value(value) for _, value in sorted(self.settings.items())]
        words = "_".join(re.sub(r"[^A-Za-z0-9.]+", "-", PurePath(value).name).strip("-.")[:32] for value in values)
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:8]
        return f"{words[:100]}_{digest}_seed{self.seed}".lstrip("_")

    def __str__(self) -> str:
        return " ".join(f"{key}={format_value(value)}" for key, value in (self.settings | {"seed": self.seed}).items())


@dataclass(frozen=True)
class Grid:
    """The fixed settings, varied settings and seeds of a comparison."""

    source: str | Path | None
    fixed: dict[str, Any]
    vary: dict[str, list[Any]]
    seeds: list[int]
    runs: Path | None = None  # where its cells may have been begun

    def points(self) -> list[Point]:
        """Seed by seed, so that a comparison which is cut short still has every setting."""
        combinations = list(itertools.product(*self.vary.values()))
        return [Point(dict(zip(self.vary, row, strict=True)), seed) for seed in self.seeds for row in combinations]

    def experiment(self, point: Point) -> Experiment:
        settings: dict[str, Any] = self.fixed | point.settings | {"seed": point.seed}
        return load_experiment(
            settings.pop(EXPERIMENT) if EXPERIMENT in self.vary else self.source, settings, self.runs
        )


def lay_out(
    source: str | Path | None,
    vary: Mapping[str, Iterable[Any]],
    fixed: Mapping[str, Any],
    seeds: int | None,
    runs: Path | None = None,
) -> Grid:
    """`seeds` counts up from the experiment's own seed. Varying `seed` names them instead."""
    varied = {key: _distinct(key, values) for key, values in vary.items()}
    for key in varied:
        require(key not in fixed, f"{key} is both set and varied. Keep one of the two.")
    if EXPERIMENT in varied:
        require(source is None, f"The experiment is varied, so leave out '{source}', or add it to the values.")
        require(all(isinstance(name, str) for name in varied[EXPERIMENT]), "An experiment is a file or a name.")
    require(seeds is None or "seed" not in varied, "The seed is both counted by --seeds and varied. Keep one.")
    require(seeds is None or seeds >= 1, "seeds must be at least 1.")
    cells = (seeds or 1) * math.prod(map(len, varied.values()))
    require(cells <= MAX_CELLS, f"That makes {cells} cells, and the limit is {MAX_CELLS}. Vary less at a time.")

    named = varied.pop("seed", None) or [read_settings(varied.get(EXPERIMENT, [source])[0], fixed, runs).get("seed", 0)]
    require(all(type(seed) is int for seed in named), f"A seed is a whole number, unlike {format_value(named)}.")
    return Grid(source, dict(fixed), varied, list(range(named[0], named[0] + seeds)) if seeds else named, runs)


def parse_variations(assignments: Iterable[str]) -> dict[str, list[Any]]:
    vary: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        require(key and equals, f"--vary takes KEY=A,B, such as selection.strategy=random,ca-fcs, not '{assignment}'.")
        vary.setdefault(key, []).extend(parse_value(part) for part in _split(text) if part.strip())
    return vary


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def value_names(values: list[Any]) -> dict[str, str]:
    """Each value's name by its spelling. Paths lose folders and objects digests, unless those tell them apart."""
    short = {text: REFERENCE.sub(r"\1", _FOLDERS.sub("", text)) for text in map(format_value, values)}
    return short if len(set(short.values())) == len(short) else {text: text for text in short}


def name_values(settings: Mapping[str, Any], names: Mapping[str, Mapping[str, str]]) -> tuple[str, ...]:
    """`names` has the `value_names` of each varied key."""
    return tuple(names[key].get(text := format_value(settings.get(key)), text) for key in names)


def variant_label(values: Iterable[tuple[str, str]]) -> str:
    """From keys and the names of their values. A word speaks for itself; a number needs its key."""

    def label(key: str, value: str) -> str:
        is_word = value[:1].isalpha() and value not in ("true", "false", "null")
        return value if is_word else f"{key.rpartition('.')[2]} = {value}"

    return ", ".join(itertools.starmap(label, values))


def _split(text: str) -> Iterator[str]:
    """At each comma that is outside quotes, lists and tables."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "," and depth == 0:
            yield text[start : token.start()]
            start = token.end()
    require(depth == 0, f"The brackets in '{text}' do not pair up.")
    yield text[start:]


def _distinct(key: str, values: Iterable[Any]) -> list[Any]:
    """As comparison.json will hold them, with dates and paths as text."""
    require(isinstance(values, Iterable) and not isinstance(values, str), f"Give {key} a list of values.")
    plain: Sequence[Any] = read_settings(None, {"values": list(itertools.islice(values, MAX_CELLS + 1))})["values"]
    require(plain, f"{key} is varied over no values. Write {key}=A,B.")
    spelt = {json.dumps(value, sort_keys=True): value for value in plain}
    return list(spelt.values())
