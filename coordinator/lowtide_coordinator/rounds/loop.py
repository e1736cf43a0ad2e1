from dataclasses import replace

from lowtide_coordinator.aggregation.global_model import checkpoint_key
from lowtide_coordinator.devices.manager import REVOKED, DeviceManager
from lowtide_coordinator.modes.base import Mode, ServerContext
from lowtide_coordinator.rounds.dispatcher import WAKING_S
from lowtide_coordinator.rounds.scoring import Scorekeeper
from lowtide_coordinator.storage.flags import LONG
from lowtide_coordinator.storage.progress import RoundRecord, SecureSumState
from lowtide_core.errors import Failed
from lowtide_core.runtime import events
from lowtide_core.runtime.coroutines import Coroutine, compute, nothing, wait

_REMEMBERED_ACCURACIES = 16
_NOTE_TIME_S = 5.0
_HURRIED_S = 40.0  # for the last rows. It outlasts any lease through which a real device does not listen


class RoundLoop:
    """Calls the mode's `step` once per round, commits the round, and ends the run."""

    def __init__(self, context: ServerContext, mode: Mode, manager: DeviceManager) -> None:
        self._context, self._mode, self._manager, self._pace = context, mode, manager, context.pace
        self._progress, self._port = context.progress, context.machine.port
        self.unsaved: list[RoundRecord] = []
        self._began: float | None = None  # of the open round

    def run(self) -> Coroutine[None]:
        context, progress = self._context, self._progress
        if not (progress.fleet_joined or progress.aborted):
            yield from context.selector.wait_for_fleet()
        while not progress.ended:
            yield from self._run_round()
            if progress.failure:
                raise Failed(progress.failure)
        if not progress.released and progress.round > 0:
            yield from self._mode.finish(progress.round - 1)
            yield from compute(lambda: context.model.save(progress.round))
        progress.released = progress.unsaved = True
        yield from self._collect_ledgers()
        self._port.emit(events.Stop())

    def _run_round(self) -> Coroutine[None]:
        context, port, following = self._context, self._port, self._progress.round + 1
        yield from wait(None, self._pace.opens_at(self._progress.round))
        opened, began = port.now, port.now - self._progress.open_s  # an interrupted round's time counts too
        self._pace.opened(opened)
        self._began, noting = began, context.machine.scheduler.start(self._keep_time())
        record = yield from self._mode.step()
        noting.cancel()
        if record is None:
            return
        settling = port.now
        yield from self._pace.wait_before_commit(port)
        began += port.now - settling  # a real round would not wait for its stragglers
        yield from compute(lambda: context.model.save(following))
        yield from context.ledger.read_meter(record.round)
        needed = context.dispatcher.commit()
        self._began = None
        self._mode.on_commit()
        self._commit(replace(record, seconds=port.now - began))
        self._pace.closed(port.now, port.now - max(opened, self._manager.last_arrival))
        needed |= {checkpoint_key(following), *self._mode.kept_blobs(following)}
        yield from compute(lambda: context.blobs.keep_only(needed))

    def note_time(self, now: float) -> None:
        if self._began is not None:
            self._progress.open_s, self._progress.unsaved = now - self._began, True

    def _keep_time(self) -> Coroutine[None]:
        while self._context.resolved.policy.real_time and not self._context.resolved.config.clock.wall:
            yield from wait(None, self._port.now + _NOTE_TIME_S)
            self.note_time(self._port.now)

    def _commit(self, record: RoundRecord) -> None:
        progress, experiment = self._progress, self._context.resolved.experiment
        if record.validation_accuracy is not None:
            progress.validation = (*progress.validation, record.validation_accuracy)[-_REMEMBERED_ACCURACIES:]
        self._context.ledger.record_traffic(record.round)
        self._context.ledger.record_idle_and_server_energy(record.round, self._context.ledger.round_s(record.seconds))
        progress.round, progress.previous, progress.selected = record.round + 1, progress.selected or (), None
        progress.ended = Scorekeeper(self._context.resolved, progress).target_reached(record)
        if progress.round == experiment.rounds:
            progress.ended = progress.ended or "all rounds were completed"
        progress.ended = progress.ended or self._mode.ended
        resolved = self._context.resolved
        too_long = [LONG] * (not resolved.policy.real_time and record.seconds > resolved.config.clock.round_s)
        flags = dict.fromkeys((*record.flags, *too_long, *(problem.flag for problem in progress.problems)))
        self.unsaved.append(replace(record, flags=tuple(flags), problems=record.problems + progress.problems))
        progress.secure_sums = SecureSumState()
        progress.open_s, progress.problems, progress.server_attempts, progress.waiting = 0.0, (), {}, ""
        progress.unsaved = True

    def _collect_ledgers(self) -> Coroutine[None]:
        """Waits for every device's last ledger rows. A sleeping device reports them when it next connects."""
        context, progress, resolved = self._context, self._progress, self._context.resolved
        context.selector.publish()
        for device in context.registry.records:
            if device.awake:
                self._manager.instruct(device)
            elif device.name and resolved.policy.real_time:
                self._manager.wake(device)
        awaited, deadline = yield from (self._owing_in_a_hurry() if progress.hurried else self._owing())
        yield from self._manager.wait_for(
            awaited, lambda device: device.participation == "finished" or device.problem == REVOKED, deadline
        )
        if progress.aborted and not progress.finished:
            yield from self._record_open_round()
        if not progress.finished:
            for device in context.registry.records:
                if device.estimates is not None:
                    context.ledger.record_missing(device, progress.round, sleep=resolved.config.counts_sleep)
            context.ledger.record_traffic(max(0, progress.round - 1))
            context.ledger.record_final_idle_energy(max(0, progress.round - 1))
        progress.finished = progress.unsaved = True
        context.selector.publish()

    def _owing(self) -> Coroutine[tuple[list[int], float]]:
        """The devices whose last rows are worth waiting for, and until when."""
        yield from nothing()
        resolved, now, records = self._context.resolved, self._port.now, self._context.registry.records
        owing = [device for device in records if device.active or (device.awake and device.estimates)]
        wake_by = now if resolved.config.clock.wall else max([now, *(device.due for device in owing)])
        return [device.device_index for device in owing], wake_by + resolved.grace_s

    def _owing_in_a_hurry(self) -> Coroutine[tuple[list[int], float]]:
        """This coordinator has only just started, so it first gives the devices a moment to say who is there."""
        devices, began = self._context.registry.records, self._port.now
        yield from self._manager.wait_for((d.device_index for d in devices), lambda d: d.awake, began + WAKING_S)
        owing = (device for device in devices if device.has_config and (device.awake or device.estimates))
        return [device.device_index for device in owing], began + _HURRIED_S

    def _record_open_round(self) -> Coroutine[None]:
        """The server's work and everyone's rest in the round that never commits."""
        progress, clock = self._progress, self._context.resolved.config.clock
        round, seconds = min(progress.round, self._context.resolved.config.rounds - 1), progress.open_s
        if clock.wall:
            seconds = min(max(0.0, self._port.now - self._pace.opens_at(progress.round)), clock.round_s)
        yield from self._context.ledger.read_meter(round)
        self._context.ledger.record_idle_and_server_energy(round, seconds)
