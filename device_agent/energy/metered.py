"""Measures a device's work: the first training, each new size of work, and every training if a reading is cheap."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from device_agent.energy.companion import COMPANION, Companion
from device_agent.energy.estimator import EnergyEstimator, Measured, Reading
from device_agent.meters import ContinuousMeter, Measurement, Meter, MeterLock, Place
from device_agent.meters.cpu_time import CpuTime, assumed_core_watts
from device_agent.meters.support.factory import open_working_meter
from device_agent.meters.support.lock import RETRY_S
from lowtide_core.accounting.coefficients import Coefficients
from lowtide_core.accounting.cost import WHOLE_DEVICE, Cost, WorkSize
from lowtide_core.accounting.power import DevicePower
from lowtide_core.errors import Refused
from lowtide_core.runtime.backoff import Backoff
from lowtide_core.runtime.coroutines import Coroutine, compute, wait
from lowtide_core.runtime.machine import Machine
from lowtide_profiles.profile import Profile

_LOCK_RETRY = Backoff(RETRY_S, 1.0)  # the meter also sees the work of those who wait for it
_GUESSED_MACS_PER_S = 1e9  # of forward passes, with their backward ones


class MeterReader(Reading, Protocol):
    """Reads a meter, on this device or beside it, without blocking the state machine."""

    name: str
    cheap: bool
    shared_as: str | None

    @property
    def idle_watts(self) -> float | None: ...


class LocalMeterReader:
    """Reads a meter that is attached to this device."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.name, self.cheap, self.shared_as = meter.name, meter.cheap, meter.shared_as

    @property
    def idle_watts(self) -> float | None:
        return self.meter.rest_watts

    def start(self, machine: Machine) -> Coroutine[None]:
        self._window = yield from compute(lambda: Measurement(self.meter))

    def stop(self, machine: Machine) -> Coroutine[Cost]:
        return (yield from compute(self._window.close))


@dataclass
class _Unread:
    """Work that is priced from an earlier reading."""

    cost: Cost

    def start(self, machine: Machine) -> Coroutine[None]:
        yield from ()

    def stop(self, machine: Machine) -> Coroutine[Cost]:
        yield from ()
        return self.cost


class MeterEstimator(EnergyEstimator):
    """Gives the energy of a device's work from a meter. It is its own Reading, as a device does one thing at a time."""

    def __init__(self, reader: MeterReader, profile: Profile | None) -> None:
        super().__init__(reader.name, profile)
        self._reader = reader
        self._reading: Reading = reader
        self._lock = MeterLock(reader.shared_as)
        self._idle_lock, self._counts_idle = MeterLock(f"idle {reader.shared_as}"), False
        self._told_of_sharing = reader.shared_as is None
        self._meter = meter = reader.meter if isinstance(reader, LocalMeterReader) else None
        if isinstance(meter, ContinuousMeter) and meter.scope in WHOLE_DEVICE and meter.cheap:
            self.whole_meter = meter

    def power(self, table: Coefficients) -> DevicePower:
        power = super().power(table)
        return power if self._meter is None else _as_metered(power, self._meter, table)

    @property
    def idle_watts(self) -> float | None:
        """Of the agents behind one meter, the first to ask records its idle power, for as long as it lives."""
        if self.profile is not None:
            return self.profile.idle_watts
        watts = self._reader.idle_watts
        self._counts_idle = self._counts_idle or (watts is not None and self._idle_lock.take())
        return watts if self._counts_idle else None

    def expected(self, work_size: WorkSize, measured: Measured | None) -> Cost:
        if measured is not None and not self.is_provisional(work_size, measured):
            cost = measured.cost
            return replace(cost, source="replayed", note="as last measured") if cost.source == "measured" else cost
        if measured is not None and measured.work_size.model == work_size.model and self._is_ours(measured):
            cost, scale = measured.cost, _work(work_size) / _work(measured.work_size)
            joules, note = (cost.joules or 0.0) * scale, "scaled from the last reading"
            return replace(cost, joules=joules, seconds=cost.seconds * scale, source="modelled", note=note)
        if self.profile is not None:
            return self.profile.cost(work_size)
        seconds = _work(work_size) / _GUESSED_MACS_PER_S
        joules, note = seconds * assumed_core_watts(Place()), "a guess, until the first reading"
        return Cost(joules, seconds, "modelled", CpuTime.name, CpuTime.covers, note)

    def is_provisional(self, work_size: WorkSize, measured: Measured | None) -> bool:
        return measured is None or measured.work_size != work_size or not self._is_ours(measured)

    def reading(self, work_size: WorkSize, measured: Measured | None, instead: Reading | None = None) -> Reading:
        """Work that needs no reading still waits its turn, or it would land in another agent's."""
        due = self._reader.cheap or self.is_provisional(work_size, measured)
        self._reading = instead or (self._reader if due else _Unread(self.expected(work_size, measured)))
        return self

    def start(self, machine: Machine) -> Coroutine[None]:
        failures = 0
        while not (yield from compute(self._lock.take)):
            if not self._told_of_sharing:
                machine.notify(f"Another agent on this machine uses the meter {self.name}, so they take turns to work.")
                self._told_of_sharing = True
            yield from wait(None, machine.port.now + _LOCK_RETRY.delay_s(failures))
            failures += 1
        try:
            yield from self._reading.start(machine)
        except BaseException:
            self._lock.release()
            raise

    def stop(self, machine: Machine) -> Coroutine[Cost]:
        try:
            cost = yield from self._reading.stop(machine)
        finally:
            self._lock.release()
        return cost

    def _is_ours(self, measured: Measured) -> bool:
        """The owner may have changed the meter since. A companion adds the name of its own."""
        return measured.cost.meter.partition(": ")[0] == self.name


class SharedMeterEstimator(EnergyEstimator):
    """A meter that sees several machines cannot tell their work apart. It gives the total, and a profile the work."""

    def __init__(self, meter: ContinuousMeter, profile: Profile) -> None:
        super().__init__(profile.name, profile)
        self.whole_meter = self._meter = meter
        self.description = f"{meter.name} (shelf {meter.shelf}), with its work from the profile {profile.name}"

    def power(self, table: Coefficients) -> DevicePower:
        return _as_metered(super().power(table), self._meter, table)

    def reading(self, size: WorkSize, measured: Measured | None, instead: Reading | None = None) -> Reading | None:
        return instead


def _as_metered(power: DevicePower, meter: Meter, table: Coefficients) -> DevicePower:
    """The meter, and not the profile beside it, decides on which side of the supply the figures are."""
    return power.with_efficiency(1.0 if meter.scope == "wall" else table[f"{power.hardware}_efficiency"].central)


def open_estimator(meter: str | None, profile: Profile | None, device: str, home: Path) -> EnergyEstimator:
    """With no meter named: the profile, or else the best meter that works here, or else the CPU-time model.

    Beside a meter, a profile gives the estimate until the first reading, and the figures for idling and sleep.
    `home` is a folder in which a meter may keep what must outlast a crash.
    """
    if meter is None and profile is not None:
        return EnergyEstimator(profile.name, profile)
    if meter == COMPANION:
        return MeterEstimator(Companion(device), profile)
    opened = open_working_meter(meter, Place(home))
    if not opened.shelf:
        return MeterEstimator(LocalMeterReader(opened), profile)
    if not isinstance(opened, ContinuousMeter) or opened.scope not in WHOLE_DEVICE:
        raise Refused(f"The meter {opened.name} does not see whole devices, so it cannot meter a shelf.")
    if profile is None:
        raise Refused("A shelf's meter cannot tell one device's work from another's. Name a profile beside it.")
    return SharedMeterEstimator(opened, profile)


def _work(work_size: WorkSize) -> float:
    return max(1.0, work_size.operations / 3)  # in forward passes with their backward ones, as the guessed rate is
