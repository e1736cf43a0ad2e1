"""Decides whether a device may sleep, and for how long."""

from collections.abc import Callable
from dataclasses import dataclass

from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.rounds.pace import Pace
from lowtide_coordinator.storage.progress import Progress
from lowtide_core.protocol.messages import Lease, RunConfig


@dataclass(frozen=True)
class LeasePolicy:
    """Grants leases: permissions to sleep until a given round.

    MQTT cannot wake a device, so each lease ends before the first round that may need it.
    """

    config: RunConfig
    progress: Progress
    pace: Pace
    needed_in: Callable[[DeviceRecord, int], int]  # the first round, from the given one on, that may need a device

    def lease_for(self, device: DeviceRecord, now: float) -> Lease | None:
        """For a device that has no task. None if it should stay awake."""
        config, progress, open_round = self.config, self.progress, self.progress.round
        if progress.ended or not (
            config.sleeps and device.has_config and device.active and device.valid_until > open_round
        ):
            return None
        wake_round = self.needed_in(device, max(open_round, progress.assigned_round + 1))
        if device.valid_until < config.rounds:  # it must renew its estimates well before they run out
            margin = 0 if device.estimates and device.estimates.awaits_forecast else config.horizon
            wake_round = min(wake_round, max(device.valid_until - margin, open_round + 1))
        wake_round = min(wake_round, open_round + config.horizon + 1)  # the longest lease
        if wake_round <= open_round and progress.selected is not None:  # it is needed in the round that is under way
            return None
        seconds = self.pace.sleep_s(wake_round, open_round, now)  # none, if that round is too near for a sleep to pay
        return Lease(wake_round, round(seconds, 3)) if seconds else None
