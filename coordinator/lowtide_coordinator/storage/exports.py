"""rounds.csv, ledger.csv and arrivals.csv, which are views of the record."""

import contextlib
import csv
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowtide_coordinator.rounds.scoring import unique_name
from lowtide_coordinator.storage import arrivals
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.record import Record, RoundTotals
from lowtide_coordinator.storage.summary import scored_rounds
from lowtide_coordinator.storage.summary.scores import metric_names
from lowtide_core.accounting.ledger import COLUMNS, as_iso
from lowtide_core.files import as_cell, partial_of, replace_file

_ROUND_COLUMNS = (
    *("round", "devices", "accuracy", "loss", "grams_training", "grams_total", "bytes_up", "bytes_down"),
    *("seconds", "bytes_peer", "merged", "validation_accuracy", "validation_loss", "flags"),
)
_SCORE_COLUMNS = ("accuracy", "loss", "validation_accuracy", "validation_loss")


class RoundsFile:
    """Adds a row to rounds.csv as each round commits. It is rewritten at the end, for ledger rows that came late."""

    def __init__(self, path: Path, record: Record) -> None:
        self._path, self._record = path, record
        self._metrics: list[str] = []  # those with columns after the fixed ones
        self._rows = 0  # at the latest rewrite. The last of them may have been waiting for its scores
        self.rewrite()

    def append(self, round: RoundRecord) -> None:
        if round.round < self._rows or round.metrics.keys() - {*self._metrics, *_SCORE_COLUMNS}:
            self.rewrite()
            return
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(self._cells(round, *self._record.totals_by_round(round.round, round.round + 1)))

    def rewrite(self) -> None:
        rounds = scored_rounds(self._record)
        names, columns = metric_names(rounds, self._record.progress()), list(_ROUND_COLUMNS)
        self._metrics, self._rows = [name for name in names if name not in _SCORE_COLUMNS], len(rounds)
        for name in self._metrics:
            columns.append(unique_name(name, columns))
        with _replacing(self._path) as writer:
            writer.writerow(map(as_cell, columns))
            writer.writerows(map(self._cells, rounds, self._record.totals_by_round(0, len(rounds))))

    def _cells(self, round: RoundRecord, totals: RoundTotals) -> list[object]:
        words = {"devices": " ".join(round.devices), "flags": " ".join(round.flags)}
        row = vars(round) | words | totals._asdict()
        return [*(as_cell(row[column]) for column in _ROUND_COLUMNS), *map(round.metrics.get, self._metrics)]


def write_ledger(path: Path, record: Record) -> None:
    texts = [COLUMNS.index(column) for column in ("detail", "meter", "covers", "note")]
    cell = functools.lru_cache(maxsize=1024)(as_cell)
    clock, rounds_at = record.description().clock, COLUMNS.index("rounds")
    iso = functools.lru_cache(maxsize=1024)(as_iso)
    with _replacing(path) as writer:
        writer.writerow(COLUMNS)
        for row in map(list, record.ledger_rows()):
            span = clock.interval(row[0] + 1 - row[rounds_at], row[rounds_at]) if row[-1] is None else row[-2:]
            row[-2:] = map(iso, span)
            for index in texts:
                row[index] = cell(row[index])
            writer.writerow(row)


def write_arrivals(folder: Path, record: Record) -> None:
    """Only if the run's tasks outlast its rounds."""
    rounds = record.rounds()
    if any(round.arrivals for round in rounds):
        names = {device.device_index: device.name for device in record.devices()}
        with _replacing(folder / arrivals.ARRIVALS) as writer:
            writer.writerow(arrivals.COLUMNS)
            writer.writerows(arrivals.arrival_rows([(round.devices, round.arrivals) for round in rounds], names))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Any]:
    partial = partial_of(path)
    with partial.open("w", newline="", encoding="utf-8") as file:
        yield csv.writer(file)
    replace_file(partial, path)
