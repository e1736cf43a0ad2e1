"""One meter cannot tell two trainings apart, so those who share it take turns."""

import functools
import hashlib
import os
import tempfile
import threading
from pathlib import Path

import filelock

RETRY_S = 0.05


class MeterLock:
    """The right to use what `shared_as` names, among one user's processes. None names this process alone.

    The system takes a turn back from a process that dies.
    """

    def __init__(self, shared_as: str | None) -> None:
        self._lock = _process_lock(os.getpid()) if shared_as is None else _file_lock(shared_as)

    def take(self) -> bool:
        """Does not wait."""
        try:
            return bool(self._lock.acquire(blocking=False))
        except filelock.Timeout:
            return False

    def release(self) -> None:
        self._lock.release()

    def is_free(self) -> bool:
        if free := self.take():
            self.release()
        return free


@functools.cache
def _process_lock(pid: int) -> threading.Lock:
    """By `pid`, so that a forked child does not inherit one that is held."""
    return threading.Lock()


def _file_lock(shared_as: str) -> filelock.BaseFileLock:
    user = os.getuid() if hasattr(os, "getuid") else ""  # Windows gives each user a temporary folder
    digest = hashlib.sha256(f"{user} {shared_as}".encode()).hexdigest()[:16]
    return filelock.FileLock(Path(tempfile.gettempdir()) / f"lowtide-meter-{digest}.lock", thread_local=False)
