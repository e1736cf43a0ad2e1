"""What the coordinator and the agent both need to read the records and blobs that release 0.1.0 stored."""

import itertools
from pathlib import Path
from typing import Any

from lowtide_core.grid.spec import LEGACY
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.protocol.arrays import Tensors, pack_arrays, unpack_arrays
from lowtide_core.protocol.messages import PROBE, SEND_DATA, SEND_MODEL, TRAIN
from lowtide_core.runtime.blob_store import BlobStore

_RENAMED_FIELDS = {
    "account": "ledger_id",
    "asked": "selected_in",
    "began": "began_in",
    "billed": "received",
    "billed_training": "last_training",
    "bills": "entries",
    "bills_sleep": "counts_sleep",
    "enrolment": "run",
    "figures": "metrics",
    "firm": "valid_until",
    "first_bill": "first_entry",
    "has_share": "has_partition",
    "job": "config",
    "lesson": "task_config",
    "life": "incarnation",
    "memories": "saved_rounds",
    "memory": "strategy_state",
    "mustered": "fleet_joined",
    "orders": "last_instructions",
    "parcel": "payload",
    "report": "result",
    "rested": "accounted_until",
    "routine": "kind",
    "sketch": "extra",
    "slot": "device_index",
    "unbilled_bytes": "unrecorded_bytes",
    "workload": "work_size",
}
_FREE_KEYS = ("memory", "figures", "attempts")  # maps whose keys are not fields
_TASK_KINDS = {"probe": PROBE, "upload": SEND_DATA, "hand-over": SEND_MODEL}
_RENAMED_BLOBS = {"letter-": "peer-", "share": "partition"}
_RENAMED_ARRAYS = {"memory-": "state-", "server-memory-": "server-state-", "tail-": "server-half-"}
_TRACE_KEYS = {"fleet": ("grids",), "server": ("grid",), "split": ("production", "demand_response")}


def mark_traces(experiment: dict[str, Any]) -> dict[str, Any]:
    """The experiment, with its trace files to be read as release 0.1.0 read them: in UTC, unless they say otherwise."""
    return experiment | {
        name: experiment[name] | {key: mark_trace(experiment[name].get(key)) for key in keys}
        for name, keys in _TRACE_KEYS.items()
    }


def mark_trace(source: Any) -> Any:
    """Of sources whose paths are absolute, which no zone, service or constant is."""
    if isinstance(source, list):
        return list(map(mark_trace, source))
    return source.removesuffix(LEGACY) + LEGACY if isinstance(source, str) and Path(source).is_absolute() else source


def upgrade_fields(plain: Any) -> Any:
    if isinstance(plain, list):
        return [upgrade_fields(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if "routine" in plain:
        plain = plain | {"routine": _TASK_KINDS.get(plain["routine"], TRAIN)}
    return {_RENAMED_FIELDS.get(k, k): v if k in _FREE_KEYS else upgrade_fields(v) for k, v in plain.items()}


def upgrade_blobs(blobs: BlobStore, spec: ModelSpec) -> None:
    """Stores each blob under its new key. The old ones stay until the next clean-up, so this can be repeated."""
    for key, (old, new) in itertools.product(blobs.keys(), (_RENAMED_BLOBS | _RENAMED_ARRAYS).items()):
        if key.startswith(old):
            blob = blobs.get(key)
            if old in _RENAMED_ARRAYS:
                blob = pack_arrays(name_tensors(unpack_arrays(blob), spec))
            blobs.put(new + key.removeprefix(old), blob, durable=True)


def name_tensors(arrays: Tensors, spec: ModelSpec) -> Tensors:
    """A model was three flat vectors: parameters, floating-point buffers, and whole-number buffers."""
    groups = {
        "statistics": tuple(tensor for tensor in spec.buffers if tensor.is_float),
        "counters": tuple(tensor for tensor in spec.buffers if not tensor.is_float),
    } | dict.fromkeys(("parameters", "velocity", "spread", "residual"), spec.parameters)
    named = {}
    for key, vector in arrays.items():
        key = f"workload/{key}".replace("/age", "_age") if key.startswith(("buffer/", "target/")) else key
        if (group := key.rpartition("/")[2]) not in groups:
            named[key] = vector
            continue
        prefix = key.removesuffix(group) if group in ("parameters", "statistics", "counters") else f"{key}/"
        end = len(vector)
        for tensor in reversed(groups[group]):  # from the end, since the server's half of a split model lacks the start
            if (start := end - tensor.size) >= 0:
                named[prefix + tensor.name] = vector[start:end].reshape(tensor.shape)
            end = start
    return named
