from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowtide_core.data.datasets import Dataset, DatasetInfo, DatasetLoader, DataUnavailable, Examples
from lowtide_core.data.readers.cache import DecodedCache
from lowtide_core.data.readers.download import archive_at, fetch, members
from lowtide_core.errors import require

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32
_MIRRORS = ("https://www.cs.toronto.edu/~kriz/", "https://cave.cs.toronto.edu/kriz/")


@dataclass(frozen=True)
class Cifar:
    """The binary version of CIFAR (Krizhevsky, 2009). The Python version is a pickle, and is never opened."""

    classes: int
    sha256: str  # of the archive
    folder: str  # that the archive unpacks to
    train: Sequence[str]
    test: str
    label_bytes: int  # before each record's pixels; the last is the label that counts

    @property
    def source(self) -> DatasetLoader:
        return DatasetLoader(self.load, DatasetInfo(_SHAPE, self.classes, 50_000))

    def load(self, place: Path | None) -> Dataset:
        """`place` is the folder of batches, its parent, the archive, or the folder that holds the archive."""
        name = f"cifar-{self.classes}-binary.tar.gz"
        place = place or fetch(f"cifar{self.classes}", name, f"sha256:{self.sha256}", _MIRRORS)
        for folder in (place, place / self.folder):
            if files := [folder / batch for batch in (*self.train, self.test) if (folder / batch).is_file()]:
                return self._from_batches(folder, files)
        archive = archive_at(place, name)
        if not archive.is_file():
            raise DataUnavailable(
                f"{place} has neither {name} nor the files in it, such as {self.test}. "
                "It must be CIFAR's binary version: the Python version, which torchvision downloads, is a pickle."
            )
        batches = ((path.name, content) for path, content in members(archive))
        return DecodedCache(f"{self.folder} {archive}", [archive]).read_or(lambda: self._decode(archive, batches))

    def _from_batches(self, folder: Path, files: Sequence[Path]) -> Dataset:
        batches = ((file.name, file.read_bytes()) for file in files)
        return DecodedCache(f"{self.folder} {folder}", files).read_or(lambda: self._decode(folder, batches))

    def _decode(self, place: Path, batches: Iterable[tuple[str, bytes]]) -> Dataset:
        found = {
            name: self._records(place / name, content) for name, content in batches if name in (*self.train, self.test)
        }
        # A subset may stop after any batch, but a gap is an accident.
        wanted = self.train[: max(1, len(found.keys() - {self.test}))]
        for name in (*wanted, self.test):
            require(name in found, f"{place} has no {name}. It must be the binary version of CIFAR-{self.classes}.")
        test = found[self.test]
        train = Examples.joined([found.pop(name) for name in wanted])
        return Dataset.of(train, test, self.classes)

    def _records(self, path: Path, content: bytes) -> Examples:
        broken = f"{path} is not a whole batch of CIFAR-{self.classes}. Delete it and download it again."
        require(content and len(content) % (self.label_bytes + _PIXELS) == 0, broken)
        rows = np.frombuffer(content, np.uint8).reshape(-1, self.label_bytes + _PIXELS)
        labels = rows[:, self.label_bytes - 1].astype(np.int64)
        require(labels.max() < self.classes, broken)
        return Examples(rows[:, self.label_bytes :].reshape(-1, *_SHAPE), labels)
