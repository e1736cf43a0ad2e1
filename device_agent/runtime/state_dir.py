import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from device_agent.runtime.migration import upgrade_state, widen_ledger
from device_agent.runtime.state import FORMAT, AgentState, Changes
from lowtide_core.accounting.ledger import COLUMNS, as_iso, as_row
from lowtide_core.errors import Refused, require
from lowtide_core.files import as_cell, write_atomically
from lowtide_core.protocol import records
from lowtide_core.protocol.records import Malformed
from lowtide_core.runtime.blob_store import FolderBlobStore
from lowtide_core.runtime.policy import TESTBED, RunPolicy


@dataclass(frozen=True)
class StateDir:
    """An agent's folder. A real device also keeps its own ledger there, and guards against power cuts."""

    folder: Path
    policy: RunPolicy = TESTBED

    @property
    def blobs(self) -> FolderBlobStore:
        folder, in_format_1 = self.folder / "blobs", self.folder / "shelf"
        return FolderBlobStore(in_format_1.rename(folder) if in_format_1.is_dir() and not folder.exists() else folder)

    def load(self) -> AgentState:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        widen_ledger(self.folder / "ledger.csv")
        return load_stored(self.folder / "state.msgpack", AgentState, FORMAT, "the agent starts afresh", upgrade_state)

    def save(self, changes: Changes) -> None:
        write_atomically(self.folder / "state.msgpack", records.pack(changes.state), durable=self.policy.real_devices)
        if self.policy.real_devices and changes.entries and changes.state.run:
            with (self.folder / "ledger.csv").open("a", newline="", encoding="utf-8") as file:
                writer = csv.writer(file)
                if file.tell() == 0:
                    writer.writerow(["run", *COLUMNS])
                for *cells, start, end in map(as_row, changes.entries):
                    writer.writerow(map(as_cell, (changes.state.run.run, *cells, as_iso(start), as_iso(end))))


T = TypeVar("T")


def load_stored(path: Path, kind: type[T], format: int, if_deleted: str, upgrade: Callable[[Any], Any] = dict) -> T:
    """An empty record if there is no file. `upgrade` takes the plain values of an older format."""
    try:
        plain = records.parse(path.read_bytes()) if path.exists() else {"format": format}
        require(plain["format"] <= format, f"{path} was written by a newer Lowtide. Upgrade this one.")
        return records.structure(plain if plain["format"] == format else upgrade(plain), kind)
    except (Malformed, LookupError, TypeError) as error:
        raise Refused(f"{path} is damaged ({error}). Delete it, and {if_deleted}.") from error
