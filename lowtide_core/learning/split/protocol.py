"""The calls that a device makes to the server in one split training.

    COSTS    SplitRequest  ->  ServerCosts   what each cut would cost the server; the device then chooses alone
    HEAD     SplitRequest  ->  the head      the server opens the tail, and forgets any earlier attempt
    BATCH    a batch       ->  gradients     once for each batch, in steps from 1
    FINISH                 ->  the metrics   the server stores the tail; the head follows as an ordinary update

At the last cut it ends after HEAD.
"""

import math
import struct
from dataclasses import dataclass
from typing import Literal, TypeAlias

from lowtide_core.errors import require
from lowtide_core.learning.split.costs import ServerCost
from lowtide_core.learning.split.cut import Cut
from lowtide_core.learning.workloads.base import FINAL_LOSS
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.protocol.records import Blob, Malformed

COSTS, HEAD, BATCH, FINISH = "costs", "head", "batch", "finish"
FINAL = "the server's half failed: "  # opens a refusal that a new attempt would not cure

# The metrics in a result. Every device gives the first two, and the others only if it shares its details.
CUT, COMPLIES = "cut", "complies"
SIGNAL = "signal"  # what its policy went by: g/kWh, watts or a share
CARBON_CUT_IDLE_BILLED, CARBON_CUT_IDLE_FREE = "carbon_cut_idle_billed", "carbon_cut_idle_free"

CutPolicy: TypeAlias = Literal["carbon", "renewable", "demand-response"]

_METRICS = ("loss", "accuracy", "utility", FINAL_LOSS)
_PACKED_METRICS = struct.Struct("<4d")  # of one size, so that a dry run counts the same bytes


@dataclass(frozen=True)
class SplitConfig:
    """The mode's settings as devices get them: the model's cuts, and how to choose among them."""

    cuts: tuple[Cut, ...]
    policy: Literal[CutPolicy, "fixed"]
    fixed: int = 0
    bill_idle_server: bool = False

    @property
    def allowed(self) -> list[Cut]:
        return [cut for cut in self.cuts if self.fixed in (0, cut.number)]

    def cut(self, number: float) -> Cut:
        """Raises Malformed, since the number comes from the other party."""
        for cut in self.allowed:
            if cut.number == number:
                return cut
        raise Malformed(f"this run has no cut {number:g}")


@dataclass(frozen=True)
class SplitRequest:
    """The size of a device's training and, once it has chosen, its cut."""

    samples: int
    cut: int = 0

    def __post_init__(self) -> None:
        require(1 <= self.samples <= 10**9, "the sample count is out of range")


@dataclass(frozen=True)
class ServerCosts:
    """What the server would spend on a training at each cut."""

    costs: tuple[ServerCost, ...]  # in the order of SplitConfig.cuts
    grams_per_kwh: float | None  # the forecast for the server's grid, if it reaches the round


def pack_metrics(metrics: Metrics) -> bytes:
    return _PACKED_METRICS.pack(*(metrics.get(name, math.nan) for name in _METRICS))


def unpack_metrics(packed: Blob) -> Metrics:
    """NaN stands for one that is missing."""
    if not isinstance(packed, bytes) or len(packed) != _PACKED_METRICS.size:
        raise Malformed("those are not the metrics of a training")
    return dict(zip(_METRICS, _PACKED_METRICS.unpack(packed), strict=True))
