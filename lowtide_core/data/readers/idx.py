"""The IDX files in which MNIST and Fashion-MNIST come."""

import gzip
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.datasets import Dataset, DatasetInfo, DatasetLoader, DataUnavailable, Examples
from lowtide_core.data.readers.cache import DecodedCache
from lowtide_core.data.readers.download import fetch
from lowtide_core.errors import Refused, require

NAMES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def idx_source(dataset: str, mirrors: Sequence[str], sha256s: Sequence[str]) -> DatasetLoader:
    def load(folder: Path | None) -> Dataset:
        if folder is not None:
            return _open(folder)
        paths = [fetch(dataset, name, f"sha256:{sha}", mirrors) for name, sha in zip(NAMES, sha256s, strict=True)]
        return _open(paths[0].parent)

    return DatasetLoader(load, DatasetInfo((1, 28, 28), 10, 60_000))


def _open(folder: Path) -> Dataset:
    return DecodedCache(f"idx {folder}", [_find(folder, name) for name in NAMES]).read_or(lambda: read_folder(folder))


def read_folder(folder: Path) -> Dataset:
    arrays = [_read(_find(folder, name), 3 if "images" in name else 1) for name in NAMES]
    splits = []
    for images, labels in (arrays[:2], arrays[2:]):
        require(len(images) == len(labels) > 0, f"{folder} has {len(images)} images for {len(labels)} labels.")
        require(labels.max() < 10, f"{folder} has labels above 9.")
        splits.append(Examples(images[:, None], labels.astype(np.int64)))
    return Dataset.of(splits[0], splits[1], 10)


def _find(folder: Path, name: str) -> Path:
    """The file as it is downloaded, or unzipped under either of the names that unzipping gives it."""
    plain = name.removesuffix(".gz")
    for spelling in (name, plain, plain.replace("-idx", ".idx")):
        if (folder / spelling).is_file():
            return folder / spelling
    raise DataUnavailable(f"{folder} has no {name}. It needs {', '.join(NAMES)}.")


def _read(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise Refused(f"{path} cannot be read ({error}). Delete it and download it again.") from error
    start = 4 + 4 * dimensions
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) != start + math.prod(shape):
        raise Refused(f"{path} is not a whole IDX file. Delete it and download it again.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
