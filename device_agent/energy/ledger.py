"""The device's own ledger. The rows' type is in `lowtide_core.accounting.ledger`."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from device_agent.config.device_config import DeviceConfig
from device_agent.energy.blur import Blur
from device_agent.energy.radio import RadioTail
from device_agent.meters.support.window import TOO_SHORT
from device_agent.runtime.state import Batch, RunState
from lowtide_core.accounting.accountant import CarbonAccountant
from lowtide_core.accounting.coefficients import load_coefficients
from lowtide_core.accounting.cost import Cost
from lowtide_core.accounting.ledger import COMPUTING, CONNECTION, TAIL, TRANSFERS, WAKE_LOCK, Activity, Entry
from lowtide_core.accounting.link import Direction
from lowtide_core.limits import MAX_ENTRIES
from lowtide_core.privacy.randomness import SecretSource
from lowtide_core.protocol import topics
from lowtide_core.runtime.port import TrafficKind
from lowtide_profiles.links import load_link

_UNSAVED_BYTES = 4 << 20  # the most traffic of one kind that a kill can keep out of the ledger


class DeviceLedger:
    """Prices a device's work, traffic and sleep on its own grid, and holds each row until the coordinator has it.

    `instant` gives the real time on the wall clock, and None on any other.
    """

    def __init__(self, device: DeviceConfig, run: RunState, instant: Callable[[], float | None]) -> None:
        self._device, self._run, self.instant = device, run, instant
        self.unsaved: list[Entry] = []  # for the device's own ledger file
        self.accountant = CarbonAccountant(device.intensity(run.config), run.config.pue)
        self.blur = None if device.blur == "none" else run.blur or Blur(upward=run.config.has_budget)
        run.blur = self.blur or run.blur  # rows from before its owner turned it off are still to be corrected
        self.table = table = load_coefficients(run.config.coefficients)
        self.link = load_link(device.link, run.config.accounting, table)
        self.power = device.power(run.config, table) if run.config.accounting == "physical" else None
        self.whole_meter = device.estimator.whole_meter if self.power else None
        if self.power is not None and self.whole_meter is not None:
            self.power = replace(self.power, metered=True)
        self.radio: RadioTail | None = None  # under a meter of the whole device
        self.changed = False  # whether the run's state must be saved, although there may be no new row
        self._lock_timer = device.lock_timer if device.times_lock(run.config) and not self.whole_meter else None
        self._record_wake_lock(min(run.round, run.config.rounds - 1))  # what a kill left unrecorded

    def as_recorded(self, cost: Cost) -> Cost:
        return cost.as_recorded(self._run.config.accounting)

    def count_bytes(self, receiver: str, kind: TrafficKind, size: int) -> None:
        self._count("upload" if receiver == topics.COORDINATOR else "peer", kind, size)

    def count_received(self, sender: str, kind: TrafficKind, size: int) -> None:
        if self.link.receiver_pays:
            self._count("download", kind if sender == topics.COORDINATOR else "peer", size)

    def count_download(self, size: int) -> None:
        """Of bytes that did not come through the broker."""
        self._count("download", "payload", size)

    def _count(self, direction: Direction, detail: str, size: int) -> None:
        key = f"{direction} {detail}"
        before = self._run.unrecorded_bytes.get(key, 0)
        self._run.unrecorded_bytes[key] = before + size
        self.changed |= (before + size) // _UNSAVED_BYTES > before // _UNSAVED_BYTES
        if self.radio is not None:
            self.radio.on_packet()

    def unrecorded_joules(self) -> float:
        """Of the traffic that is not yet in a row."""
        sizes, pue = self._run.unrecorded_bytes.items(), self.accountant.pue
        joules = sum(self.link.joules(cast(Direction, key.split()[0]), size, pue) for key, size in sizes)
        return joules + (self.radio.unrecorded_joules if self.radio else 0.0)

    def record_connection(self, *, logs_in: bool = True) -> None:
        """In the round for which it woke. Where tails are counted apart, only a login is left to pay for."""
        round = min(max(self._run.round, self._run.until), self._run.config.rounds - 1)
        self._record_wake_lock(round)
        if (link := self.link).connection_joules:
            if self.radio is not None:
                link = replace(link, connection_joules=self.radio.login_joules * logs_in)
                self.radio.on_packet()
            self.record(self.accountant.connection(round, link, self.instant()))

    def record_unread_work(self, round: int, activity: Activity, cost: Cost) -> None:
        """Work that no meter was read for, though one of the whole device has counted it."""
        if self._run.tally is not None:
            self._run.tally.work_joules += self.as_recorded(cost).joules or 0.0
        self.record_work(round, activity, 0, cost)

    def record_work(self, round: int, activity: Activity, attempt: int, cost: Cost, detail: str = "") -> None:
        if activity == "training" and cost.seconds and not self._run.config.sleeps:
            self.record_connection(logs_in=False)  # it stays connected, yet its radio has to wake to send the result
        if self.power is not None and cost.scope == "wall":  # a companion tells its scope only with a reading
            self.power = self.power.with_efficiency(1.0)
        cost = self.as_recorded(cost)
        entry = self.accountant.price_work(round, activity, cost, self.instant(), attempt=attempt, detail=detail)
        if (tally := self._run.tally) is not None and tally.pool is not None and cost.note.startswith(TOO_SHORT):
            tally.held.append(entry)
            self.changed = True
        else:
            self.record(entry)

    def record_traffic_and_idle(self, round: int) -> None:
        run, estimator, now = self._run, self._device.estimator, self.instant()
        for key, size in run.unrecorded_bytes.items():
            direction, detail = key.split()
            self.record(self.accountant.traffic(round, cast(Direction, direction), detail, size, self.link, now))
        if self.radio is not None and (joules := self.radio.take_joules()):
            self.record_work(round, "wake", 0, Cost(joules, 0.0, "modelled", self.link.name), TAIL)
        if self.power is None:
            if run.idle_s > 0 and (watts := estimator.idle_watts) is not None:
                self.record_work(round, "idle", 0, Cost(watts * run.idle_s, run.idle_s, "modelled", estimator.name))
        elif self._lock_timer is not None:
            self._record_wake_lock(round)
        elif run.idle_s > 0 and self.power.awake_watts and not (self.power.wake_lock or self.power.metered):
            # It would have suspended. A meter of the whole device has this in its idle power.
            cost = Cost(self.power.awake_watts * run.idle_s, run.idle_s, "modelled", self.power.hardware)
            self.record_work(round, "wake", 0, cost, "waiting")
        run.unrecorded_bytes, run.idle_s = {}, min(run.idle_s, 0.0)  # below 0 if a row was made during some work

    def record_sleep(self, before: int) -> None:
        """Every round before this one in which the device did no work counts as asleep (Savazzi et al.)."""
        run = self._run
        if before > run.accounted_until:
            if run.config.counts_sleep:
                watts = self._device.estimator.sleep_watts
                self.record(self.accountant.sleep(run.accounted_until, before - run.accounted_until, watts))
            run.accounted_until = before

    def record_throughout(self, entry: Entry, seconds: float) -> None:
        self.record(self.accountant.price_continuous(entry, seconds, self.instant()))

    def _record_wake_lock(self, round: int) -> None:
        if self._lock_timer is not None and self.power is not None:
            seconds = self._lock_timer.take_s(self._run.run, finished=self._run.finished)
            if seconds and self.power.awake_watts:
                self.record(self.accountant.wake_lock(round, self.power, seconds, self.instant()))

    def record(self, entry: Entry) -> None:
        if self._run.tally is not None and (entry.activity in TRANSFERS or entry.detail in (CONNECTION, TAIL)):
            self._run.tally.traffic_joules += entry.joules or 0.0
        if self._device.limits.battery is not None:
            self._device.limits.battery.draw(self._run, entry)
        self.unsaved.append(entry)
        if self._device.shares_details:
            self._run.entries.append(entry)
        elif self.blur is not None and entry.activity in COMPUTING:
            self._run.entries.append(self.blur.row(entry))
        elif (
            entry.activity in (*COMPUTING, *TRANSFERS)
            or entry.detail in (CONNECTION, WAKE_LOCK)
            or (entry.activity == "sleep" and self.power is None)
        ):
            self._run.entries.append(entry.without_details())

    def correct_blurred_rows(self) -> None:
        """As the run ends. The device's own ledger has had the true rows all along."""
        run, device = self._run, self._device
        if run.blur is not None:
            secrets = SecretSource.of(device.policy, run.config.task_config.seed) if device.blur == "all" else None
            run.entries += run.blur.corrections(secrets, run.device_index, run.round)

    def seal(self, next_id: int) -> None:
        """Closes the current batch of rows, so that a state restored from a backup cannot reuse their numbers."""
        run = self._run
        if run.entries:
            run.sealed.append(Batch(run.ledger_id, run.first_entry, run.entries))
        run.ledger_id, run.first_entry, run.entries, self.changed = next_id, 0, [], True

    @property
    def next_batch(self) -> Batch | RunState:
        return self._run.sealed[0] if self._run.sealed else self._run

    @property
    def backlog(self) -> bool:
        """Whether one check-in cannot carry all that is unconfirmed."""
        return bool(self._run.sealed) or len(self._run.entries) > MAX_ENTRIES

    def confirm(self, ledger_id: int, recorded: int) -> None:
        """Forgets the rows that the coordinator has stored."""
        batch = self.next_batch
        if ledger_id == batch.ledger_id and (count := min(recorded - batch.first_entry, len(batch.entries))) > 0:
            del batch.entries[:count]
            batch.first_entry += count
            if self._run.sealed and not batch.entries:
                del self._run.sealed[0]
