"""Keeps the files that a submitted experiment names as they were, in its folder of the queue."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import tomli_w

from lowtide.config.inputs import Inputs, files_in
from lowtide_coordinator.config.experiment import Experiment
from lowtide_core.errors import require
from lowtide_core.file_ref import named_files
from lowtide_core.files import write_atomically
from lowtide_core.settings import TomlTable, parse_toml

_INPUTS, _SETTINGS, _LIST = "inputs", "experiment.toml", "inputs.json"
_DATA_KEYS = ("data.dataset", "data.dir", "data.stages")
_MAX_OF_FREE_SPACE = 0.1


def copy_inputs(experiment: Experiment, folder: Path, testbed: Path, notify: Callable[[str], None]) -> Inputs:
    """What is too large to copy is linked, and the run goes on only while that has not changed."""
    inputs, room = Inputs.of([experiment]), _MAX_OF_FREE_SPACE * shutil.disk_usage(folder).free
    # A folder of data may hold the testbed, with its secrets and with these copies.
    files = {name: list(files_in(path, skip=testbed)) for name, path in inputs.contents.items()}
    sizes = {name: sum(file.stat().st_size for file in files[name]) for name in files}
    data = [path for key, _, _, paths in named_files(experiment) if key in _DATA_KEYS for path in paths]
    linked: dict[str, str] = {}
    for name in sorted(files, key=sizes.__getitem__):
        path, room = inputs.contents[name], room - sizes[name]
        for file in files[name]:
            _copy(file, folder / _INPUTS / name / file.relative_to(path), as_link=room < 0)
        if room < 0:
            linked[name] = _fingerprint(folder / _INPUTS / name)
            notify(
                f"{path} ({sizes[name] / 1e9:.1f} GB) is too large to copy. Do not change it until the run has ended."
            )
    listed = {"linked": linked, "data": [name for name, path in inputs.contents.items() if path in data]}
    write_atomically(folder / _LIST, json.dumps(listed).encode(), durable=True)
    return inputs


def write_settings(table: TomlTable, inputs: Inputs, folder: Path, destination: Path) -> None:
    """With the paths that the copies will have once `folder` has been moved to `destination`."""
    moved = inputs.relocate(table, destination / _INPUTS)
    write_atomically(folder / _SETTINGS, tomli_w.dumps(moved).encode(), durable=True)


def read_settings(folder: Path) -> TomlTable:
    return parse_toml((folder / _SETTINGS).read_text(encoding="utf-8"))


def check_linked(folder: Path) -> None:
    for name, fingerprint in json.loads((folder / _LIST).read_bytes())["linked"].items():
        changed = f"/{name} was too large to copy, and has changed since the run was submitted. Submit it again."
        require(_fingerprint(folder / _INPUTS / name) == fingerprint, changed)


def delete_data(folder: Path) -> None:
    """Of a run that has ended. Its code stays, since its model cannot be built without that."""
    for name in json.loads((folder / _LIST).read_bytes())["data"]:
        for file in files_in(folder / _INPUTS / name):
            if file.suffix != ".py":
                file.unlink()


def _copy(file: Path, copy: Path, *, as_link: bool) -> None:
    if copy.exists():  # it is named by itself too
        return
    copy.parent.mkdir(parents=True, exist_ok=True)
    if as_link:
        copy.symlink_to(file.resolve())
    else:
        shutil.copyfile(file, copy)
        with copy.open("r+b") as opened:
            os.fsync(opened.fileno())


def _fingerprint(path: Path) -> str:
    stats = sorted((str(file.relative_to(path)), file.stat()) for file in files_in(path) if file.is_symlink())
    return hashlib.sha256(
        repr([(name, found.st_size, found.st_mtime_ns) for name, found in stats]).encode()
    ).hexdigest()
