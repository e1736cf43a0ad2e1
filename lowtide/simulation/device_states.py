"""What simulated devices leave in a finished run's folder: each one's latest state, and nothing else."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from device_agent.runtime.context import RESULT
from device_agent.runtime.state_dir import StateDir
from lowtide_core.learning.tensors import split_groups
from lowtide_core.protocol.arrays import Tensors, unpack_arrays
from lowtide_core.runtime.blob_store import BlobStore

_STATE = "state-"  # and the round, in a device's blob store


def keep_latest_states(scratch: Path, names: Iterable[str]) -> None:
    """Call it once the last round is committed: no upload is wanted any more, and no round is redone."""
    for name in names:
        blobs = StateDir(scratch / name).blobs
        blobs.keep_only(set(blobs.keys()) - {RESULT, *_states(blobs)[:-1]})
        for folder in (blobs.folder, scratch / name):
            with contextlib.suppress(OSError):  # unless it is empty
                folder.rmdir()


def personal_tensors(scratch: Path, name: str) -> Tensors:
    """In cfa they are its whole model. Empty if the device has none, or never trained."""
    blobs = StateDir(scratch / name).blobs
    if not (states := _states(blobs)):
        return {}
    state = split_groups(unpack_arrays(blobs.get(states[-1])))
    return {key: tensor.copy() for key, tensor in (state["personal"] or state["served"]).items()}


def _states(blobs: BlobStore) -> list[str]:
    """Their keys, oldest first."""
    return sorted((key for key in blobs.keys() if key.startswith(_STATE)), key=lambda key: int(key[len(_STATE) :]))  # noqa: SIM118
