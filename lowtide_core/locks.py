"""Keeps a second process out of a folder."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from lowtide_core.errors import Refused


@contextlib.contextmanager
def locked(path: Path, refusal: str, *, patience_s: float = 0.25) -> Iterator[None]:
    """Holds the lock file, or raises Refused with `refusal`. The patience outlasts a look by `is_locked`."""
    # SQLite's lock works on every system, dies with its process, and is not inherited by forked children.
    with contextlib.closing(sqlite3.connect(path, timeout=patience_s)) as lock:
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            raise Refused(refusal) from None
        yield


def is_locked(path: Path) -> bool:
    """It only reads, so two who look at the same moment do not take each other for the holder."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=0)) as lock:
            lock.execute("SELECT * FROM sqlite_master")
    except sqlite3.OperationalError as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    return False
