"""What each cut of a model costs, for split learning."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from lowtide_core.accounting.cost import Cost, WorkSize
from lowtide_core.errors import require
from lowtide_core.learning.split.cut import Cut

Side: TypeAlias = Literal["device", "server"]

_BY_MACS = "scaled by this half's share of the multiply-accumulates"


@dataclass(frozen=True)
class CutRecording:
    """One batch, on one side of one cut."""

    model: str
    macs: int  # of the whole model, which tells one model of that name from another
    batch_size: int
    cut: int
    side: Side
    seconds: float
    cpu_seconds: float = 0.0
    joules: float | None = None  # None without a meter
    meter: str = ""
    covers: str = ""
    up_bytes: int = 0
    down_bytes: int = 0
    frozen_sample_macs: int | None = None  # a step's `sample_macs`, if only some of the parameters were trained

    def __post_init__(self) -> None:
        require(min(self.macs, self.batch_size, self.cut, self.seconds) > 0, "a cut has a figure that is not above 0")
        require(min(self.joules or 0, self.cpu_seconds) >= 0, "a cut has a negative figure")

    def is_of(self, work_size: WorkSize) -> bool:
        """Whether it is of that model, with the same parameters frozen."""
        return work_size.is_model(self.model, self.macs) and self.frozen_sample_macs == frozen_sample_macs(work_size)


def frozen_sample_macs(work_size: WorkSize) -> int | None:
    return work_size.step.sample_macs if work_size.step and work_size.frozen else None


def head_cost(recordings: Iterable[CutRecording], work_size: WorkSize, cut: Cut, last: Cut, whole: Cost) -> Cost:
    """One training of the device's half. `whole` is the unsplit training, which is scaled where no meter read it."""
    recorded = _recorded(recordings, work_size, "device")
    head, unsplit = recorded.get(cut.number), recorded.get(last.number)
    if head is not None and head.joules is not None:
        cost = _repeated(head, work_size)
        return replace(cost, idle_watts=whole.idle_watts, scope=whole.scope) if cost.covers == whole.covers else cost
    if cut.last:
        return whole
    if head is not None and unsplit is not None:
        by_cpu = head.cpu_seconds and unsplit.cpu_seconds  # other programs do not disturb it
        share = head.cpu_seconds / unsplit.cpu_seconds if by_cpu else head.seconds / unsplit.seconds
        return _scaled(whole, share, "scaled by this half's share of the recorded time")
    return _scaled(whole, cut.share, _BY_MACS)


def tail_cost(recordings: Iterable[CutRecording], work_size: WorkSize, cut: Cut, whole: Cost, pue: float) -> Cost:
    """One training of the server's half. `whole` is the server's cost for the whole model, with its PUE."""
    modelled = _scaled(whole, 1 - cut.share, _BY_MACS)
    if (tail := _recorded(recordings, work_size, "server").get(cut.number)) is None:
        return modelled
    cost = _repeated(tail, work_size)
    if cost.joules is None:
        return replace(modelled, seconds=cost.seconds)
    return replace(cost, joules=pue * cost.joules, covers=f"{cost.covers or 'the server'}, with its PUE")


def _recorded(recordings: Iterable[CutRecording], work_size: WorkSize, side: Side) -> dict[int, CutRecording]:
    """By cut, at the batch size that is nearest to the workload's."""
    fitting = [r for r in recordings if r.side == side and r.is_of(work_size)]
    nearest = min((r.batch_size for r in fitting), key=lambda size: abs(size - work_size.batch_size), default=0)
    return {recording.cut: recording for recording in fitting if recording.batch_size == nearest}


def _repeated(recording: CutRecording, work_size: WorkSize) -> Cost:
    batches = work_size.passes / recording.batch_size
    joules = None if recording.joules is None else batches * recording.joules
    cost = Cost(joules, batches * recording.seconds, "replayed", recording.meter, recording.covers)
    if recording.batch_size == work_size.batch_size:
        return cost
    return replace(cost, source="modelled", note=f"scaled from batches of {recording.batch_size}")


def _scaled(whole: Cost, share: float, note: str) -> Cost:
    joules = None if whole.joules is None else share * whole.joules
    return replace(whole, joules=joules, seconds=share * whole.seconds, source="modelled", note=note)
