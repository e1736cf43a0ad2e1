"""What a report is made of. All text is plain text; the page escapes it, and the CSV files disarm it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from matplotlib.figure import Figure

from lowtide import formats
from lowtide.comparison.outcome import Spread

Cell: TypeAlias = str | float | Spread | None  # None is unknown, or does not apply


@dataclass(frozen=True)
class Column:
    """A table's column, and the format of its numbers."""

    key: str  # heads the CSV file, which holds the numbers unrounded
    heading: str
    show: Callable[[float], str] = formats.number
    grams: bool = False  # the page then gives all such columns of a table one unit, which suits the largest


@dataclass(frozen=True)
class ReportTable:
    """Saved whole as tables/NAME.csv. The page shows its first rows."""

    name: str
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    folded: bool = False  # for look-up: the reader opens it
    labels: int = 1  # the first columns, which name a row and stay in view as the rest scroll


@dataclass(frozen=True)
class Plot:
    """Saved as figures/NAME.pdf and .png. `draw` fills an empty figure of one column's width."""

    name: str
    title: str
    caption: str
    draw: Callable[[Figure], None]
    height_in: float = 2.9


@dataclass(frozen=True)
class Section:
    """A heading with its text, plots and tables."""

    title: str
    paragraphs: Sequence[str] = ()
    plots: Sequence[Plot] = ()
    tables: Sequence[ReportTable] = ()

    def __bool__(self) -> bool:
        return bool(self.paragraphs or self.plots or self.tables)
