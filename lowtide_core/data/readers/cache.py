"""Keeps a decoded copy of a data set in the cache, and maps it into memory.

Decoding then happens once, processes share the pages, and a device reads only the rows of its partition.
"""

import contextlib
import hashlib
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowtide_core.data.datasets import Dataset, Examples
from lowtide_core.errors import Refused
from lowtide_core.files import cache_folder
from lowtide_core.protocol import records

_FORMAT = 1


@dataclass(frozen=True)
class _Header:
    stamp: str
    sha256: str
    classes: int
    names: tuple[str, ...]
    shape: tuple[int, ...]
    counts: tuple[int, ...]  # of the training examples, then of the test examples if there are any


class DecodedCache:
    """The decoded copy of some files. It goes stale when one of them changes."""

    def __init__(self, key: str, files: Iterable[Path]) -> None:
        stamp = hashlib.sha256(str(_FORMAT).encode())
        for file in files:
            try:
                status = file.stat()
            except OSError as error:
                raise Refused(f"{file} cannot be read ({error.strerror}).") from error
            stamp.update(repr((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        self._stamp = stamp.hexdigest()
        self._path = cache_folder() / "unpacked" / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]

    def read(self) -> Dataset | None:
        return _map(self._path, self._stamp)

    def read_or(self, decode: Callable[[], Dataset]) -> Dataset:
        """The inputs that `decode` gives must be bytes."""
        if (stored := self.read()) is not None:
            return stored
        dataset = decode()
        with contextlib.suppress(OSError):  # a full or read-only cache costs speed, and nothing else
            _store(self._path, self._stamp, dataset)
        return self.read() or dataset


def _store(path: Path, stamp: str, dataset: Dataset) -> None:
    splits = [split for split in (dataset.train, dataset.test) if split is not None]
    counts = tuple(map(len, splits))
    header = records.pack(_Header(stamp, dataset.sha256, dataset.classes, dataset.names, dataset.info.shape, counts))
    path.parent.mkdir(parents=True, exist_ok=True)
    # A name of its own, as several processes may be at it; and mode 0600, as the images may be private.
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(len(header).to_bytes(4, "little") + header)
            for split in splits:
                file.writelines([split.labels.astype("<i8").data, np.ascontiguousarray(split.named_inputs[""]).data])
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _map(path: Path, stamp: str) -> Dataset | None:
    """None if the copy is missing, stale or cut short."""
    try:
        content = np.asarray(np.memmap(path, np.uint8, mode="r"))
        at = 4 + int.from_bytes(content[:4].tobytes(), "little")
        header, splits = records.unpack(content[4:at].tobytes(), _Header), []
        for count in header.counts:
            middle, end = at + 8 * count, at + (8 + math.prod(header.shape)) * count
            labels, at = np.frombuffer(content[at:middle], "<i8").astype(np.int64), end
            splits.append(Examples(content[middle:end].reshape(count, *header.shape), labels))
    except (OSError, ValueError):
        return None
    test = splits[1] if splits[1:] else None
    return Dataset(splits[0], test, header.classes, header.sha256, header.names) if header.stamp == stamp else None
