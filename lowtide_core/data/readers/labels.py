"""Labels as people store them, and their numbering across files that each hold only some of the classes."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.datasets import MAX_CLASSES
from lowtide_core.errors import Refused, require

Labels = NDArray[np.int64]


def numbered(splits: Sequence[NDArray[Any]], origin: str) -> tuple[list[Labels], int, tuple[str, ...]]:
    """Each split's labels as numbers, the number of classes, and their names if they were text."""
    require(all(split.ndim and split.size for split in splits), f"{origin} has no labels in one of its arrays.")
    flat = [_flat(split, origin) for split in splits]
    if all(split.dtype.kind in "SU" for split in flat):
        texts = np.concatenate([np.char.decode(s, "utf-8", "replace") if s.dtype.kind == "S" else s for s in flat])
        spellings, rows = np.unique(texts, return_inverse=True)
        tidied, merged = np.unique([tidy(text) for text in spellings.tolist()], return_inverse=True)
        require(len(tidied) <= MAX_CLASSES, f"{origin} has over {MAX_CLASSES} classes.")
        labels = np.split(merged[rows].astype(np.int64), np.cumsum([len(split) for split in flat])[:-1])
        return labels, len(tidied), tuple(tidied.tolist())
    for split in flat:
        require(split.dtype.kind in "buif", f"{origin} must have labels that are all whole numbers, or all text.")
        values = split.astype(np.float64)
        sound = (values >= 0) & (values < MAX_CLASSES) & (values == values.round())
        require(
            sound.all(),
            f"{origin} has the label {split[sound.argmin()]} in example {sound.argmin()}. "
            f"Labels are classes: whole numbers from 0 to {MAX_CLASSES - 1}, or text.",
        )
    labels = [split.astype(np.int64) for split in flat]
    return labels, max(int(split.max()) for split in labels) + 1, ()


def tidy(name: str) -> str:
    """macOS spells an accent in a folder's name as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name.strip())


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 19


def renumbering(own: Sequence[str], agreed: Sequence[str], origin: str) -> Labels:
    """For each of a file's own class names, its number in the run."""
    if not agreed:
        require(
            all(map(is_number, own)),
            f"{origin} names its classes, and the run knows no names. "
            "List every device's classes in the experiment, as data.class_names.",
        )
        return np.array([int(name) for name in own], np.int64)
    numbers = {tidy(name): number for number, name in enumerate(agreed)}
    unknown = next((name for name in own if name not in numbers), None)
    require(
        unknown is None,
        f"{origin} has the class '{unknown}', which the run does not know. List them all as data.class_names.",
    )
    return np.array([numbers[name] for name in own], np.int64)


def _flat(labels: NDArray[Any], origin: str) -> NDArray[Any]:
    if labels.size == max(labels.shape):  # a list, or one of MATLAB's rows or columns
        return labels.reshape(-1)
    if labels.ndim != 2 or not np.isin(labels, (0, 1)).all() or not (labels.sum(axis=1) == 1).all():
        raise Refused(f"{origin} has labels of shape {labels.shape}. Give each example one label, or a one-hot row.")
    flat: NDArray[np.intp] = labels.argmax(axis=1)
    return flat
