"""A table as the page shows it, and as a CSV file holds it."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lowtide import formats
from lowtide.comparison.outcome import Spread
from lowtide.report.section import Cell, Column, ReportTable
from lowtide_core.files import as_cell

_MAX_ROWS = 200
_MAX_UNBROKEN = 28  # characters


@dataclass(frozen=True)
class Shown:
    """A table's cell, formatted."""

    text: str
    kind: str  # figure, text or prose: its class in the style sheet
    deviation: str = ""


def lay_out(table: ReportTable) -> tuple[list[Shown], list[list[Shown]]]:
    """The headings, and the first rows."""
    rows = table.rows[:_MAX_ROWS]
    masses = [
        abs(cell.mean if isinstance(cell, Spread) else cell)
        for row in rows
        for cell, column in zip(row, table.columns, strict=True)
        if column.grams and isinstance(cell, Spread | float)
    ]
    unit, per_gram = formats.mass_unit(max(masses, default=0))
    kinds = ["text" if any(isinstance(row[i], str) for row in rows) else "figure" for i in range(len(table.columns))]
    columns = list(zip(table.columns, kinds, strict=True))
    headings = [Shown(f"{c.heading} ({unit})" if c.grams else c.heading, kind) for c, kind in columns]
    return headings, [[_shown(cell, *c, per_gram) for cell, c in zip(row, columns, strict=True)] for row in rows]


def as_csv(table: ReportTable) -> bytes:
    """A column of spreads becomes two: the mean under its own key, then the deviation under KEY_sd."""
    spreads = {index for row in table.rows for index, cell in enumerate(row) if isinstance(cell, Spread)}

    def cells(row: Sequence[Cell]) -> Iterator[object]:
        for index, cell in enumerate(row):
            yield cell.mean if isinstance(cell, Spread) else as_cell(cell)
            if index in spreads:
                yield cell.deviation if isinstance(cell, Spread) else None

    keys = (
        as_cell(key)
        for index, column in enumerate(table.columns)
        for key in ((column.key, f"{column.key}_sd") if index in spreads else (column.key,))
    )
    text = io.StringIO()
    csv.writer(text).writerows([keys, *map(cells, table.rows)])
    return text.getvalue().encode()


def _shown(cell: Cell, column: Column, kind: str, per_gram: float) -> Shown:
    scale = per_gram if column.grams else 1
    if cell is None:
        return Shown("\N{EN DASH}", kind)
    if isinstance(cell, str):
        return Shown(cell, "prose" if len(cell) > _MAX_UNBROKEN else kind)
    if not isinstance(cell, Spread):
        return Shown(column.show(cell * scale), kind)
    mean = column.show(cell.mean * scale)
    if not cell.deviation:
        return Shown(mean, kind)
    if column.grams:  # to as many decimals as its mean
        return Shown(mean, kind, f"{cell.deviation * scale:,.{len(mean.partition('.')[2])}f}")
    return Shown(mean, kind, column.show(cell.deviation))
