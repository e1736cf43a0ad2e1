"""The simulated devices of `run` and `replay`. The same seed gives every strategy the same fleet."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray

from device_agent.availability.limits import Battery, WorkLimits
from device_agent.config.device_config import DeviceConfig
from device_agent.energy.metered import open_estimator
from device_agent.runtime.learner import Learner
from lowtide.simulation.timing import FleetTiming
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_core import seeds
from lowtide_core.grid.clock import parse_duration
from lowtide_core.grid.readers.availability import AvailabilityTrace
from lowtide_core.grid.round_intensity import ALL_HOURS
from lowtide_core.grid.timetable import Timetable
from lowtide_core.learning.backends.choice import Backends
from lowtide_core.learning.settings import LocalFiles
from lowtide_profiles.grids import home_time_zone
from lowtide_profiles.links import LinkSpeed

# The hours at which a window may start, as in Gao et al.
_DAY = range(7, 21)
_NIGHT = (21, 22, 23, *range(7))


class SimulatedFleet(Sequence[DeviceConfig]):
    """What sets each device apart, in columns. A device's config is made when it is first asked for."""

    def __init__(self, resolved: ResolvedExperiment, scratch: Path) -> None:
        self._resolved, self._scratch, self._fleet = resolved, scratch, resolved.experiment.fleet
        fleet, split = self._fleet, resolved.experiment.split
        self.timing = FleetTiming(resolved)
        rng = seeds.stream(resolved.experiment.seed, "fleet")
        by_day = rng.permutation(fleet.devices) < round(fleet.daytime_share * fleet.devices)
        draws = rng.integers(0, np.where(by_day, len(_DAY), len(_NIGHT)))
        # Each device's window: the hour at which it starts, or its place among the timetables.
        self._windows, self._timetables = np.array([*_DAY, *_NIGHT])[draws + len(_DAY) * ~by_day], list[Timetable]()
        if resolved.availability is not None:
            self._windows, self._timetables = _deal_timetables(resolved, resolved.availability)
        self._profiles = np.arange(fleet.devices) % len(resolved.profiles)
        # Grids are spread within each profile, so that the two are independent.
        self._grids = np.argsort(np.argsort(self._profiles, kind="stable")) % len(fleet.grids)
        self._made: dict[int, DeviceConfig] = {}
        self._alike = functools.partial(
            DeviceConfig,
            allows=frozenset({"data", "activations", *(["details"] if fleet.share_details else [])}),
            own=LocalFiles(production=split.production, demand_response=split.demand_response),
            policy=resolved.policy,
            backends=Backends(fleet.backend),
            wake_lock=fleet.wake_lock,
            blur=fleet.blur,
            simulated_learner=Learner(resolved.workload, resolved.codec, resolved.algorithm, resolved.start),
        )

    def __len__(self) -> int:
        return self._fleet.devices

    @overload
    def __getitem__(self, index: int) -> DeviceConfig: ...
    @overload
    def __getitem__(self, index: slice) -> list[DeviceConfig]: ...
    def __getitem__(self, index: int | slice) -> DeviceConfig | list[DeviceConfig]:
        if isinstance(chosen := range(len(self))[index], range):
            return [self[each] for each in chosen]
        return self._made.get(chosen) or self._made.setdefault(chosen, self._make(chosen))

    @functools.cached_property
    def kinds(self) -> NDArray[np.intp]:
        """Equal for devices that differ only in their name, their data and their luck."""
        kinds = np.zeros(len(self), np.intp)
        for column in (self._profiles, self._grids, self._windows, self._resolved.links.column, self.timing.slowdowns):
            values, codes = np.unique(column, return_inverse=True)
            kinds = np.unique(kinds * len(values) + codes, return_inverse=True)[1]
        return kinds

    def task_s(self, index: int, round: int) -> float:
        """From a training's assignment to its outcome: download, training and upload, or until it drops out.

        The bus takes a little longer, for the messages' headers.
        """
        workload, codec, device = self._resolved.workload, self._resolved.codec, self[index]
        training_s = device.estimator.expected(workload.work_size(workload.prepare(index)), None).seconds
        sizes = codec.model_bytes, codec.update_bytes
        if (share := device.limits.lost_at(round, training_s, *sizes)) is not None:
            return share * training_s + device.limits.link.seconds(codec.model_bytes, 0, 1.5)
        return training_s + device.limits.link.seconds(*sizes, 3)

    def link_speed(self, name: str) -> LinkSpeed:
        return self._resolved.links.of(int(name.rpartition("-")[2])).speed

    def _make(self, index: int) -> DeviceConfig:
        resolved, fleet, name = self._resolved, self._fleet, self._resolved.device_name(index)
        signal, estimator = resolved.signals[fleet.grids[self._grids[index]]], self.timing.estimator(index)
        if fleet.meter is not None:
            estimator = open_estimator(fleet.meter, estimator.profile, name, self._scratch / name)
        window, zone = int(self._windows[index]), fleet.timezone or home_time_zone(signal) or "UTC"
        timetable = self._timetables[window] if self._timetables else None
        hours = ALL_HOURS if timetable else tuple((window + hour) % 24 for hour in range(fleet.window_hours))
        device = self._alike(
            name, signal, zone, resolved.links.of(index).name, estimator, lambda: hours, timetable=timetable
        )
        limits = WorkLimits(
            fleet.dropout,
            resolved.experiment.seed,
            index,
            device.intensity(resolved.config) if fleet.strict_windows or timetable else None,
            resolved.links.of(index).speed,
            self._battery(index),
            keeps_pace=resolved.policy.real_time and fleet.speed_spread is not None,
        )
        return replace(device, limits=limits)

    def _battery(self, index: int) -> Battery | None:
        """A device on the mains has none. Nor has any where a recorded order says which trainings took place."""
        if self._resolved.experiment.fedbuff.order:
            return None
        fleet, link = self._fleet, self._resolved.links.of(index).link
        if not (fleet.battery_share and (joules := self.timing.estimator(index).battery_joules)):
            return None
        return Battery(
            fleet.battery_share * joules, parse_duration(fleet.recharge), self._resolved.traffic_joules(link)
        )


def _deal_timetables(
    resolved: ResolvedExperiment, trace: AvailabilityTrace
) -> tuple[NDArray[np.int64], list[Timetable]]:
    """By name, if the trace has the fleet's own; a device that it leaves out is never available. Otherwise in turn."""
    devices, timetables = resolved.experiment.fleet.devices, list(trace.timetables.values())
    if (named := trace.indices_in(devices)) is None:
        return np.arange(devices) % len(timetables), timetables
    places = np.full(devices, len(timetables))
    places[named] = range(len(named))
    return places, [*timetables, Timetable()]


def build_fleet(resolved: ResolvedExperiment, scratch: Path = Path()) -> SimulatedFleet:
    """Only meters write to `scratch`."""
    return SimulatedFleet(resolved, scratch)
