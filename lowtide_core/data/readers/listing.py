"""Lists a user's folder as its owner sees it."""

import re
from collections.abc import Sequence
from pathlib import Path

from lowtide_core.errors import Refused, require

TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # the first that exists is the test set
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
NOTES = ("readme", "license", "licence")  # beside the data, and no part of it


def entries(folder: Path) -> list[Path]:
    """In an order that is the same on every system and puts `pi-2` before `pi-10`, without what systems leave there."""
    try:
        visible = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__", "@", "~$"))]
    except OSError as error:
        raise Refused(f"{folder} cannot be listed ({error.strerror}).") from error
    return sorted(visible, key=lambda entry: counting_order(entry.name))


def counting_order(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def datasets_in(folder: Path) -> list[Path]:
    """Its subfolders and `.npz` files, or else its tables, or else its texts. Labels beside images do not count."""
    found = [entry for entry in entries(folder) if entry.is_dir() or entry.stem.lower() not in NOTES]
    arrays = [entry for entry in found if entry.suffix.lower() == ".npz" or entry.is_dir()]
    if len(arrays) > 1 or any(entry.is_file() for entry in arrays):
        return arrays
    for suffixes in (TABLE_SUFFIXES, (".parquet",)):
        if files := [entry for entry in found if entry.suffix.lower() in suffixes]:
            return files
    if not find_test(arrays)[1]:  # the test set of a folder of texts may be a subfolder
        return [entry for entry in found if entry.suffix.lower() == ".txt"] + arrays
    return arrays


def find_test(found: Sequence[Path]) -> tuple[Path | None, list[Path]]:
    """The test set among a folder's entries, and those that are not named as one."""
    roles = {entry: role for entry in found if (role := _test_name(entry))}
    tests = sorted(roles, key=lambda entry: TEST_NAMES.index(roles[entry]))
    alike = [entry for entry in tests if roles[entry] == roles[tests[0]]]
    require(
        len({entry.stem.lower() for entry in alike}) <= 1,
        f"{' and '.join(map(str, alike[:2]))} are both named as test sets, and a run has one. "
        "Join them into one, or rename those that are a device's.",
    )
    return next(iter(tests), None), [entry for entry in found if entry not in tests]


def is_test(entry: Path) -> bool:
    return _test_name(entry) is not None


def _test_name(entry: Path) -> str | None:
    """Which of TEST_NAMES it bears: alone, as a table's last word, or where a file beside it has `train` instead."""
    if (stem := entry.stem.lower()) in TEST_NAMES:
        return stem
    own = _words(entry)
    if (name := next((word for word in reversed(own) if word in TEST_NAMES), None)) is None or not entry.is_file():
        return None
    if own[-1] == "test" and entry.suffix.lower() in TABLE_SUFFIXES:
        return name
    twins = [[train if word == name else word for word in own] for train in ("train", "training")]
    return name if any(_words(other) in twins for other in entries(entry.parent)) else None


def _words(entry: Path) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", entry.stem).lower())


def named(folder: Path, names: Sequence[str]) -> Path | None:
    """The subfolder with the first of these names, in any case."""
    found = {entry.name.lower(): entry for entry in entries(folder) if entry.is_dir()}
    return next((found[name] for name in names if name in found), None)
