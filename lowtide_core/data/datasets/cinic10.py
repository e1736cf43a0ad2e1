"""CINIC-10 (Darlow et al., doi:10.7488/ds/2448): its `train` and `test` splits, of 90,000 images each."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.datasets import Dataset, DatasetInfo, DatasetLoader, DataUnavailable
from lowtide_core.data.readers.arrays import from_pairs
from lowtide_core.data.readers.cache import DecodedCache
from lowtide_core.data.readers.download import archive_at, fetch, members
from lowtide_core.data.readers.images import decode, is_image, read_images
from lowtide_core.data.readers.labels import renumbering
from lowtide_core.data.readers.listing import counting_order
from lowtide_core.errors import require

_SHAPE = (3, 32, 32)
_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_ARCHIVE = "CINIC-10.tar.gz"
_CHECKSUM = "sha256:31b095acf6d75e25a9e028bae82a07a0f94ff6b00671be2802d34ac4efa81a9e"
_MIRRORS = (
    "https://datashare.ed.ac.uk/bitstream/handle/10283/3192/",
    "https://datashare.is.ed.ac.uk/bitstream/handle/10283/3192/",
)


def _load(place: Path | None) -> Dataset:
    """`place` is the unpacked folder, its parent, the archive, or the folder that holds the archive."""
    place = place or fetch("cinic10", _ARCHIVE, _CHECKSUM, _MIRRORS)
    folders = [f for f in (place, place / "CINIC-10") if (f / "train").is_dir() and (f / "test").is_dir()]
    archive = archive_at(place, _ARCHIVE)
    if folders:
        found = read_images(folders[0], _SHAPE)
    elif archive.is_file():
        found = DecodedCache(f"cinic10 {archive}", [archive]).read_or(lambda: _read_archive(archive))
    else:
        raise DataUnavailable(f"{place} has neither {_ARCHIVE} nor the folders train and test that it unpacks to.")
    require(set(found.names) <= set(_CLASSES), f"{place} is not CINIC-10: it has other classes.")
    return found.renumbered(renumbering(found.names, _CLASSES, str(place)), len(_CLASSES))


def _read_archive(archive: Path) -> Dataset:
    splits: dict[str, dict[tuple[str, str], NDArray[np.uint8]]] = {"train": {}, "test": {}}
    for path, content in members(archive):
        if is_image(path) and (split := splits.get(path.parent.parent.name)) is not None:
            split[path.parent.name, path.name] = decode(content, f"{path} in {archive}", _SHAPE)
    require(all(splits.values()), f"{archive} is not CINIC-10: it has no images under train and test.")
    pairs = []
    for split in splits.values():
        order = sorted(split, key=lambda key: (key[0], counting_order(key[1])))  # as in the unpacked folder
        pairs.append((np.stack([split.pop(key) for key in order]), [label for label, _ in order]))
    return from_pairs(pairs, str(archive))


SOURCE = DatasetLoader(_load, DatasetInfo(_SHAPE, len(_CLASSES), 90_000))
