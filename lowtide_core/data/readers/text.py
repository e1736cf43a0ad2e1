"""Text as a data set: `.txt` files, or the strings of a table's column."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowtide_core.data.datasets import Dataset
from lowtide_core.data.readers.arrays import from_pairs
from lowtide_core.data.readers.images import is_image
from lowtide_core.data.readers.listing import NOTES, TEST_NAMES, entries
from lowtide_core.data.settings import Data
from lowtide_core.data.tokenizer import open_tokenizer
from lowtide_core.errors import require
from lowtide_core.files import decode_text, read_bytes

_MAX_BYTES = 256 << 20  # of one file

Split = tuple[Sequence[str], Any]  # texts, with their labels or None


def from_texts(splits: Sequence[Split], data: Data, origin: str) -> Dataset:
    """The training texts, then the test texts if there are any. Without labels, they are for language modelling."""
    tokenizer = open_tokenizer(data)
    require(all(any(map(str.strip, texts)) for texts, _ in splits), f"{origin} has no text.")
    if splits[0][1] is not None:
        return from_pairs([(tokenizer.encode(texts), labels) for texts, labels in splits], origin, data.task)
    require(
        data.task in (None, "tokens"),
        f"{origin} is text without labels, which cannot be used for {data.task}. Give it a file or a subfolder for "
        "each class, or name a table's column as data.target.",
    )
    train, *test = (tokenizer.pack([text for text in texts if text.strip()]) for texts, _ in splits)
    return Dataset.of(train, test[0] if test else None, tokenizer.vocabulary)


def are_texts(values: Any) -> bool:
    """Whether it is a list, an array or a column of strings."""
    is_column = isinstance(values, list) or getattr(values, "ndim", None) == 1
    return is_column and len(values) > 0 and all(isinstance(value, str) for value in values)


def is_text(path: Path) -> bool:
    """Whether it is a `.txt` file, or a folder whose first subfolder, at any depth, has some and no images."""
    if not path.is_dir():
        return path.suffix.lower() == ".txt"
    found = _entries(path)
    folders = [entry for entry in found if entry.is_dir() and not entry.is_symlink()]
    return is_text(folders[0]) if folders else any(map(is_text, found)) and not any(map(is_image, found))


def read_text(path: Path, data: Data) -> Dataset:
    """A file or folder, which may hold `train` and `test`.

    Subfolders are classes, and each file in them is an example. With `data.task = "classification"`, a folder of files
    has one for each class, and each line is an example. Anything else is for language modelling.
    """
    by_name = {entry.stem.lower(): entry for entry in _entries(path)} if path.is_dir() else {}
    train = by_name.get("train") or by_name.get("training")
    # Without a training split, "valid" may be the name of a class.
    test_names = TEST_NAMES if train else ("test",) if len(by_name) > 1 else ()
    test = next((by_name[name] for name in test_names if name in by_name), None)
    splits = [_split(place, test, data) for place in (train or path, test) if place]
    require(
        (splits[0][1] is None) == (splits[-1][1] is None),
        f"{test} is not laid out as the training text is. Give both a file, or both a subfolder, for each class.",
    )
    return from_texts(splits, data, str(path))


def _split(place: Path, left_out: Path | None, data: Data) -> Split:
    found = [entry for entry in _entries(place) if entry != left_out] if place.is_dir() else [place]
    folders, files = [entry for entry in found if entry.is_dir()], [file for entry in found for file in _files(entry)]
    if folders and data.task != "tokens":
        labelled = [(_read(file).strip(), folder.name) for folder in folders for file in _files(folder)]
    elif data.task == "classification" and place.is_dir():
        labelled = [(line.strip(), file.stem) for file in files for line in _read(file).split("\n")]
    else:
        return list(map(_read, files)), None
    return [text for text, _ in labelled if text], [name for text, name in labelled if text]


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir() or entry.stem.lower() not in NOTES]


def _files(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place] if is_text(place) else []
    return [file for entry in _entries(place) if not (entry.is_symlink() and entry.is_dir()) for file in _files(entry)]


def _read(file: Path) -> str:
    content = read_bytes(file, _MAX_BYTES)
    try:  # nearly every file is UTF-8, and detecting an encoding is slow
        if b"\0" not in content:
            return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    return decode_text(content, file)
