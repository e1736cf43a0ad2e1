"""A Flower app's current folder. What it writes stays with its run, and it still finds its own files there."""

import contextlib
import filecmp
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from lowtide_core.bundles.contents import is_closed
from lowtide_core.errors import Refused

_MAX_BYTES, _MAX_FILES = 1 << 30, 5_000  # that are copied, from the top down. The rest is data, and is linked


@contextlib.contextmanager
def working_folder(folder: Path, app: Path, aside: Path) -> Iterator[Callable[[], None]]:
    """Afterwards it holds only what the app has made or changed.

    A resumed ServerApp starts anew, so the files from before wait in `aside`. Once it has caught up, call what this
    yields: that puts back those which it has not written again, such as its clients'.
    """
    mirrored: dict[Path, Path] = {}

    def put_back(*, over_new: bool = False) -> None:
        for parent, _, names in os.walk(aside):
            for earlier in (Path(parent, name) for name in names):
                place = folder / earlier.relative_to(aside)
                is_new = place.exists() and not (place in mirrored and _is_unchanged(place, mirrored[place]))
                if not earlier.is_symlink() and (over_new or not is_new):
                    place.parent.mkdir(parents=True, exist_ok=True)
                    earlier.replace(place)
        shutil.rmtree(aside, ignore_errors=True)

    try:
        try:
            put_back(over_new=True)  # if the last attempt was killed as it caught up
            if folder.is_dir():
                aside.parent.mkdir(exist_ok=True)
                folder.rename(aside)
            _mirror(app.resolve(), folder, mirrored)
        except OSError as error:
            raise Refused(f"The app's files cannot be copied into {folder}: {error}") from error
        yield put_back
        put_back()
    finally:
        put_back(over_new=True)
        for copy, original in reversed(mirrored.items()):
            with contextlib.suppress(OSError):  # such as a folder that is not empty
                if copy.is_symlink() or (copy.is_file() and _is_unchanged(copy, original)):
                    copy.unlink()
                else:
                    copy.rmdir()


def _mirror(app: Path, folder: Path, mirrored: dict[Path, Path]) -> None:
    """Copies, since an app that has run before would write through a link to its earlier results."""
    waiting, room, run = deque([(app, folder)]), _MAX_BYTES, folder.resolve().parent
    while waiting:
        original, copy = waiting.popleft()
        if original != app and run.is_relative_to(original):
            continue
        mirrored[copy], is_own = original, not (original.is_symlink() or original.name.startswith("."))
        if original == app or (original.is_dir() and not is_closed(original)):
            entries = sorted(original.iterdir(), key=lambda path: path.lstat().st_size)
            if original == app or len(mirrored) + len(waiting) + len(entries) <= _MAX_FILES:
                copy.mkdir(exist_ok=True)
                waiting += ((entry, copy / entry.name) for entry in entries)
                continue
        if is_own and original.is_file() and (size := original.stat().st_size) <= room:
            room -= size
            shutil.copy2(original, copy)
        else:
            with contextlib.suppress(OSError):  # Windows may not allow it
                copy.symlink_to(original, original.is_dir())


def _is_unchanged(copy: Path, original: Path) -> bool:
    return copy.stat().st_mtime_ns == original.stat().st_mtime_ns and filecmp.cmp(copy, original)
