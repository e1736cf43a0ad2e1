"""A device's recorded energy, and what follows from it for other workloads."""

import math
from dataclasses import dataclass, replace

from lowtide_core.accounting.cost import (
    OWN_WORK,
    SLEEP_WATTS,
    Cost,
    CustomWork,
    Hardware,
    Scope,
    TrainingStep,
    WorkSize,
)
from lowtide_core.accounting.units import joules_from_charge
from lowtide_core.errors import require
from lowtide_profiles.cuts import CutRecording
from lowtide_profiles.scaling import FIXED_SHARE, equivalent_macs, fit_overhead, format_1_ratio

FORMAT = 1
_MAX_FIXED = 0.9  # however noisy the fit, more work must cost more


@dataclass(frozen=True)
class Recording:
    """One training. It gives its energy as `mah` or as `joules`."""

    dataset: str
    model: str
    macs: int
    samples: int
    epochs: int
    batch_size: int
    mah: float | None = None
    joules: float | None = None
    seconds: float | None = None  # default: the energy over the profile's `active_watts`
    modelled: bool = False  # worked out from other figures, not recorded
    repeats: int = 1  # the readings of which this is the mean
    spread: float | None = None  # their standard deviation, as a share of the mean
    step: TrainingStep | None = None  # without it, the recording is of training the whole model
    forward_passes: float = 0.0  # for each sample, besides those of training

    def __post_init__(self) -> None:
        require((self.mah is None) != (self.joules is None), "a workload gives either mah or joules")
        _require_positive(self, "macs", "samples", "epochs", "batch_size", "mah", "joules", "seconds", "repeats")
        require(self.forward_passes >= 0, "forward_passes cannot be negative")
        if self.step is not None:
            _require_positive(self.step, "sample_macs")
            require(min(self.step.batch_macs, self.step.update_macs) >= 0, "a step has a negative count")

    @property
    def work_size(self) -> WorkSize:
        sizes = self.macs, self.samples, self.epochs, self.batch_size
        return WorkSize(self.dataset, self.model, *sizes, self.step, self.forward_passes)

    def work_size_beside(self, other: WorkSize) -> WorkSize:
        """A recording with no count of its step takes the other's, if that trains the whole of the same model."""
        size = replace(self.work_size, format_1=other.format_1)
        if other.own and self.model == other.model:  # the same training, though another machine may have sized it
            return other.own.size(self.samples)
        if other.is_model(self.model, self.macs) and (self.step is None or other.format_1):
            return replace(size, macs=other.macs, step=None if other.frozen else other.step)
        return size


@dataclass(frozen=True)
class Profile:
    """A device's power, and the recorded energy of its trainings."""

    format: int
    name: str
    source: str
    covers: str
    active_watts: float
    idle_watts: float
    workloads: tuple[Recording, ...]
    volts: float | None = None
    battery_mah: float | None = None
    sleep_watts: float = SLEEP_WATTS
    fixed_share: float | None = None  # of a recorded training's energy, spent however little is trained
    fixed_joules: float = 0.0  # the same as a recorded figure; a `fixed_share` above 0 overrides it
    cuts: tuple[CutRecording, ...] = ()
    assumed: tuple[str, ...] = ()  # the keys whose figures are modelled
    hardware: Hardware = "phone"  # which coefficients give its supply's loss, its power at rest and its embodied carbon
    scope: Scope = "app"  # of its figures. All but an app's include `idle_watts`

    def __post_init__(self) -> None:
        _require_positive(self, "active_watts", "battery_mah")
        require(min(self.idle_watts, self.sleep_watts, self.fixed_joules) >= 0, "no power or energy is below 0")
        require(0 <= (self.fixed_share or 0) <= 1, "fixed_share is a share, from 0 to 1")
        require(self.volts is None or 1 <= self.volts <= 60, "volts is a battery's voltage in V, such as 3.85")
        require(self.workloads, "it has no workloads")
        require(self.volts or all(w.mah is None for w in self.workloads), "charges in mah need volts")

    @property
    def battery_joules(self) -> float | None:
        return joules_from_charge(self.battery_mah, self.volts) if self.battery_mah and self.volts else None

    def cost(self, work_size: WorkSize) -> Cost:
        """Replayed if this very workload was recorded. Otherwise modelled, by scaling the nearest one."""
        distance = _own_distance if work_size.own else _distance
        nearest = min(self.workloads, key=lambda each: distance(each.work_size_beside(work_size), work_size))
        joules, meter = self.joules_of(nearest), f"profile {self.name}"
        seconds = nearest.seconds or joules / self.active_watts
        recorded = nearest.work_size_beside(work_size)
        cost = Cost(joules, seconds, "modelled", meter, self.covers, "", self.idle_watts, self.scope)
        if recorded == work_size:
            return cost if nearest.modelled else replace(cost, source="replayed")
        fixed = self._fixed_share(joules, default=0.0 if work_size.format_1 else FIXED_SHARE)
        scale = fixed + (1 - fixed) * self._ratio(recorded, work_size)
        note = f"scaled from {nearest.model} on {nearest.dataset}"
        if own := work_size.own:
            note = "scaled from a recording of this workload" if self.has(own) else f"work {own.how}, {note}"
        return replace(cost, joules=joules * scale, seconds=seconds * scale, note=note)

    def has(self, work: CustomWork) -> bool:
        """Whether it holds a recording of that workload."""
        return any(each.model == work.name for each in self.workloads)

    def joules_of(self, recording: Recording) -> float:
        return recording.joules or joules_from_charge(recording.mah or 0, self.volts or 0)

    @property
    def step_overhead_macs(self) -> float:
        """What a step costs however small it is, as the multiply-accumulates that would cost as much."""
        return fit_overhead([each for each in self._without_fixed_joules() if each[0].dataset != OWN_WORK])

    def _fixed_share(self, joules: float, default: float) -> float:
        if self.fixed_joules and not self.fixed_share:
            return min(_MAX_FIXED, self.fixed_joules / joules)
        return default if self.fixed_share is None else self.fixed_share

    def _ratio(self, recorded: WorkSize, wanted: WorkSize) -> float:
        if wanted.format_1:
            return format_1_ratio(self._without_fixed_joules(), recorded, wanted)
        overhead_macs = self.step_overhead_macs
        return equivalent_macs(wanted, overhead_macs) / equivalent_macs(recorded, overhead_macs)

    def _without_fixed_joules(self) -> list[tuple[WorkSize, float]]:
        return [(each.work_size, self.joules_of(each) - self.fixed_joules) for each in self.workloads]


def _require_positive(record: object, *keys: str) -> None:
    for key in keys:
        value = getattr(record, key)
        require(value is None or value > 0, f"{key} must be above 0, not {value}")


def _distance(recorded: WorkSize, wanted: WorkSize) -> tuple[object, ...]:
    return (
        recorded != wanted,
        recorded.dataset == OWN_WORK,
        recorded.model != wanted.model,
        recorded.dataset != wanted.dataset,
        round(abs(math.log(recorded.macs / wanted.macs)), 1),
        recorded.frozen != wanted.frozen,
        0 if wanted.format_1 else abs(math.log(recorded.batch_size / wanted.batch_size)),
        abs(math.log(recorded.passes / (wanted.passes or 1))),
        recorded.step != wanted.step,
    )


def _own_distance(recorded: WorkSize, wanted: WorkSize) -> tuple[object, ...]:
    """Among other models, by the work for each sample, so that a fleet's devices are scaled from one recording."""
    if recorded.model == wanted.model:
        return 0, abs(math.log(recorded.samples / wanted.samples))
    ours, theirs = (equivalent_macs(size) / size.samples for size in (wanted, recorded))
    return 1 + (recorded.dataset == OWN_WORK), abs(math.log(theirs / ours))
