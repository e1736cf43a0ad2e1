"""Whether a run goes on, and if not, why."""

import contextlib
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lowtide_coordinator.storage.record import Record
from lowtide_core.locks import is_locked

LOCK = ".lock"


@dataclass(frozen=True)
class RunStatus:
    """A run's state, and in words why it has ended or whom it waits for."""

    state: Literal["running", "finished", "cancelled", "failed", "killed"]
    cause: str


def run_status(folder: Path) -> RunStatus:
    """A coordinator holds the folder's lock for as long as it lives, so one that died without a word shows here."""
    running = False
    with contextlib.suppress(sqlite3.OperationalError):  # nobody runs in a folder that cannot be written to
        running = (folder / LOCK).exists() and is_locked(folder / LOCK)
    with Record.open(folder) as record:
        status, cause = record.status()
    if status == "finished" or (status != "unfinished" and not running):
        return RunStatus(status, cause)
    if running:
        return RunStatus("running", cause if status == "unfinished" else "")
    return RunStatus("killed", "its coordinator was killed, or its machine went down")
