"""Finds the table in a text file of timed rows: its separator, its header, and the rows between title and totals."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lowtide_core.errors import Refused, require
from lowtide_core.grid.readers.numbers import is_number_cell
from lowtide_core.grid.readers.timestamps import is_counted_time, is_written_time

_SEPARATORS = "\t;|,"  # the comma is last, since it also stands inside numbers
_PROBED_ROWS = 120
_TIME_NAME = re.compile(r"time|date|stamp|\b(from|start|period|utc|epoch|unix|ts)\b")


class Row(NamedTuple):
    """One row of cells, with its line number."""

    line: int
    cells: tuple[str, ...]


@dataclass(frozen=True)
class CsvTable:
    """The column names and the data rows of a file."""

    file: str
    separator: str
    names: tuple[str, ...]  # empty for a column without one
    time_columns: tuple[int, ...]
    rows: list[Row]  # each as wide as `names`

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]


def words(name: str) -> str:
    """A name without its case, punctuation or typography, so that spellings of it compare equal."""
    return " ".join(re.findall(r"[^\W_]+|%", unicodedata.normalize("NFKC", name).casefold()))


def read_table(file: str, text: str) -> CsvTable:
    require(text.strip(), f"{file} is empty.")
    for is_time in (is_written_time, is_counted_time):
        found = {separator: _timed_rows(file, text, separator, is_time) for separator in _SEPARATORS}
        separator = max(found, key=lambda separator: found[separator].total())
        if found[separator]:
            anchor = found[separator].most_common(1)[0][0]
            return _cut_out(file, separator, list(_rows(file, text, separator)), anchor, is_time)
    raise Refused(
        f"{file} has no rows with a time and a number. A trace is a CSV file with rows like 2024-01-31T15:00Z,312.5."
    )


def _rows(file: str, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := tuple(map(str.strip, cells))):
                yield Row(reader.line_num, stripped)
    except csv.Error as error:
        raise Refused(f"{file}, line {reader.line_num}: {error}. Is a quotation mark left open?") from None


def _timed_rows(file: str, text: str, separator: str, is_time: Callable[[str], bool]) -> Counter[int]:
    """Among the first rows, how many have a number beside their first time, by that time's column."""
    counts: Counter[int] = Counter()
    for _, cells in itertools.islice(_rows(file, text[: 1 << 17], separator), _PROBED_ROWS):
        column = next((index for index, cell in enumerate(cells) if is_time(cell)), None)
        if column is not None and any(map(is_number_cell, cells[:column] + cells[column + 1 :])):
            counts[column] += 1
    return counts


def _cut_out(file: str, separator: str, rows: list[Row], anchor: int, is_time: Callable[[str], bool]) -> CsvTable:
    def cell(row: Row) -> str:
        return row.cells[anchor] if anchor < len(row.cells) else ""

    def is_data(row: Row) -> bool:
        return len(row.cells) > 1 and is_time(cell(row))

    # Export details above the table may hold a date too, so the data begins below the last row of names.
    above = [n for n, row in enumerate(rows[:_PROBED_ROWS]) if not is_data(row)]
    first = next(n for n, row in enumerate(rows) if is_data(row))
    named = [n for n in above if n <= first + 10 and len(rows[n].cells) > 1 and _TIME_NAME.search(words(cell(rows[n])))]
    if named and named[0] > first and not any(is_number_cell(text) for text in rows[first].cells):
        first = next((n for n in range(named[0], len(rows)) if is_data(rows[n])), first)
    heads = [n for n in named if first - 2 <= n < first] or ([first - 1] if first else [])
    header = rows[heads[0] : first] if heads else []
    if header and any(map(is_number_cell, header[-1].cells)) and (len(header) > 1 or cell(header[-1])[:1].isdigit()):
        first -= 1  # not names but data with a bad time, which the reader of times reports
        header.pop()
    if header and len(header[0].cells) == 1:
        header = []  # a title
    columns = itertools.zip_longest(*(row.cells for row in header), fillvalue="")
    names = tuple(" ".join(filter(None, parts)) for parts in columns) or ("",) * len(rows[first].cells)
    require(
        is_time is is_written_time or not any(names) or _TIME_NAME.search(words(" ".join(names[anchor : anchor + 1]))),
        f"{file} has no column of times. Name it 'time', and write times like 2024-01-31T15:00Z.",
    )

    while not (cell(rows[-1])[:1].isdigit() or is_data(rows[-1])):  # totals and footnotes
        rows.pop()
    repeated = {row.cells for row in header}
    width, body = len(names), []
    for line, cells in rows[first:]:
        if any(cells[width:]):
            raise Refused(
                f"{file}, line {line}: there are more cells than the {width} columns. "
                "With decimal commas, separate the cells by semicolons."
            )
        if (cells[0].lstrip("\ufeff"), *cells[1:]) not in repeated and not cells[0].startswith("#"):
            body.append(Row(line, cells if len(cells) == width else (cells + ("",) * width)[:width]))
    require(body, f"{file} has no rows below its header.")
    times = {anchor} | {index for index, text in enumerate(body[0].cells) if is_written_time(text)}
    return CsvTable(file, separator, names, tuple(sorted(times)), body)
