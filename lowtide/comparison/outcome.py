import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lowtide.comparison.manifest import Cell, read_manifest
from lowtide.results import Result, read
from lowtide_coordinator.storage.summary import Summary


@dataclass(frozen=True)
class Spread:
    """A figure's mean and standard deviation over seeds."""

    mean: float
    deviation: float | None  # the sample's standard deviation; None for a single seed

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        """Of those that are known."""
        known = [value for value in values if value is not None]
        return cls(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


@dataclass(frozen=True)
class Row:
    """One setting, over its finished seeds. Accuracies are None without training."""

    settings: dict[str, Any]
    seeds: list[int]
    best_accuracy: Spread | None
    final_accuracy: Spread | None
    trainings: Spread | None
    grams: dict[str, Spread | None]  # under the names of Summary.grams


@dataclass(frozen=True)
class Comparison:
    """A comparison's results: its cells, and each setting's means over the seeds."""

    folder: Path
    vary: dict[str, list[Any]]
    seeds: list[int]
    cells: list[Cell]
    rows: list[Row]
    notes: list[str]  # every caveat and warning of its runs

    @property
    def failed(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.status == "failed"]

    def result(self, cell: Cell) -> Result:
        return read(self.folder / cell.folder)


def read_comparison(folder: str | Path) -> Comparison:
    """The comparison in `folder`, with the cells that have ended so far."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    groups: dict[str, dict[int, Summary]] = {json.dumps(cell.settings): {} for cell in manifest.cells}
    for cell in manifest.cells:
        if cell.status == "finished":
            groups[json.dumps(cell.settings)][cell.seed] = read(folder / cell.folder).summary
    rows = [_row(json.loads(settings), runs) for settings, runs in groups.items() if runs]
    notes = dict.fromkeys(note for runs in groups.values() for run in runs.values() for note in _notes(run))
    return Comparison(folder, manifest.vary, manifest.seeds, manifest.cells, rows, list(notes))


def _row(settings: dict[str, Any], by_seed: dict[int, Summary]) -> Row:
    runs = list(by_seed.values())
    return Row(
        settings,
        list(by_seed),
        Spread.of(run.best_accuracy for run in runs),
        Spread.of(run.final_accuracy for run in runs),
        Spread.of(sum(run.selections.values()) for run in runs),
        {activity: Spread.of(run.grams.get(activity) for run in runs) for activity in runs[0].grams},
    )


def _notes(run: Summary) -> list[str]:
    return [*run.notes, *(f"Some {activity} is unknown, and in no total; see ledger.csv." for activity in run.unknown)]
