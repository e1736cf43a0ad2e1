import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lowtide.comparison.target import ChosenTarget
from lowtide_core.errors import Refused, require
from lowtide_core.files import write_atomically
from lowtide_core.settings import parse_file

FORMAT = 1
MANIFEST = "comparison.json"


@dataclass(frozen=True)
class Cell:
    """One run of a comparison: one combination of settings, under one seed."""

    folder: str  # an ordinary run folder, beside comparison.json
    settings: dict[str, Any]
    seed: int
    status: Literal["finished", "failed"]
    error: str = ""


@dataclass(frozen=True)
class ComparisonManifest:
    """comparison.json: what was varied, and how each cell ended."""

    format: int
    vary: dict[str, list[Any]]
    seeds: list[int]
    cells: list[Cell]  # a cell appears as it ends
    target_accuracy: float | None = None  # if one was chosen
    target: float | None = None  # likewise, for the runs' own metric

    @property
    def chosen_target(self) -> ChosenTarget | None:
        value = self.target if self.target_accuracy is None else self.target_accuracy
        return None if value is None else ChosenTarget(value, is_accuracy=self.target is None)

    @property
    def planned(self) -> int:
        """How many cells it has when it is whole."""
        return len(self.seeds) * math.prod(map(len, self.vary.values()))


def write_manifest(folder: Path, manifest: ComparisonManifest) -> None:
    write_atomically(folder / MANIFEST, json.dumps(dataclasses.asdict(manifest), indent=2).encode() + b"\n")


def read_manifest(folder: Path) -> ComparisonManifest:
    path = folder / MANIFEST
    require(path.is_file(), f"{folder} is not a comparison's folder: it has no {MANIFEST}.")
    try:
        table = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Refused(f"{path} is not a Lowtide comparison: {error}.") from None
    return parse_file(table, ComparisonManifest, FORMAT, path)
