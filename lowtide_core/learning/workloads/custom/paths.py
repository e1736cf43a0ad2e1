"""What `context.data` is for each party."""

import functools
import hashlib
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lowtide_core.data.datasets import CUSTOM, DATASETS
from lowtide_core.data.readers.listing import TEST_NAMES, entries
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused, require
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.plugins.objects import is_object_reference


@dataclass(frozen=True)
class DataPaths:
    """The file or folder that an experiment or an agent names, and its entries if they belong to devices."""

    whole: Path | None = None
    devices: tuple[Path, ...] = ()
    test: Path | None = None

    def of(self, device_index: int | None) -> Path | None:
        if device_index is None:
            return self.test or self.whole
        return self.devices[device_index] if device_index < len(self.devices) else self.whole


def data_paths(config: TaskConfig, round: int = 0) -> DataPaths:
    return paths_in(config.data, round, shared=not config.own_files)


def paths_in(data: Data, round: int = 0, *, shared: bool = True) -> DataPaths:
    """Only a folder that the experiment names as `data.dataset` is divided among the devices."""
    name = data.datasets[data.stage_of(round)]
    place = data.dir if name in (CUSTOM, *DATASETS.built_in()) else name
    if place is None:
        return DataPaths()
    require(not is_object_reference(place), "A workload's data.dataset is a path. Keep arrays in the workload itself.")
    return _find(Path(place).absolute(), shared and place == name, data.partition == "local")


@functools.cache
def _find(path: Path, divided: bool, local: bool) -> DataPaths:
    require(path.exists(), f"There is no file or folder {path}, which was given as the workload's data.")
    found = entries(path) if divided and path.is_dir() else []
    tests = [entry for name in TEST_NAMES for entry in found if entry.stem.lower() == name]
    kinds = {entry: "/" if entry.is_dir() else entry.suffix.lower() for entry in found if entry not in tests}
    usual = Counter(kinds.values()).most_common(1)  # a README beside them is no device's
    own = tuple(entry for entry, kind in kinds.items() if kind == usual[0][0])
    if len(own) > 1 or (own and (local or tests)):
        return DataPaths(path, own, next(iter(tests), None))
    return DataPaths(path)


def _files_in(path: Path) -> list[Path]:
    return [file for entry in entries(path) for file in _files_in(entry)] if path.is_dir() else [path]


@functools.cache
def sha256(path: Path) -> str:
    """Of the contents, and of the names inside a folder."""
    digest = hashlib.sha256()
    try:
        for file in _files_in(path):
            with file.open("rb") as opened:
                name = os.fsencode(file.relative_to(path).as_posix())
                digest.update(name + hashlib.file_digest(opened, "sha256").digest())
    except OSError as error:
        raise Refused(f"{error.filename} cannot be read ({error.strerror}).") from error
    return digest.hexdigest()


def forget_paths() -> None:
    _find.cache_clear()
    sha256.cache_clear()
