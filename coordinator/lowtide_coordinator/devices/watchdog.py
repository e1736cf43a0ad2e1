"""Says whom a live run is waiting for, and notices devices that do not wake or were revoked."""

import textwrap
from collections.abc import Sequence

from lowtide_coordinator.devices.manager import REVOKED, DeviceManager
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.modes.base import ServerContext
from lowtide_coordinator.storage.flags import first_few
from lowtide_core.runtime.coroutines import Coroutine, wait

_EVERY_S = 5.0
_FIRST_NOTICE_S = 30.0  # and again each time that the wait has doubled


def watch(context: ServerContext, manager: DeviceManager, waking_s: float) -> Coroutine[None]:
    """`waking_s` is how long after its lease a device may take to connect."""
    machine, progress = context.machine, context.progress
    round, since, notice_after_s = progress.round, machine.port.now, _FIRST_NOTICE_S
    while True:
        yield from wait(None, machine.port.now + _EVERY_S)
        now = machine.port.now
        if machine.port.online and now > machine.port.reconnected_at + 2 * _EVERY_S:
            for device in filter(lambda device: _is_overdue(device, machine.port.now - waking_s), context.devices):
                device.on_lost("it did not come back when it was due")
                manager.changed(device)
        for device in context.devices if manager.revoked else ():
            if device.name in manager.revoked and device.problem != REVOKED:
                manager.on_revoked(device)
        awaited = [context.devices[index] for index in sorted(manager.awaited())]
        waiting = _describe(awaited, progress.round) if machine.port.online else "the broker, which cannot be used"
        if progress.round != round or not waiting:
            round, since, notice_after_s, waiting = progress.round, now - _EVERY_S * bool(waiting), _FIRST_NOTICE_S, ""
        if waiting != progress.waiting:
            progress.waiting, progress.unsaved = waiting, True
        if now - since >= notice_after_s:
            machine.notify(f"After {now - since:.0f} s, still waiting for {waiting}.")
            notice_after_s *= 2


def _is_overdue(device: DeviceRecord, now: float) -> bool:
    expected = device.participation not in ("joining", "finished") and not (device.awake or device.lost)
    return expected and now > device.due + _EVERY_S


def _describe(devices: Sequence[DeviceRecord], round: int) -> str:
    def state(device: DeviceRecord) -> str:
        trouble = textwrap.shorten(device.trouble, 120, placeholder="...")
        return trouble or ("it has not joined" if device.estimates is None else device.status(round))

    named = (f"{device.name or 'a device not yet enrolled'} ({state(device)})" for device in devices)
    return first_few(named, len(devices))
