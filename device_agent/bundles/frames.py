"""What passes between the agent and the process that runs delivered code: typed records and arrays, never a pickle."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lowtide_core.bundles.offer import EntryPoint
from lowtide_core.learning.settings import LocalFiles
from lowtide_core.learning.workloads.interface import Metrics, Update
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors, pack_arrays, unpack_arrays
from lowtide_core.protocol.records import Malformed

LENGTH = struct.Struct("<Q")  # before each frame
CODE = "code"  # the bundle's folder, within the child's

# The kinds of frame that the child sends. The agent's are named after the method that they call.
DONE, HEARTBEAT = "done", "heartbeat"
REFUSED, NO_DATA, OUT_OF_MEMORY = "refused", "no data", "out of memory"


@dataclass(frozen=True)
class Frame:
    """A call, its result, or a sign of progress."""

    kind: str
    arrays: dict[str, bytes] = field(default_factory=dict)  # packed sets of tensors, by their meaning
    body: bytes = b""
    text: str = ""
    number: float = 0.0
    round: int = 0
    device: int | None = None

    def __bytes__(self) -> bytes:
        packed = records.pack(self)
        return LENGTH.pack(len(packed)) + packed

    def tensors(self, name: str) -> Tensors:
        """Writable, as they were before they crossed."""
        return {key: array.copy() for key, array in unpack_arrays(self.arrays.get(name, b"\x80")).items()}

    def metrics(self) -> Metrics:
        arrays = self.tensors("metrics")
        if any(array.shape for array in arrays.values()):
            raise Malformed("a metric is not a single number")
        return {name: float(array) for name, array in arrays.items()}

    def update(self) -> Update:
        return Update(self.tensors("model"), self.number, self.metrics(), self.tensors("extras"))


@dataclass(frozen=True)
class Opening:
    """The body of the first call."""

    config: bytes  # a CodeConfig, as it was authenticated
    own: LocalFiles
    entry_points: dict[str, EntryPoint]  # of the parts that the device has no copy of
    timeout_s: float  # the run's


def packed(metrics: Mapping[str, float] | None = None, **groups: Tensors) -> dict[str, bytes]:
    """Metrics go as arrays, because a record holds no NaN."""
    groups["metrics"] = {name: np.array(value, float) for name, value in (metrics or {}).items()}
    return {name: pack_arrays(tensors) for name, tensors in groups.items() if tensors}
