from collections import Counter
from dataclasses import replace

from lowtide_coordinator.devices.record import DeviceRecord, DeviceRegistry
from lowtide_core.accounting.accountant import CarbonAccountant
from lowtide_core.accounting.cost import SLEEP_WATTS, Cost
from lowtide_core.accounting.ledger import COMMUNICATION, COMPUTING, Entry
from lowtide_core.accounting.link import Link
from lowtide_core.protocol.messages import CheckIn
from lowtide_core.runtime.port import TrafficKind

_PRIVATE = "on the coordinator's grid, since the device keeps its own private"


class ServerLedger:
    """The coordinator's part of the ledger: its own traffic and work, and the rows that devices send."""

    def __init__(self, registry: DeviceRegistry, accountant: CarbonAccountant, link: Link) -> None:
        self.unsaved: list[Entry] = []
        self.instant: float | None = None  # the real time, on the wall clock
        self.registry, self._accountant, self._link = registry, accountant, link
        self._payloads: dict[str, Counter[TrafficKind]] = {}
        self._control: Counter[str] = Counter()

    def link_of(self, device_index: int) -> Link:
        details = self.registry.devices[device_index].details
        return self._link if details is None else details.link

    def count_bytes(self, receiver: str, kind: TrafficKind, size: int) -> None:
        if kind == "control":
            self._control[receiver] += size
        else:
            self._payloads.setdefault(receiver, Counter())[kind] += size

    def record_downloads(self, device: DeviceRecord, round: int) -> None:
        """The sender pays: a download is on the server's grid, with its PUE."""
        for kind, size in self._payloads.pop(device.name, Counter()).items():
            link = self.link_of(device.device_index)
            entry = self._accountant.traffic(round, "download", kind, size, link, self.instant)
            self.unsaved.append(entry.of(device.name))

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

    def record_server(self, round: int, detail: str, cost: Cost, device: str = "") -> None:
        self.unsaved.append(self._accountant.work(round, "server", cost, self.instant, detail=detail).of(device))

    def record_entries(self, device: DeviceRecord, check_in: CheckIn, last_round: int) -> None:
        """Records each of a device's rows once, however often it is sent."""
        cursor = device.ledger
        if check_in.ledger_id != cursor.ledger_id:
            if check_in.round < device.selected_in:  # a delayed message, from before the device lost its state
                return
            cursor.ledger_id, cursor.received = check_in.ledger_id, check_in.first_entry
        for number, entry in enumerate(check_in.entries, check_in.first_entry):
            if number >= cursor.received:
                cursor.received = number + 1
                if entry.round <= last_round and entry.activity not in ("download", "server"):
                    self._record(device, entry)

    def record_missing(self, device: DeviceRecord, rounds: int, *, sleep: bool) -> None:
        """Stands in for the last rows of a device that never sent them."""
        if device.began_in > device.ledger.last_training:
            note = "the device began this training, and never said what it cost"
            self.unsaved.append(Entry(device.began_in, "training", device.name, source="unknown", note=note))
        if sleep and (first := max(device.ledger.accounted_until, device.began_in + 1)) < rounds:
            self._record(device, Entry(rounds - 1, "sleep", rounds=rounds - first))

    def _record(self, device: DeviceRecord, entry: Entry) -> None:
        if entry.grams is None and entry.source != "unknown":
            entry = self._price(device, entry)
        if entry.activity == "training":
            device.ledger.last_training = max(device.ledger.last_training, entry.round)
        if entry.activity == "sleep" or entry.activity in COMPUTING:
            device.ledger.accounted_until = max(device.ledger.accounted_until, entry.round + 1)
        self.unsaved.append(entry.of(device.name))

    def _price(self, device: DeviceRecord, entry: Entry) -> Entry:
        """For a device that keeps its details private, and so sends only bytes and rounds."""
        if entry.activity == "sleep":
            priced = self._accountant.sleep(entry.round + 1 - entry.rounds, entry.rounds, SLEEP_WATTS)
        elif entry.activity in COMMUNICATION:
            link = self.link_of(device.device_index)
            sent = entry.round, entry.activity, entry.detail, entry.bytes
            priced = self._accountant.traffic(*sent, link, self.instant)
        else:
            return replace(entry, source="unknown")
        return replace(priced, note=priced.note or _PRIVATE)
