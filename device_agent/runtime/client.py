import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace

from device_agent.bundles.delivery import Delivery
from device_agent.config.device_config import DeviceConfig
from device_agent.energy.estimates import EstimateSender
from device_agent.energy.ledger import DeviceLedger
from device_agent.energy.reconciler import Reconciler
from device_agent.modes.base import MODES
from device_agent.runtime.backend import BackendChooser, graph_keys
from device_agent.runtime.context import DeviceContext
from device_agent.runtime.state import AgentState, RunState, SentEstimates
from device_agent.runtime.task_runner import TaskRunner
from lowtide_core import format_1
from lowtide_core.allocator import release_freed_buffers
from lowtide_core.bundles.parts import replaced_parts
from lowtide_core.data.datasets import DataUnavailable
from lowtide_core.errors import require
from lowtide_core.grid.signal import Uncovered
from lowtide_core.learning.workloads.base import ResolvedWorkload, SendsPartitions
from lowtide_core.limits import MAX_ENTRIES, MAX_TEXT
from lowtide_core.protocol import topics
from lowtide_core.protocol.messages import (
    PARTITION,
    UNAVAILABLE,
    CheckIn,
    Instructions,
    Lease,
    ScheduleTable,
    Task,
    TaskResult,
)
from lowtide_core.runtime.blob_store import BlobNamespace, BlobStore
from lowtide_core.runtime.coroutines import Cancelled, Coroutine, CoroutineHandle, compute, wait
from lowtide_core.runtime.machine import Machine

_SHORTEST_SLEEP_S = 30.0  # while it waits for its own hours
_REPORTED_BYTES = 2_500  # a device that only ever checks in records that traffic once it comes to this much


class RunClient:
    """A device's part in one run: it follows the coordinator's instructions. `send` saves the state and checks in.

    `ledger_id` is one that this device has never used. `sent` is given when a replay carries on from a snapshot.
    """

    def __init__(
        self,
        machine: Machine,
        device: DeviceConfig,
        state: AgentState,
        blobs: BlobStore,
        send: Callable[[bool], None],
        ledger_id: int,
        sent: SentEstimates | None,
    ) -> None:
        assert state.run is not None
        self.run: RunState = state.run
        self._machine, self._device, self._state, self._send = machine, device, state, send
        self._blobs = BlobNamespace(blobs, self.run.namespace)
        self._clock_offset: float | None = None
        self.ledger = DeviceLedger(device, self.run, self._instant)
        self.runner: TaskRunner | None = None  # these two exist once it has joined
        self.estimates: EstimateSender | None = None
        self._problem = ""
        self._backend = BackendChooser(machine, device, self.run, self._blobs)
        self._delivery = Delivery(machine, device, self.run)
        self._alarm: CoroutineHandle | None = None
        self._reconciler: Reconciler | None = None
        if self.ledger.whole_meter is not None and not self.run.finished:
            self._reconciler = Reconciler(machine, device, self.run, self.ledger, self.ledger.whole_meter)
        elif sent is None and not self.run.finished:
            self._record_cut_short()
            self.ledger.record_traffic_and_idle(min(self.run.round, self.run.config.rounds - 1))
        if sent is None:
            self.ledger.seal(ledger_id)
        self._joining = None if self.run.finished else machine.scheduler.start(self._join(sent))

    @property
    def done(self) -> bool:
        """Whether the run has ended, and the coordinator has all of its ledger."""
        return self.run.finished and not (self.run.entries or self.run.sealed)

    @property
    def busy(self) -> bool:
        return self.runner is not None and self.runner.busy

    @property
    def is_joining(self) -> bool:
        return self._joining is not None and not self._joining.done

    @property
    def can_run_offline(self) -> bool:
        return self.runner is not None and self.runner.mode.runs_offline and not self.run.finished

    def run_offline(self, table: ScheduleTable, still_offline: Callable[[], bool]) -> None:
        valid = table.rows and all(0 <= index < len(table.devices) for row in table.rows for index in row)
        if self.runner is not None and self.can_run_offline and table.run == self.run.run and valid:
            self.runner.run_offline(table, still_offline)

    def leave(self) -> None:
        self._stop_work()
        if self._reconciler is not None:
            self._reconciler.cancel()
        self._record_cut_short()
        self.run.tally = None  # what the meter counts from now on is another run's

    def _record_cut_short(self) -> None:
        if self.run.running is not None:
            self.ledger.record(self.run.running)
            self.run.running = None

    def _stop_work(self) -> None:
        for handle in filter(None, (self._joining, self._alarm)):
            handle.cancel()
        if self.runner is not None:
            self.runner.leave()
        self._delivery.close()

    def on_waking(self) -> None:
        if self.estimates is not None:
            self.estimates.renew()

    def check_in(self, incarnation: int, sequence: int, *, quiet: bool) -> CheckIn:
        run, batch, sender = self.run, self.ledger.next_batch, None if quiet else self.estimates
        estimates, running = sender.sent.estimates if sender else None, run.running if self.busy else None
        # Until the coordinator has this device's details, it would add an assumed supply's loss to a meter's rows.
        too_early = self._reconciler is not None and not (self.runner or self._problem or run.finished)
        on_shelf = self.ledger.power is not None and self.ledger.power.on_shelf  # it may learn that at any time
        power = self.ledger.power if on_shelf or estimates else None
        # Its number of samples is its weight. The coordinator knows that anyway where it makes the partitions.
        hides_samples = run.config.privacy.secure_aggregation and not run.config.model_spec.samples
        return CheckIn(
            run.run,
            incarnation,
            sequence,
            run.round,
            run.began_in,
            at_work=(running.round, running.activity, running.attempt) if running else None,
            samples=sender.work_size.samples if sender and estimates and not hides_samples else 0,
            estimates=estimates,
            details=sender.sent.details if sender else None,
            hardware=power.hardware if power else None,
            wake_lock=power.wake_lock if power else False,
            at_wall=power is not None and power.efficiency == 1,
            on_shelf=on_shelf,
            ledger_id=batch.ledger_id,
            first_entry=batch.first_entry,
            entries=() if quiet or too_early else tuple(batch.entries[:MAX_ENTRIES]),
            result=run.result if self.runner else None,
            problem=self._problem,
            closed=run.finished and not self.ledger.backlog,
            trainings=run.trainings if run.finished else 0,
            completed=run.completed if estimates else None,
            lost_state=run.lost_state,
            quiet=quiet,
            software=self._backend.software if estimates or self._problem else None,
            own_code=replaced_parts(run.config, self._device.own) if estimates else (),
        )

    def follow(self, instructions: Instructions, *, answered: bool) -> Lease | None:
        """Returns the sleep that the device may now take. `answered`: the instructions follow its latest check-in."""
        run, ledger, runner = self.run, self.ledger, self.runner
        run.round = min(max(run.round, instructions.round), run.config.rounds)
        if run.config.clock.wall:
            self._clock_offset = instructions.clock_start + instructions.elapsed_s - self._machine.port.now
        batch, backlog = ledger.next_batch, ledger.backlog
        confirmed = batch.first_entry
        ledger.confirm(instructions.ledger_id, instructions.recorded)
        backlog &= batch.first_entry > confirmed  # or asking again at once would get no further
        run.lost_state &= not answered
        if runner is not None:
            runner.mode.on_rounds_closed(instructions.round + bool(instructions.lease or instructions.finished))
        if instructions.finished:
            self.finish(backlog and answered)
            return None
        if runner is None or self.estimates is None:
            return None
        lease = self._assign(runner, instructions.task) or instructions.lease
        news = self.estimates.on_instructions(instructions, answered=answered)
        if news or (answered and (backlog or instructions.again)):
            self._send(False)
            return None
        if lease is None or not answered or runner.busy:
            return None
        run.until, runner.context.cached_model = lease.until, None
        if 2 * (run.round - run.accounted_until) >= run.config.horizon:
            ledger.record_sleep(before=run.round)
        if sum(run.unrecorded_bytes.values()) > _REPORTED_BYTES:
            ledger.record_traffic_and_idle(min(run.round, run.config.rounds - 1))
        return lease

    def _assign(self, runner: TaskRunner, task: Task | None) -> Lease | None:
        """On the wall clock, a task waits for the device's own hours, and a long wait is slept through."""
        now = self._instant()
        if task is None or now is None or runner.busy or self.run.result is not None:
            runner.assign(task)
            return None
        intensity, starts = self.ledger.accountant.intensity, []
        with contextlib.suppress(Uncovered):
            starts = [start for start, end in intensity.window(task.round) if end > now]
        if now >= intensity.clock.interval(task.round)[1] and intensity.own_hours(now, now + 1):
            starts = [now]  # the run is behind its clock, as after a slow start, and catches up
        if not starts:
            self.run.result = TaskResult(*task.key, problem=UNAVAILABLE)
            self._send(False)
        elif (wait_s := starts[0] - now) <= 0:
            runner.assign(task)
        elif wait_s >= _SHORTEST_SLEEP_S and self.run.config.sleeps:
            return Lease(task.round, wait_s)
        elif self._alarm is None or self._alarm.done:
            self._alarm = self._machine.scheduler.start(self._check_in_after(wait_s))
        return None

    def _check_in_after(self, seconds: float) -> Coroutine[None]:
        yield from wait(None, self._machine.port.now + seconds)
        self._send(False)

    def finish(self, more_to_send: bool = False) -> None:
        self._stop_work()
        if self.run.finished or self.busy:
            if more_to_send:
                self._send(False)
        elif self._reconciler is not None:
            self._reconciler.close(then=self._close_ledger)
        else:
            self._close_ledger()

    def _close_ledger(self) -> None:
        self.run.finished = True
        self.ledger.record_sleep(before=self.run.round)
        self.ledger.record_traffic_and_idle(max(0, self.run.round - 1))
        self.ledger.correct_blurred_rows()
        self._machine.notify(f"Run {self.run.run} has finished.")
        self._send(False)

    def _join(self, sent: SentEstimates | None) -> Coroutine[None]:
        machine, device, run = self._machine, self._device, self.run
        try:
            if self._reconciler is not None:
                yield from self._reconciler.ready()
            require(not run.crash, run.crash)
            mode = MODES.load_built_in(run.config.mode)
            secure = run.config.privacy.secure_aggregation
            require(mode.supports_secure_aggregation or not secure, "its mode has no secure aggregation")
            device.check_consent(run.config, mode.needs)
            learner = yield from self._delivery.open_learner(self._backend.traces)  # fetches code only if it must
            workload, samples = yield from self._load_data(learner.workload)
            workload = yield from self._backend.choose(workload, mode.model_use(run.config))
            learner = replace(learner, workload=workload)
            estimates = EstimateSender(device, self._state, run, self.ledger, workload.work_size(samples), sent)
            parts = machine, device, self._state, run, self.ledger, self._blobs
            check_in = functools.partial(self._send, False)
            context = DeviceContext(
                *parts, learner, estimates, lambda: self._send(True), check_in, self._reconciler, self._backend
            )
            runner = TaskRunner(mode(context), check_in)
            yield from runner.recover()
            self.estimates, self.runner = estimates, runner
            if sent is not None:
                return
        except Cancelled:
            return
        except Exception as error:  # the agent stays up for the next run, and the coordinator is told why
            self._problem = (str(error) or repr(error))[:MAX_TEXT]
            self._delivery.close()
            machine.notify(f"Cannot take part in run {run.run}: {self._problem}")
        self._send(False)

    def _load_data(self, workload: ResolvedWorkload) -> Coroutine[tuple[ResolvedWorkload, int]]:
        """The workload on this device's data, which the coordinator sends if need be, and the number of samples."""
        run, blobs = self.run, self._blobs

        def prepare() -> tuple[ResolvedWorkload, int]:
            if run.worked < 0 and not (run.has_partition or run.mode_state or run.result):
                blobs.keep_only(graph_keys(run, blobs))  # what else lies there is from another run
            if run.upgrading:
                format_1.upgrade_blobs(blobs, run.config.model_spec)
                run.upgrading = False
            ready = workload.on_device(run.device_index)
            if run.has_partition and PARTITION in blobs.keys():  # noqa: SIM118
                ready = workload.provide(SendsPartitions).with_partition(blobs.get(PARTITION))
            samples = ready.prepare(run.device_index)
            samples = math.ceil(run.weight) if run.weight and not ready.knows_samples else samples
            if self._device.policy.real_devices:
                release_freed_buffers()  # the rest of the data set
            return ready, samples

        try:
            return (yield from compute(prepare))
        except DataUnavailable as error:
            if run.config.task_config.data.partition == "local":
                raise
            reason = str(error)
        self._machine.notify(f"This device has no usable copy of the data set, so it asks for its partition. {reason}")
        partition = yield from self._machine.calls.call(topics.COORDINATOR, PARTITION, run.round)
        yield from compute(lambda: blobs.put(PARTITION, partition, durable=True))
        run.has_partition = True
        return (yield from compute(prepare))

    def _instant(self) -> float | None:
        return None if self._clock_offset is None else self._clock_offset + self._machine.port.now
