from collections.abc import Callable
from typing import cast

from device_agent.config.device_config import DeviceConfig
from device_agent.runtime.state import RunState
from lowtide_core.accounting.accountant import CarbonAccountant
from lowtide_core.accounting.cost import Cost
from lowtide_core.accounting.ledger import Activity, Entry
from lowtide_core.accounting.link import Direction
from lowtide_core.protocol import topics
from lowtide_core.runtime.port import TrafficKind


class DeviceLedger:
    """Prices a device's work, traffic and sleep on its own grid, and holds each row until the coordinator has it.

    `instant` gives the real time on the wall clock, and None on any other.
    """

    def __init__(self, device: DeviceConfig, run: RunState, instant: Callable[[], float | None]) -> None:
        self._device, self._run, self.instant = device, run, instant
        self.unsaved: list[Entry] = []  # for the device's own ledger file
        self.accountant = CarbonAccountant(device.intensity(run.config), run.config.pue)

    def count_bytes(self, receiver: str, kind: TrafficKind, size: int) -> None:
        key = f"{'upload' if receiver == topics.COORDINATOR else 'peer'} {kind}"
        self._run.unrecorded_bytes[key] = self._run.unrecorded_bytes.get(key, 0) + size

    def record_work(self, round: int, activity: Activity, attempt: int, cost: Cost, detail: str = "") -> None:
        self.record(self.accountant.work(round, activity, cost, self.instant(), attempt=attempt, detail=detail))

    def record_traffic_and_idle(self, round: int) -> None:
        run, device, now = self._run, self._device, self.instant()
        for key, size in run.unrecorded_bytes.items():
            direction, detail = key.split()
            self.record(self.accountant.traffic(round, cast(Direction, direction), detail, size, device.link, now))
        if run.idle_s > 0 and (watts := device.estimator.idle_watts) is not None:
            self.record_work(round, "idle", 0, Cost(watts * run.idle_s, run.idle_s, "modelled", device.estimator.name))
        run.unrecorded_bytes, run.idle_s = {}, 0.0

    def record_sleep(self, before: int) -> None:
        """Every round before this one in which the device did no work counts as asleep (Savazzi et al.)."""
        run = self._run
        if before > run.accounted_until:
            if run.config.counts_sleep:
                watts = self._device.estimator.sleep_watts
                self.record(self.accountant.sleep(run.accounted_until, before - run.accounted_until, watts))
            run.accounted_until = before

    def record(self, entry: Entry) -> None:
        self.unsaved.append(entry)
        if self._device.shares_details:
            self._run.entries.append(entry)
        elif entry.activity != "idle":
            self._run.entries.append(entry.public())

    def confirm(self, recorded: int) -> None:
        """Forgets the rows that the coordinator has stored."""
        run = self._run
        if 0 < (count := recorded - run.first_entry) <= len(run.entries):
            del run.entries[:count]
            run.first_entry = recorded
