"""The run's ledger, as the coordinator collects it. storage/exports.py writes it to ledger.csv."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from lowtide_coordinator.accounting.cohort_rows import for_cohort
from lowtide_coordinator.accounting.overheads import overheads
from lowtide_coordinator.accounting.rest import RestCounter
from lowtide_coordinator.accounting.server_meter import ServerMeter, ServerReading
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.devices.registry import DeviceRegistry
from lowtide_coordinator.storage.flags import DeviceProblem
from lowtide_coordinator.storage.progress import Progress
from lowtide_core.accounting import units
from lowtide_core.accounting.cost import SLEEP_WATTS, Cost
from lowtide_core.accounting.ledger import (
    CONNECTION,
    CORRECTION,
    METER_FAILED,
    ON_SERVER_GRID,
    OVERRAN,
    TRANSFERS,
    WAKE_LOCK,
    Entry,
)
from lowtide_core.accounting.link import Link
from lowtide_core.accounting.power import DevicePower
from lowtide_core.grid.readers.units import PLAUSIBLE_GRAMS_PER_KWH
from lowtide_core.protocol.messages import CheckIn, Details
from lowtide_core.runtime.coroutines import Coroutine, compute
from lowtide_core.runtime.port import TrafficKind

_PRIVATE = f"{ON_SERVER_GRID}, since the device keeps its own private"
_OVERRUNS = 16  # that are remembered
_MAX_OVERRUN = 2.0  # a device's first estimate may be a mere guess, which says nothing of its later ones
_NEGATIVE = "the device reported negative grams"
_SERVERS_OWN = ("server", "network", "supply", "infrastructure")  # no device may report these


class ServerLedger:
    """The coordinator's part of the ledger: its own work, the rows that devices send, and all that follows from them.

    Where a device keeps its details private, the fleet's link is assumed for it, and typical hardware of its kind.
    """

    def __init__(
        self,
        registry: DeviceRegistry,
        resolved: ResolvedExperiment,
        progress: Progress,
        notify: Callable[[str], None],
        meter: ServerMeter | None = None,
    ) -> None:
        self.meter, self._reading = meter, ServerReading([], [])
        self._progress, self._notify = progress, notify
        self._real_devices, self._has_budget = resolved.policy.real_devices, resolved.experiment.stop.grams is not None
        self.unsaved: list[Entry] = []
        self.instant: float | None = None  # the real time, on the wall clock
        self.registry, self._accountant, self._link = registry, resolved.accountant, resolved.link
        self._coefficients, self._links = resolved.coefficients, resolved.links
        self._assumed = [resolved.assumed_power(profile) for profile in resolved.profiles]
        self._active_watts = [profile.active_watts for profile in resolved.profiles]
        self._rest = RestCounter(resolved, progress) if resolved.config.accounting == "physical" else None
        self._payloads: dict[str, Counter[TrafficKind]] = {}
        self._control: Counter[str] = Counter()
        self._failed_meters: set[str] = set()  # by device
        for device in registry.records:
            self.note_power(device)
        registry.on_separated.append(self._note_separation)

    def link_of(self, device_index: int) -> Link:
        details: Details | None = self.registry.devices[device_index].details
        if details is not None:
            return details.link
        return self._link if self._real_devices else self._links.of(device_index).link

    def power_of(self, device_index: int) -> DevicePower | None:
        assumed = self._assumed[device_index % len(self._assumed)]
        return assumed and self.registry.devices[device_index].power(lambda: assumed, self._coefficients)

    def count_bytes(self, receiver: str, kind: TrafficKind, size: int) -> None:
        """Of what the coordinator sends. Where the receiver pays, the device counts that instead."""
        if self._link.receiver_pays:
            return
        if kind == "control":
            device = self.registry.by_name.get(receiver)
            self._control[receiver] += size * (device.stands_for if device else 1)
        else:
            self._payloads.setdefault(receiver, Counter())[kind] += size

    def record_downloads(self, device: DeviceRecord, round: int) -> None:
        """The sender pays: a download is on the server's grid, with its PUE."""
        for kind, size in self._payloads.pop(device.name, Counter()).items():
            link = self.link_of(device.device_index)
            entry = self._accountant.traffic(round, "download", kind, size, link, self.instant)
            self.unsaved.append(entry.with_device(device.name))

    def record_traffic(self, round: int) -> None:
        """All that has been sent and not yet recorded. Control messages make one row for each kind of link."""
        by_name = self.registry.by_name
        for name in list(self._payloads):
            self.record_downloads(by_name[name], round)
        by_link: Counter[Link] = Counter()
        for name, size in self._control.items():
            by_link[self.link_of(by_name[name].device_index) if name in by_name else self._link] += size
        self._control.clear()
        for link, size in by_link.items():
            self.unsaved.append(self._accountant.traffic(round, "download", "control", size, link, self.instant))

    def round_s(self, working_s: float) -> float:
        return working_s if self._rest is None else self._rest.round_s(working_s)

    def read_meter(self, round: int) -> Coroutine[None]:
        """Just before the round commits. `record_idle_and_server_energy` then records the reading."""
        if (meter := self.meter) is not None:
            self._reading = yield from compute(lambda: meter.read(round))

    def record_idle_and_server_energy(self, round: int, seconds: float) -> None:
        """What all the hardware drew in a round's seconds besides the devices' work and the server's modelled work."""
        for cost in self._reading.work:
            self._record_server(round, "computing", cost)
            self._tell_of_failure("The server", cost.note)
        if overhead := (self._accountant.pue - 1) * sum(cost.joules or 0.0 for cost in self._reading.work):
            self._record_server(round, "pue", Cost(overhead, 0.0, "modelled", "server.pue", "the server's building"))
        if self._rest is not None:
            self.unsaved += self._rest.rows(round, seconds, self._reading.rest)

    def record_final_idle_energy(self, round: int) -> None:
        """Once, when the devices have sent their last rows."""
        if self._rest is not None:
            indices = {device.name: device.device_index for device in self.registry.records}
            self.unsaved += self._rest.closing_rows(round, indices)

    def record_server(self, round: int, detail: str, cost: Cost, device: str = "") -> None:
        """A model of the server's energy. A meter replaces that of its work, though not of its waiting."""
        if self.meter is None or detail == "idle":
            self._record_server(round, detail, cost, device)

    def _record_server(self, round: int, detail: str, cost: Cost, device: str = "") -> None:
        """Work that is done again after a crash is a further attempt."""
        attempts, key = self._progress.server_attempts, f"{device} {detail}"
        attempts[key], self._progress.unsaved = attempts.get(key, -1) + 1, True
        row = self._accountant.price_work(round, "server", cost, self.instant, attempt=attempts[key], detail=detail)
        self.unsaved.append(row.with_device(device))

    def flag(self, device: DeviceRecord, flag: str, cause: str) -> None:
        """Gives the open round a flag, and says so."""
        if self._progress.add_problem(DeviceProblem(device.name, flag, cause)):
            self._notify(f"{device.name}: {cause}")

    def record_entries(self, device: DeviceRecord, check_in: CheckIn, last_round: int) -> None:
        """Records each of a device's rows once, however often it is sent."""
        if check_in.on_shelf:
            self.note_power(device)
        fresh = []
        for entry in device.ledger.take(check_in):
            ours = entry.activity in _SERVERS_OWN or (entry.activity == "download" and self._rest is None)
            if entry.round > last_round or ours:
                continue
            if self._real_devices and _is_impossible(entry):
                self.flag(device, "impossible-energy", f"it reported {entry.grams} g for its {entry.activity}")
                entry = replace(entry, grams=None, joules=None, source="unknown", note=_NEGATIVE)
            elif OVERRAN in entry.note:
                self.flag(device, "overran", f"its {entry.activity} took longer than its hours allow")
            if self._has_budget and entry.activity == "training" and entry.grams and entry.detail != CORRECTION:
                self._note_overrun(entry.grams, device.estimate(entry.round))
            self._tell_of_failure(device.name, entry.note)
            fresh.append(entry)
        if work := [entry for entry in fresh if entry.detail != CORRECTION]:
            self._record(device, work)
        if corrections := [entry for entry in fresh if entry.detail == CORRECTION]:
            self._record(device, corrections, detail=CORRECTION)

    def record_missing(self, device: DeviceRecord, rounds: int, *, sleep: bool) -> None:
        """Stands in for the rows that a device never sent."""
        self.unsaved += device.unreported_rows()
        if (
            sleep
            and device.participation != "finished"
            and (first := max(device.ledger.accounted_until, device.began_in + 1)) < rounds
        ):
            self._record(device, [Entry(rounds - 1, "sleep", rounds=rounds - first)])

    def note_power(self, device: DeviceRecord) -> None:
        """A device's rest counts from when it has joined."""
        if self._rest is not None and device.estimates is not None and (power := self.power_of(device.device_index)):
            grid = device.details.grid if device.details else None
            self._rest.note_device(device.device_index, power, grid, device.stands_for)

    def _note_separation(self, copy: DeviceRecord, original: DeviceRecord) -> None:
        self.note_power(copy)
        self.note_power(original)

    def _tell_of_failure(self, name: str, note: str) -> None:
        if note.startswith(METER_FAILED) and name not in self._failed_meters:
            self._failed_meters.add(name)
            self._notify(f"{name}: {note}")

    def _note_overrun(self, grams: float, estimate: float) -> None:
        if estimate > 0:
            self._progress.overruns = (*self._progress.overruns, min(grams / estimate, _MAX_OVERRUN))[-_OVERRUNS:]

    def _record(self, device: DeviceRecord, entries: Sequence[Entry], detail: str = "") -> None:
        """A `detail` goes on all the rows, also on those that follow from the entries."""
        rows = [self._price(device, e) if e.grams is None and e.source != "unknown" else e for e in entries]
        named = [row.with_device(device.name) for row in rows]
        if self._rest is not None and (power := self.power_of(device.device_index)):
            named += overheads(rows, device.name, self.link_of(device.device_index), power)
            self._rest.note_metered_rest(device.name, rows)
            if device.details is not None:
                self._rest.note_intensity(device.details.grid, rows[-1])
        if device.stands_for > 1 and (cohorts := self.registry.cohorts) is not None:
            device.cohort_joules += sum(row.joules or 0.0 for row in named if row.device)
            named = [for_cohort(row, cohorts.item(device.device_index), device.stands_for) for row in named]
        self.unsaved += [replace(row, detail=detail) for row in named] if detail else named

    def _price(self, device: DeviceRecord, entry: Entry) -> Entry:
        """For a device that keeps its details private, and so sends only bytes, connections and rounds."""
        link = self.link_of(device.device_index)
        if entry.activity == "sleep":
            priced = self._accountant.sleep(entry.round + 1 - entry.rounds, entry.rounds, SLEEP_WATTS)
        elif entry.activity in TRANSFERS:
            sent = entry.round, entry.activity, entry.detail, entry.bytes
            priced = self._accountant.traffic(*sent, link, self.instant)
        elif entry.activity == "masking":
            watts, seconds = self._active_watts[device.device_index % len(self._active_watts)], entry.seconds
            cost = Cost(watts * min(seconds, units.DAY_S), min(seconds, units.DAY_S), "modelled", "fleet.profiles")
            priced = self._accountant.price_work(entry.round, "masking", cost, self.instant, attempt=entry.attempt)
        elif entry.detail == CONNECTION:
            priced = self._accountant.connection(entry.round, link, self.instant)
        elif entry.detail == WAKE_LOCK and (power := self.power_of(device.device_index)):
            priced = self._accountant.wake_lock(entry.round, power, min(entry.seconds, 366 * units.DAY_S), self.instant)
        else:
            return replace(entry, source="unknown")
        return replace(priced, note=priced.note or _PRIVATE)


def _is_impossible(entry: Entry) -> bool:
    """A correction, or what is left of a meter's count, may be negative. Some grids dip a little below 0."""
    if (entry.activity, entry.boundary) == ("unattributed", "wall") or entry.detail == CORRECTION:
        return False
    least = units.grams(entry.joules or 0.0, PLAUSIBLE_GRAMS_PER_KWH[0])
    return (entry.joules or 0.0) < 0 or (entry.grams or 0.0) < least
