"""Labels as people store them, and their numbering across files that each hold only some of the classes."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.datasets import MAX_CLASSES, MAX_TOKENS
from lowtide_core.data.examples import IGNORED, Examples, Inputs, Task
from lowtide_core.errors import require

Labels = NDArray[np.int64]


AS_REGRESSION = 'If they are amounts to predict, set data.task = "regression" or training.loss = "mse".'


def guessed_task(splits: Sequence[NDArray[Any]], inputs: Inputs) -> Task:
    """Whole numbers count as classes here. `look_like_regression_targets` judges them once all the files are known."""
    first = splits[0]
    is_flat = first.size == max(first.shape, default=1) or _is_one_hot(first)
    if first.dtype.kind == "f":
        return "classification" if is_flat and all(are_classes(split).all() for split in splits) else "regression"
    arrays = inputs.values() if isinstance(inputs, dict) else [inputs]
    for_each_token = any(array.dtype.kind in "iu" and array.shape == first.shape for array in arrays)
    return "tokens" if for_each_token and first.dtype.kind in "iu" and not is_flat else "classification"


def look_like_regression_targets(counts: NDArray[Any]) -> bool:
    """Whether whole numbers are too many or too sparse to pass for classes. `counts[n]` is how often n occurs."""
    classes, distinct = len(counts), np.count_nonzero(counts)
    sparse, rare = distinct < 0.9 * classes, counts.sum() < 5 * distinct
    return bool((classes > 20 and sparse) or (classes > 100 and rare) or classes > 1000)


def read_labels(
    splits: Sequence[NDArray[Any]], origin: str, task: Task
) -> tuple[Sequence[NDArray[Any]], int, tuple[str, ...]]:
    """Each split's labels, the width of the model's output, and the classes' names if they were text."""
    require(all(split.ndim and split.size for split in splits), f"{origin} has no labels in one of its arrays.")
    if task == "classification":
        return _numbered(splits, origin)
    labels = [(_targets if task == "regression" else _token_labels)(split, origin) for split in splits]
    widths = [split.shape[1] for split in labels]
    require(
        len(set(widths)) == 1,
        f"{origin} has {widths[0]} labels for each training example, but {widths[-1]} for each test example.",
    )
    return labels, widths[0] if task == "regression" else max(int(split.max()) for split in labels) + 1, ()


def labelled(inputs: Inputs, labels: NDArray[Any], task: Task) -> Examples:
    """Token labels that repeat an input, as Hugging Face's for a causal language model do, become the next tokens."""
    arrays = Examples(inputs, labels).named_inputs.values() if task == "tokens" else ()
    if any(ids.shape == labels.shape and ((labels == ids) | (labels == IGNORED)).all() for ids in arrays):
        labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
    return Examples(inputs, labels)


def _targets(values: NDArray[Any], origin: str) -> NDArray[np.float32]:
    require(values.dtype.kind in "buif", f"{origin} has text labels, and a regression predicts numbers.")
    with np.errstate(over="ignore"):
        targets = values.reshape(len(values), -1).astype(np.float32)
    finite = np.isfinite(targets).all(axis=1)
    require(finite.all(), f"{origin} has a target of NaN or infinity in example {finite.argmin()}. Leave it out.")
    return targets


def _token_labels(values: NDArray[Any], origin: str) -> Labels:
    require(
        values.ndim == 2 and values.dtype.kind in "iu",
        f"{origin} has labels of {values.dtype} {values.shape}. For tokens, give each example a row of whole numbers.",
    )
    labels = values.astype(np.int64)
    sound = ((labels >= 0) & (labels < MAX_TOKENS) | (labels == IGNORED)).all(axis=1)
    require(
        sound.all(),
        f"{origin} has a label in example {sound.argmin()} that is neither from 0 to {MAX_TOKENS - 1} nor {IGNORED}, "
        "which marks a token to ignore.",
    )
    return labels


def are_classes(values: NDArray[Any]) -> NDArray[np.bool_]:
    values = values.astype(np.float64)
    whole: NDArray[np.bool_] = (values >= 0) & (values < MAX_CLASSES) & (values == values.round())
    return whole


def _is_one_hot(labels: NDArray[Any]) -> bool:
    return labels.ndim == 2 and bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def _numbered(splits: Sequence[NDArray[Any]], origin: str) -> tuple[list[Labels], int, tuple[str, ...]]:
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
        sound = are_classes(split)
        require(
            sound.all(),
            f"{origin} has the label {split[sound.argmin()]} in example {sound.argmin()}. "
            f"Labels are classes: whole numbers from 0 to {MAX_CLASSES - 1}, or text. {AS_REGRESSION}",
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
    require(
        _is_one_hot(labels),
        f"{origin} has labels of shape {labels.shape}. Give each example one label, or a one-hot row. {AS_REGRESSION} "
        'If there is one for each token, set data.task = "tokens".',
    )
    flat: NDArray[np.intp] = labels.argmax(axis=1)
    return flat
