"""Python objects that were given as settings, as in a notebook.

Each is pickled to a file for as long as the call that was given it lasts, so that every process of the run finds it.
The setting becomes a reference such as `Net@3fa2b1c09d4e`: the object's name, and a digest of what it holds.
"""

import contextlib
import functools
import pickle
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from lowtide_core.errors import Refused, refusing_failure
from lowtide_core.files import cache_folder
from lowtide_core.locks import is_locked, locked
from lowtide_core.processes.watchdog import watched

FOLDER = "objects"  # in the cache, and in a run's folder
DIGEST_LENGTH = 12
REFERENCE = re.compile(rf"(\w+)@[0-9a-f]{{{DIGEST_LENGTH}}}", re.ASCII)
_LOCK = ".lock"
_STARTING_S = 60.0  # a younger folder may be about to be locked


def is_object_reference(name: str) -> bool:
    return REFERENCE.fullmatch(name) is not None


@contextlib.contextmanager
def object_folder() -> Iterator[Path]:
    """A private folder in which `stored_file` looks. It is deleted afterwards, and so are those of killed processes."""
    root = cache_folder() / FOLDER
    try:
        root.mkdir(parents=True, exist_ok=True, mode=0o700)
        for folder in root.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - folder.stat().st_mtime > _STARTING_S and not is_locked(folder / _LOCK):
                    shutil.rmtree(folder, ignore_errors=True)
        temporary = tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True)
    except OSError as error:
        raise Refused(f"{root} cannot be written to: {error.strerror}. Set LOWTIDE_CACHE to another folder.") from error
    with temporary as name, locked(Path(name, _LOCK), ""):
        try:
            yield Path(name)
        finally:
            shared_object.cache_clear()


def stored_file(reference: str) -> Path:
    """The newest, since another call may hold the same object and end at any time."""
    found = {}
    for path in (cache_folder() / FOLDER).glob(f"*/{reference}*"):
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat().st_mtime_ns
    if not found:
        raise Refused(f"{reference} was a Python object, and is gone. Give the object itself again, from Python.")
    return max(found, key=found.__getitem__)


def stored_table(name: str) -> Path | None:
    """The CSV file of a DataFrame that was given as a data set. None for any other name."""
    return path if is_object_reference(name) and (path := stored_file(name)).suffix == ".csv" else None


def load_object(reference: str) -> object:
    """A new copy at each call, with its own globals."""
    path, name = stored_file(reference), reference.partition("@")[0]
    with refusing_failure(f"{name} could not be loaded"), watched(name, loading=True), path.open("rb") as file:
        return pickle.load(file)


shared_object = functools.cache(load_object)
