"""rounds.csv and ledger.csv, which are views of the record."""

import contextlib
import csv
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.record import Record, RoundTotals
from lowtide_coordinator.storage.summary import scored_rounds
from lowtide_coordinator.storage.summary.scores import with_return
from lowtide_core.accounting.ledger import COLUMNS, as_iso
from lowtide_core.files import as_cell, partial_of

_ROUND_COLUMNS = (
    *("round", "devices", "accuracy", "loss", "grams_training", "grams_total", "bytes_up", "bytes_down"),
    *("seconds", "bytes_peer", "merged", "validation_accuracy", "validation_loss", "flags"),
)


class RoundsFile:
    """Adds a row to rounds.csv as each round commits. It is rewritten at the end, for ledger rows that came late."""

    def __init__(self, path: Path, record: Record) -> None:
        self._path, self._record, self._description = path, record, record.description()
        self._columns: Sequence[str] = ()
        self.rewrite()

    def append(self, round: RoundRecord) -> None:
        round = with_return(round, self._description)
        if any(name not in self._columns for name in round.metrics):
            self.rewrite()
            return
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(self._cells(round, *self._record.totals_by_round(round.round, round.round + 1)))

    def rewrite(self) -> None:
        rounds = scored_rounds(self._record)
        self._columns = [*_ROUND_COLUMNS, *dict.fromkeys(name for round in rounds for name in round.metrics)]
        with _replacing(self._path) as writer:
            writer.writerow(map(as_cell, self._columns))
            writer.writerows(map(self._cells, rounds, self._record.totals_by_round(0, len(rounds))))

    def _cells(self, round: RoundRecord, totals: RoundTotals) -> list[object]:
        words = {"devices": " ".join(round.devices), "flags": " ".join(round.flags)}
        row = vars(round) | words | totals._asdict() | round.metrics
        return [as_cell(row.get(column)) for column in self._columns]


def write_ledger(path: Path, record: Record) -> None:
    texts = [COLUMNS.index(column) for column in ("detail", "meter", "covers", "note")]
    cell = functools.lru_cache(maxsize=1024)(as_cell)
    clock, rounds_at = record.description().clock, COLUMNS.index("rounds")
    iso = functools.lru_cache(maxsize=1024)(as_iso)
    with _replacing(path) as writer:
        writer.writerow(COLUMNS)
        for row in map(list, record.ledger_rows()):
            span = clock.stretch(row[0] + 1 - row[rounds_at], row[rounds_at]) if row[-1] is None else row[-2:]
            row[-2:] = map(iso, span)
            for index in texts:
                row[index] = cell(row[index])
            writer.writerow(row)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Any]:
    partial = partial_of(path)
    with partial.open("w", newline="", encoding="utf-8") as file:
        yield csv.writer(file)
    partial.replace(path)
