"""A table's column, read as numbers, times or text."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.readers.labels import tidy
from lowtide_core.errors import Refused
from lowtide_core.grid.readers.numbers import is_missing_cell, is_number_cell, read_numbers
from lowtide_core.grid.readers.table import spaced, words
from lowtide_core.grid.readers.timestamps import BadCell, is_counted_time, is_written_time, read_moments

CELL_BREAK = "\0"
_PROBED_CELLS = 200
_TIME_NAME = re.compile(r"(unix )?(time|time ?stamp|date|date ?time|epoch|ts|unix)( (utc|s|ms))?")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|\?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class RefusedCell(Refused):
    """Its message quotes the cell, which a real device must not send to the coordinator."""

    without_value = ""


@dataclass(frozen=True, eq=False)
class Column:
    """A column's cells. They are kept as one string, since a million separate ones take 60 MB."""

    name: str
    file: str
    content: str  # the cells, joined by CELL_BREAK
    lines: NDArray[np.intp]  # of each cell in the file
    semicolons: bool = False  # whether they separate the file's cells, which goes with decimal commas

    def cells(self) -> list[str]:
        return self.content.split(CELL_BREAK)

    @functools.cached_property
    def probe(self) -> list[str]:
        """Some of the cells that have a value, from all over the column."""
        cells = list(filter(None, self.cells()))
        spread = (cell.strip() for cell in cells[:: len(cells) // _PROBED_CELLS + 1])
        return [cell for cell in spread if not _is_missing(cell)]

    @functools.cached_property
    def kind(self) -> Literal["empty", "time", "number", "text"]:
        """What most of its cells are, so that a stray one is reported and does not make categories of numbers."""
        is_time = is_counted_time if _TIME_NAME.fullmatch(words(spaced(self.name))) else lambda _: False
        half = len(self.probe) / 2
        if sum(is_written_time(cell) or is_time(cell) for cell in self.probe) > half:
            return "time"
        return "number" if sum(map(is_number_cell, self.probe)) > half else "text" if half else "empty"

    @functools.cached_property
    def texts(self) -> tuple[list[str], NDArray[np.intp]]:
        """The distinct cells, and each row's place among them."""
        cells = self.cells()
        distinct: dict[str, int] = {}
        places = {cell: distinct.setdefault(tidy(cell), len(distinct)) for cell in dict.fromkeys(cells)}
        return list(distinct), np.fromiter(map(places.__getitem__, cells), np.intp, len(cells))

    @functools.cached_property
    def numbers(self) -> NDArray[np.float64]:
        """NaN where a value is missing."""
        if (plain := self._plain_numbers()) is not None:
            return plain
        distinct, places = self.texts
        cells = ["" if _is_missing(cell) else cell for cell in distinct]
        mark = "," if self.semicolons and "." not in self.content else None
        with self._blaming("Save its numbers with a decimal point, and no thousands mark."):
            values = np.array(read_numbers(cells, mark, semicolons=self.semicolons))
            for index in np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)[:1]:
                raise BadCell(int(index), "is too large.")
        return values[places]

    @functools.cached_property
    def times(self) -> NDArray[np.float64]:
        """A row for each cell: seconds since 1970, and the offset from UTC that it was written with. NaN if missing."""
        distinct, places = self.texts
        present = np.array([bool(cell) and (cell[0].isdigit() or not _is_missing(cell)) for cell in distinct])
        filler = distinct[int(present.argmax())]
        cells = [cell if has_time else filler for cell, has_time in zip(distinct, present, strict=True)]
        year_first = all(cell[4:5] == "-" for cell in cells)  # which spares a second reading, with the month first
        with self._blaming("Write the dates like 2024-01-31."):
            moments = read_moments(cells, year_first or None).moments
        seconds = [((at if at.tzinfo else at.replace(tzinfo=UTC)) - _EPOCH).total_seconds() for at in moments]
        offsets = [offset.total_seconds() if (offset := at.utcoffset()) else 0 for at in moments]
        times: NDArray[np.float64] = np.where(present[:, None], np.transpose([seconds, offsets]), np.nan)[places]
        return times

    def refusal(self, row: int, reason: str) -> Refused:
        cell = self.cells()[row].strip()
        place, fault = f"{self.file}, line {self.lines[row]}:", f"in the column '{self.name}' {reason}"
        refusal = RefusedCell(f"{place} {repr(cell[:60]) if cell else 'the empty cell'} {fault}")
        refusal.without_value = f"{place} the cell {fault}"
        return refusal

    def _plain_numbers(self) -> NDArray[np.float64] | None:
        """Ten times as fast as `read_numbers`, for a column in which no mark can be a thousands mark."""
        content = self.content
        if "," in content and "." not in content and (self.semicolons or re.search(r",(?!\d{3}\b)", content)):
            content = content.replace(",", ".")
        elif self.semicolons and "." in content and not re.search(r"\.(?!\d{3}\b)", content):
            return None
        try:
            values = np.array([cell or "nan" for cell in content.split(CELL_BREAK)], np.float64)
        except ValueError:
            return None
        return None if "_" in content or (np.abs(values) > np.finfo(np.float32).max).any() else values

    @contextlib.contextmanager
    def _blaming(self, cure_for_ambiguity: str) -> Iterator[None]:
        """For an error in one of the distinct cells. Options after a file's name are for traces alone."""
        try:
            yield
        except BadCell as error:
            reason = re.sub(r"Add #.*", cure_for_ambiguity, str(error)).replace(
                ", or empty the cell to leave a gap", ""
            )
            raise self.refusal(int(np.argmax(self.texts[1] == error.index)), reason) from None


def _is_missing(cell: str) -> bool:
    return is_missing_cell(cell) or _SPREADSHEET_ERROR.fullmatch(cell) is not None
