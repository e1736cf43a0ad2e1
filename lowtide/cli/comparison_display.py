"""A comparison's progress on standard error, and its table."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.progress import BarColumn, TaskProgressColumn, TimeRemainingColumn

from lowtide.cli.display import progress_bar
from lowtide.comparison.grid import Point, format_value
from lowtide.comparison.outcome import Comparison, Row, Spread
from lowtide.comparison.runner import ComparisonObserver

_FIGURES: dict[str, Callable[[Row], str]] = {
    "best %": lambda row: _percent(row.best_accuracy),
    "final %": lambda row: _percent(row.final_accuracy),
    "trainings": lambda row: _figure(row.trainings, 0),
    "training g": lambda row: _grams(row.grams["training"]),
    "evaluation g": lambda row: _grams(row.grams["evaluation"]),
    "traffic g": lambda row: _grams(row.grams["communication"]),
    "total g": lambda row: _grams(row.grams["total"]),
}


class _Display(ComparisonObserver):
    """A line for each cell and, on a terminal, a bar."""

    def __init__(self) -> None:
        self.bar = progress_bar(BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), transient=True)
        self._console = self.bar.console
        self._task = self.bar.add_task("")
        self._done = self._cells = 0
        self._shown_at = 0.0

    def started(self, folder: Path, done: int, cells: int) -> None:
        self._done, self._cells = done, cells
        self.notice(f"{cells} cells in {folder}{f', of which {done} have finished' if done else ''}")
        self.bar.update(self._task, total=cells, completed=done)
        self.bar.start()

    def advanced(self, cells: float) -> None:
        if time.monotonic() - self._shown_at >= 0.1:
            self._shown_at = time.monotonic()
            self.bar.update(self._task, completed=cells, refresh=True)

    def ended(self, point: Point, error: str) -> None:
        self._done += 1
        self.notice(f"[{self._done}/{self._cells}] {point}{f' FAILED: {error}' if error else ''}")

    def notice(self, text: str) -> None:
        self._console.print(text)


@contextlib.contextmanager
def showing_progress() -> Iterator[ComparisonObserver]:
    display = _Display()
    try:
        yield display
    except KeyboardInterrupt:
        print("Stopped. The same command resumes it.", file=sys.stderr)
        raise
    finally:
        if display.bar.live.is_started:
            display.bar.stop()


def table_lines(comparison: Comparison) -> Iterator[str]:
    """A figure that no row has is left out."""
    rows = comparison.rows
    names = [[key, *(format_value(row.settings[key]) for row in rows)] for key in comparison.vary]
    figures = [["seeds", *(str(len(row.seeds)) for row in rows)]]
    figures += [[title, *texts] for title, figure in _FIGURES.items() if any(texts := list(map(figure, rows)))]
    columns = [_padded(column, str.ljust) for column in names] + [_padded(column, str.rjust) for column in figures]
    if rows:
        yield from ("  ".join(line).rstrip() for line in zip(*columns, strict=True))
        yield ""
    if any(len(row.seeds) > 1 for row in rows):
        yield "Means over the seeds, with standard deviations. Grams are CO2e."
    yield from comparison.notes
    for cell in comparison.failed:
        yield f"Failed, and in no mean: {Point(cell.settings, cell.seed)}: {cell.error}"


def _padded(column: list[str], pad: Callable[[str, int], str]) -> list[str]:
    width = max(map(len, column))
    return [pad(text, width) for text in column]


def _percent(spread: Spread | None) -> str:
    return _figure(spread, 1, 100)


def _grams(spread: Spread | None) -> str:
    """To four significant digits."""
    return _figure(spread, max(0, 3 - math.floor(math.log10(abs(spread.mean))))) if spread and spread.mean else ""


def _figure(spread: Spread | None, decimals: int, scale: float = 1) -> str:
    if spread is None:
        return ""
    mean = f"{spread.mean * scale:.{decimals}f}"
    return f"{mean} ± {spread.deviation * scale:.{decimals}f}" if spread.deviation else mean
