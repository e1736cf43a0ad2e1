"""Times a phone's wake lock, for the ledger."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lowtide_core.files import write_atomically
from lowtide_core.protocol import records

_SAVE_S = 60.0
_MIN_S = 1.0  # less is not worth a row, and waits for the next


@dataclass
class _Unrecorded:
    run: str = ""
    seconds: float = 0.0


class LockTimer:
    """The seconds for which a phone was kept awake, and which no ledger row holds yet. A kill loses a minute of them.

    `clock` stands still while the phone is suspended, so a lock that Android ignores is not counted.
    """

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._path, self._clock, self._guard = path, clock, threading.Lock()
        self._held, self._counted_at, self._saved_s = False, clock(), 0.0
        self._unrecorded = _Unrecorded()
        with contextlib.suppress(OSError, records.Malformed):
            self._unrecorded = records.unpack(path.read_bytes(), _Unrecorded)

    def note(self, *, held: bool) -> None:
        """Whether the lock is held from now on. Call it regularly, since it also saves the count."""
        with self._guard:
            self._count()
            self._held = held
            if self._unrecorded.run and self._unrecorded.seconds - self._saved_s >= _SAVE_S:
                self._save()

    def take_s(self, run: str, *, finished: bool = False) -> float:
        """The seconds since the last call, if that was for this run and it had not finished."""
        with self._guard:
            self._count()
            if self._unrecorded.run == run and self._unrecorded.seconds < _MIN_S and not finished:
                return 0.0
            taken, self._unrecorded = self._unrecorded, _Unrecorded("" if finished else run)
            self._save()
            return taken.seconds if taken.run == run else 0.0

    def _count(self) -> None:
        now = self._clock()
        self._unrecorded.seconds += (now - self._counted_at) * self._held
        self._counted_at = now

    def _save(self) -> None:
        self._saved_s = self._unrecorded.seconds
        with contextlib.suppress(OSError):  # a full disk must not keep the lock from being taken
            write_atomically(self._path, records.pack(self._unrecorded), mode=0o600)
