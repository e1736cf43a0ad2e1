import csv
import io
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from device_agent.runtime.migration import upgrade_state
from device_agent.runtime.state import FORMAT, AgentState, Changes, RunState
from lowtide_core.accounting.ledger import COLUMNS, Entry, as_iso, as_row
from lowtide_core.errors import Refused, require
from lowtide_core.exits import printable
from lowtide_core.files import as_cell, write_atomically
from lowtide_core.protocol import records
from lowtide_core.protocol.records import Malformed
from lowtide_core.runtime.blob_store import FolderBlobStore
from lowtide_core.runtime.policy import TESTBED, RunPolicy

LEDGER_COLUMNS = ("run", *COLUMNS, "recorded")  # `recorded` is the real time, even where the run's clock is virtual
_HEADER = ",".join(LEDGER_COLUMNS).encode() + b"\r\n"


@dataclass(frozen=True)
class StateDir:
    """An agent's folder. A real device also keeps its own ledger there, and guards against power cuts."""

    folder: Path
    policy: RunPolicy = TESTBED

    @property
    def ledger(self) -> Path:
        return self.folder / "ledger.csv"

    @property
    def blobs(self) -> FolderBlobStore:
        folder, in_format_1 = self.folder / "blobs", self.folder / "shelf"
        return FolderBlobStore(in_format_1.rename(folder) if in_format_1.is_dir() and not folder.exists() else folder)

    def load(self) -> AgentState:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._widen_ledger()
        state = load_stored(self.folder / "state.msgpack", AgentState, FORMAT, "the agent starts afresh", upgrade_state)
        self._append_pending(state)
        return replace(state, pending_rows=b"", pending_at=0)

    def save(self, changes: Changes) -> None:
        """New rows are stored with the state first, so that a kill neither loses nor repeats them in the ledger."""
        state = changes.state
        if self.policy.real_devices and changes.entries and state.run:
            with self.ledger.open("a+b") as file:
                file.seek(max(0, (size := file.seek(0, os.SEEK_END)) - 1))
                start = b"\r\n" * (file.read() != b"\n") if size else _HEADER  # a power cut may have torn a line
            state = replace(state, pending_rows=start + _as_csv(state.run, changes.entries), pending_at=size)
        write_atomically(self.folder / "state.msgpack", records.pack(state), durable=self.policy.real_devices)
        self._append_pending(state)

    def _append_pending(self, state: AgentState) -> None:
        """Whatever part of them is missing. A ledger that its owner has edited or removed since is left alone."""
        rows = state.pending_rows
        if rows and self.ledger.is_file() and state.pending_at <= self.ledger.stat().st_size:
            with self.ledger.open("r+b") as file:
                file.seek(state.pending_at)
                if len(written := file.read(len(rows))) < len(rows) and rows.startswith(written):
                    file.write(rows[len(written) :])
                    file.flush()
                    os.fsync(file.fileno())

    def _widen_ledger(self) -> None:
        """An older release's header gains the newer columns. Its rows end before them."""
        if self.ledger.is_file():
            with self.ledger.open("rb") as file:
                rows = file.read() if _HEADER.startswith(file.readline().rstrip() + b",") else None
            if rows is not None:
                write_atomically(self.ledger, _HEADER + rows, durable=True)


def _as_csv(run: RunState, entries: list[Entry]) -> bytes:
    """A row that is not known more closely lasts as long as its rounds, as in the run's own ledger."""
    rows, now = io.StringIO(), time.time()
    for entry in entries:
        *cells, start, end = as_row(entry)
        if end is None:
            start, end = run.config.clock.interval(entry.round + 1 - entry.rounds, entry.rounds)
        cells = [printable(cell) if isinstance(cell, str) else cell for cell in cells]  # one line for each row
        csv.writer(rows).writerow(map(as_cell, (run.run, *cells, *map(as_iso, (start, end, now)))))
    return rows.getvalue().encode()


T = TypeVar("T")


def load_stored(path: Path, kind: type[T], format: int, if_deleted: str, upgrade: Callable[[Any], Any] = dict) -> T:
    """An empty record if there is no file. `upgrade` takes the plain values of an older format."""
    try:
        plain = records.parse(path.read_bytes()) if path.exists() else {"format": format}
        require(plain["format"] <= format, f"{path} was written by a newer Lowtide. Upgrade this one.")
        return records.structure(plain if plain["format"] == format else upgrade(plain), kind)
    except (Malformed, LookupError, TypeError) as error:
        raise Refused(f"{path} is damaged ({error}). Delete it, and {if_deleted}.") from error
