"""A device's recorded energy, and what follows from it for other workloads."""

from dataclasses import dataclass

import numpy as np

from lowtide_core.accounting.cost import SLEEP_WATTS, Cost, Hardware, Scope, WorkSize
from lowtide_core.accounting.units import joules_from_charge
from lowtide_core.errors import require
from lowtide_profiles.cuts import CutRecording

FORMAT = 1
_MOST_FIXED = 0.9  # however noisy the fit, more work must cost more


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

    def __post_init__(self) -> None:
        require((self.mah is None) != (self.joules is None), "a workload gives either mah or joules")
        _require_positive(self, "macs", "samples", "epochs", "batch_size", "mah", "joules", "seconds", "repeats")

    @property
    def work_size(self) -> WorkSize:
        return WorkSize(self.dataset, self.model, self.macs, self.samples, self.epochs, self.batch_size)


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
    fixed_share: float = 0.0  # of a recorded training's energy, spent however little is trained
    fixed_joules: float = 0.0  # the same as a recorded figure; a `fixed_share` overrides it
    cuts: tuple[CutRecording, ...] = ()
    assumed: tuple[str, ...] = ()  # the keys whose figures are modelled
    hardware: Hardware = "phone"  # which coefficients give its supply's loss, its power at rest and its embodied carbon
    scope: Scope = "app"  # of its figures. Those of a whole device include `idle_watts`

    def __post_init__(self) -> None:

        _require_positive(self, "active_watts", "battery_mah")
        require(min(self.idle_watts, self.sleep_watts, self.fixed_joules) >= 0, "no power or energy is below 0")
        require(0 <= self.fixed_share <= 1, "fixed_share is a share, from 0 to 1")
        require(self.volts is None or 1 <= self.volts <= 60, "volts is a battery's voltage in V, such as 3.85")
        require(self.workloads, "it has no workloads")
        require(self.volts or all(w.mah is None for w in self.workloads), "charges in mah need volts")

    @property
    def battery_joules(self) -> float | None:
        return joules_from_charge(self.battery_mah, self.volts) if self.battery_mah and self.volts else None

    def cost(self, work_size: WorkSize) -> Cost:
        """Replayed if this very workload was recorded. Otherwise modelled, by scaling the nearest one."""
        nearest = min(self.workloads, key=lambda recording: _distance(recording.work_size, work_size))
        joules, meter = self.joules_of(nearest), f"profile {self.name}"
        seconds = nearest.seconds or joules / self.active_watts
        recorded = nearest.work_size
        if recorded == work_size:
            return Cost(joules, seconds, "modelled" if nearest.modelled else "replayed", meter, self.covers)
        work = work_size.passes * self._per_pass(work_size.macs) / (recorded.passes * self._per_pass(recorded.macs))
        fixed = self.fixed_share or min(_MOST_FIXED, self.fixed_joules / joules)
        scale = fixed + (1 - fixed) * work
        note = f"scaled from {nearest.model} on {nearest.dataset}"
        return Cost(joules * scale, seconds * scale, "modelled", meter, self.covers, note)

    def joules_of(self, recording: Recording) -> float:
        return recording.joules or joules_from_charge(recording.mah or 0, self.volts or 0)

    def _per_pass(self, macs: int) -> float:
        """Joules for one sample. Small models are mostly overhead, so a line is fitted where it can be."""
        sizes = np.array([recording.macs for recording in self.workloads], float)
        if sizes.max() >= 2 * sizes.min():
            joules = [(self.joules_of(each) - self.fixed_joules) / each.work_size.passes for each in self.workloads]
            slope, overhead = np.polyfit(sizes, joules, 1)
            if slope > 0 and overhead >= 0:
                return float(overhead + slope * macs)
        return float(macs)


def _require_positive(record: object, *keys: str) -> None:
    for key in keys:
        value = getattr(record, key)
        require(value is None or value > 0, f"{key} must be above 0, not {value}")


def _distance(recorded: WorkSize, wanted: WorkSize) -> tuple[object, ...]:
    return (
        recorded != wanted,
        recorded.model != wanted.model,
        recorded.dataset != wanted.dataset,
        round(abs(np.log(recorded.macs / wanted.macs)), 1),
        abs(np.log(recorded.passes / wanted.passes)),
    )
