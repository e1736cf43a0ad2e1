import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowtide.comparison.grid import format_value
from lowtide.comparison.manifest import MANIFEST, read_manifest
from lowtide.comparison.outcome import Spread
from lowtide.report.run import Run, read_run
from lowtide.report.section import Cell, Column
from lowtide_coordinator.storage.record import DATABASE
from lowtide_core.errors import Refused, require

MAX_PANELS = 8
_MARKERS = "osD^vPX<"
_MAX_LINES = len(_MARKERS)  # as many as there are colours that can be told apart
_FEW_LINES = 4
_FOLDERS = re.compile(r'(?:^|(?<="))/[^"]*/(?=[^"])')  # of an absolute path, which may stand in a list


@dataclass(frozen=True)
class Variant:
    """One combination of settings, with its run for each seed."""

    values: tuple[str, ...]  # of the study's keys
    runs: list[Run] = field(default_factory=list)


@dataclass(frozen=True)
class Gap:
    """A cell of a comparison that is in no figure."""

    values: tuple[str, ...]
    seed: int
    folder: str
    why: str


@dataclass(frozen=True)
class Line:
    """A variant as it is drawn."""

    label: str
    colour: str
    marker: str  # for print without colour
    runs: list[Run]


@dataclass(frozen=True)
class Panel:
    """Variants that share their plots."""

    number: int  # from 1, or 0 for the only one
    label: str
    lines: list[Line]

    def name(self, stem: str) -> str:
        return f"{stem}-{self.number}" if self.number else stem

    def title(self, stem: str) -> str:
        return f"{stem} ({self.label})" if self.label else stem

    @property
    def runs(self) -> list[Run]:
        return [run for line in self.lines for run in line.runs]


@dataclass(frozen=True)
class Study:
    """A run or a comparison, as variants that each have one run for each seed."""

    name: str
    compared: bool
    keys: tuple[str, ...]
    variants: list[Variant]
    gaps: list[Gap]
    planned_runs: int

    @property
    def runs(self) -> list[Run]:
        return [run for variant in self.variants for run in variant.runs]

    @property
    def key_columns(self) -> list[Column]:
        return [Column(key, key) for key in self.keys]

    def pooled(self, seeds: Sequence[float | None]) -> Cell:
        """A comparison's figure has a spread, and a single run's is plain."""
        return Spread.of(seeds) if self.compared else next(iter(seeds), None)

    def label(self, variant: Variant) -> str:
        return self._label(variant, range(len(self.keys))) or "all seeds"

    def panels(self) -> list[Panel]:
        """The first few. A handful of variants share one; more are told apart by one key within each."""
        varied = [i for i in range(len(self.keys)) if len({variant.values[i] for variant in self.variants}) > 1]
        inner = varied or list(range(len(self.keys)))
        if len(self.variants) > _FEW_LINES:
            inner = [i for i in varied if self.keys[i] == "selection.strategy"] or varied[:1]
        outer = [i for i in varied if i not in inner]
        looks: dict[str, int] = {}
        groups: dict[str, list[Line]] = {}
        for variant in self.variants:
            label = self._label(variant, inner) or "all seeds"
            look = looks.setdefault(label, len(looks) % _MAX_LINES)
            line = Line(label, f"C{look}", _MARKERS[look], variant.runs)
            groups.setdefault(self._label(variant, outer), []).append(line)
        parts = [
            (label, lines[first : first + _MAX_LINES])
            for label, lines in groups.items()
            for first in range(0, len(lines), _MAX_LINES)
        ]
        return [Panel(n if len(parts) > 1 else 0, *part) for n, part in enumerate(parts[:MAX_PANELS], 1)]

    def _label(self, variant: Variant, places: Iterable[int]) -> str:
        """A word speaks for itself; a number needs its key."""
        pairs = ((self.keys[i].rpartition(".")[2], variant.values[i]) for i in places)
        return ", ".join(value if _is_word(value) else f"{key} = {value}" for key, value in pairs)


def holds_study(folder: Path) -> bool:
    return (folder / DATABASE).is_file() or (folder / MANIFEST).is_file()


def read_study(folder: Path) -> Study:
    require(
        holds_study(folder),
        f"{folder} holds neither a run ({DATABASE}) nor a comparison ({MANIFEST}). Name the folder given to --out.",
    )
    name = folder.resolve().name
    if not (folder / MANIFEST).is_file():
        return Study(name, False, (), [Variant((), [read_run(folder)])], [], 1)
    manifest = read_manifest(folder)
    names = {key: _names(values) for key, values in manifest.vary.items()}
    # Cells are listed as they ended, and a variant's place and colour must not depend on that.
    variants = {values: Variant(values) for values in itertools.product(*(n.values() for n in names.values()))}
    planned, gaps = len(variants) * len(manifest.seeds), []
    for cell in sorted(manifest.cells, key=lambda cell: cell.seed):
        values = tuple(names[key].get(text := format_value(cell.settings.get(key)), text) for key in names)
        try:
            require(cell.status == "finished", cell.error)
            run = read_run(folder / cell.folder)
            require(run.summary.status == "finished", "Its run is unfinished.")
        except Refused as error:
            gaps.append(Gap(values, cell.seed, cell.folder, str(error)))
        else:
            variants.setdefault(values, Variant(values)).runs.append(run)
    return Study(name, True, tuple(names), [v for v in variants.values() if v.runs], gaps, planned)


def _names(values: list[Any]) -> dict[str, str]:
    """Each value's name by its spelling. Paths lose their folders, unless those tell them apart."""
    short = {format_value(value): _FOLDERS.sub("", format_value(value)) for value in values}
    return short if len(set(short.values())) == len(short) else {text: text for text in short}


def _is_word(value: str) -> bool:
    return value[:1].isalpha() and value not in ("true", "false", "null")
