from dataclasses import replace

from lowtide_coordinator.aggregation.global_model import checkpoint_key
from lowtide_coordinator.devices.manager import DeviceManager
from lowtide_coordinator.modes.base import Mode, ServerContext
from lowtide_coordinator.rounds.pace import Pace
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_core.runtime import events
from lowtide_core.runtime.coroutines import Coroutine, compute, wait

_REMEMBERED_ACCURACIES = 16


class RoundLoop:
    """Calls the mode's `step` once per round, commits the round, and ends the run."""

    def __init__(self, context: ServerContext, mode: Mode, manager: DeviceManager, pace: Pace) -> None:
        self._context, self._mode, self._manager, self._pace = context, mode, manager, pace
        self._progress, self._port = context.progress, context.machine.port
        self.unsaved: list[RoundRecord] = []

    def run(self) -> Coroutine[None]:
        context, progress = self._context, self._progress
        for device in context.devices:
            device.on_restart(self._port.now)
        if not progress.fleet_joined:
            yield from context.selector.wait_for_fleet()
        while not progress.ended:
            yield from self._run_round()
        if not progress.released and progress.round > 0:
            yield from self._mode.finish(progress.round - 1)
            yield from compute(lambda: context.model.save(progress.round))
        progress.released = progress.unsaved = True
        yield from self._collect_ledgers()
        self._port.emit(events.Stop())

    def _run_round(self) -> Coroutine[None]:
        context, port, following = self._context, self._port, self._progress.round + 1
        yield from wait(None, self._pace.opens_at(self._progress.round))
        opened = port.now
        self._pace.opened(opened)
        if (record := (yield from self._mode.step())) is None:
            return
        yield from compute(lambda: context.model.save(following))
        needed = context.dispatcher.commit()
        self._commit(replace(record, seconds=port.now - opened))
        self._pace.closed(port.now, port.now - max(opened, self._manager.last_arrival))
        needed |= {checkpoint_key(following), *self._mode.kept_blobs(following)}
        yield from compute(lambda: context.blobs.keep_only(needed))

    def _commit(self, record: RoundRecord) -> None:
        progress, experiment = self._progress, self._context.resolved.experiment
        if record.validation_accuracy is not None or record.validation_loss is not None:
            progress.validation = (*progress.validation, record.validation_accuracy or 0.0)[-_REMEMBERED_ACCURACIES:]
        self._context.ledger.record_traffic(record.round)
        self._context.ledger.record_rest(record.round, record.seconds)
        progress.round, progress.previous, progress.selected = record.round + 1, progress.selected or (), None
        progress.ended = experiment.stop.target_reached(record.validation_loss, record.validation_accuracy)
        if progress.round == experiment.rounds:
            progress.ended = progress.ended or "all rounds were completed"
        progress.unsaved = True
        self.unsaved.append(record)

    def _collect_ledgers(self) -> Coroutine[None]:
        """Waits for every device's last ledger rows. A sleeping device reports them when it next connects."""
        context, progress, resolved = self._context, self._progress, self._context.resolved
        context.selector.publish()
        for device in context.devices:
            if device.awake:
                self._manager.instruct(device)
        awaited = {device.device_index: device.due for device in context.devices if device.active}
        wake_by = self._port.now if resolved.config.clock.wall else max([self._port.now, *awaited.values()])
        yield from self._manager.wait_for(awaited, lambda d: d.participation == "finished", wake_by + resolved.grace_s)
        if not progress.finished:
            for device in context.devices:
                if device.estimates is not None and device.participation != "finished":
                    context.ledger.record_missing(device, progress.round, sleep=resolved.config.counts_sleep)
            context.ledger.record_traffic(max(0, progress.round - 1))
        progress.finished = progress.unsaved = True
