import dataclasses
import json
import sqlite3
from pathlib import Path

from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.storage.migration import TABLES
from lowtide_coordinator.storage.progress import Changes, Progress
from lowtide_coordinator.storage.record import FORMAT, Description, Record
from lowtide_core.accounting.ledger import COLUMNS, Entry, as_row
from lowtide_core.files import partial_of
from lowtide_core.protocol import records

_SCHEMA = f"""
{"".join(f"CREATE TABLE {table};" for table in TABLES)}
CREATE TABLE ledger ({", ".join(COLUMNS)});
CREATE INDEX ledger_by_round ON ledger (round);
PRAGMA user_version = {FORMAT};
"""
_INSERT_ENTRY = f"INSERT INTO ledger VALUES ({', '.join('?' * len(COLUMNS))})"


class Store(Record):
    """Writes a run's record. Each batch of changes is one transaction, so a round commits whole or not at all."""

    def __init__(self, path: Path, *, resumable: bool) -> None:
        """One that need not be resumed writes only as rounds commit, and its devices only at the end."""
        super().__init__(sqlite3.connect(path))
        self.database.execute("PRAGMA journal_mode = WAL")
        self.database.execute(f"PRAGMA synchronous = {'NORMAL' if resumable else 'OFF'}")
        self._resumable = resumable
        self._devices: dict[int, DeviceRecord] = {}
        self._entries: list[Entry] = []

    @staticmethod
    def create(path: Path, description: Description, run: str) -> None:
        partial = partial_of(path)
        partial.unlink(missing_ok=True)
        database = sqlite3.connect(partial)
        try:
            database.executescript(_SCHEMA)
            text = json.dumps(dataclasses.asdict(description))
            values = {"description": text, "progress": records.pack(Progress(run))}
            with database:
                database.executemany("INSERT INTO properties VALUES (?, ?)", values.items())
        finally:
            database.close()
        partial.replace(path)

    def apply(self, changes: Changes) -> None:
        for device in changes.devices:
            self._devices[device.device_index] = device
        self._entries += changes.entries
        finished = changes.progress is not None and changes.progress.finished
        if not (self._resumable or changes.rounds or finished):
            return
        with self.database as database:
            self._write_pending(with_devices=self._resumable or finished)
            rounds = ((record.round, records.pack(record)) for record in changes.rounds)
            database.executemany("INSERT INTO committed_rounds VALUES (?, ?)", rounds)
            if changes.progress is not None:
                database.execute("REPLACE INTO properties VALUES ('progress', ?)", (records.pack(changes.progress),))
        if changes.rounds and self._resumable:  # on the disk, before the last round's model is deleted
            self.database.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def flush(self) -> None:
        """Writes what a store that need not be resumed has held back."""
        if not self._resumable:
            with self.database:
                self._write_pending(with_devices=True)

    def _write_pending(self, *, with_devices: bool) -> None:
        entries, self._entries = self._entries, []
        self.database.executemany(_INSERT_ENTRY, map(as_row, entries))
        if with_devices:
            rows = ((device_index, records.pack(device)) for device_index, device in self._devices.items())
            self.database.executemany("REPLACE INTO devices VALUES (?, ?)", rows)
            self._devices.clear()

    def set_value(self, key: str, value: str | float) -> None:
        with self.database:
            self.database.execute("REPLACE INTO properties VALUES (?, ?)", (key, value))

    def close(self) -> None:
        """Leaves one plain file, which opens also from a read-only folder."""
        try:
            self.database.execute("PRAGMA busy_timeout = 0")
            self.database.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError:
            pass  # somebody is reading it, or the disk is full; it is whole either way
        self.database.close()
