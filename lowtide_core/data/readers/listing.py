"""Lists a user's folder as its owner sees it."""

import re
from collections.abc import Sequence
from pathlib import Path

from lowtide_core.errors import Refused

TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # the first that exists is the test set


def entries(folder: Path) -> list[Path]:
    """In an order that is the same on every system and puts `pi-2` before `pi-10`, without what systems leave there."""
    try:
        visible = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__", "@"))]
    except OSError as error:
        raise Refused(f"{folder} cannot be listed ({error.strerror}).") from error
    return sorted(visible, key=lambda entry: counting_order(entry.name))


def counting_order(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def datasets_in(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.suffix.lower() == ".npz" or entry.is_dir()]


def named(folder: Path, names: Sequence[str]) -> Path | None:
    """The subfolder with the first of these names, in any case."""
    found = {entry.name.lower(): entry for entry in entries(folder) if entry.is_dir()}
    return next((found[name] for name in names if name in found), None)
