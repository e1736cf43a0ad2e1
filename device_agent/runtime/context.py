import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from device_agent.availability.limits import DroppedOut
from device_agent.config.device_config import DeviceConfig
from device_agent.energy.estimates import EstimateSender
from device_agent.energy.estimator import Measured
from device_agent.energy.ledger import DeviceLedger
from device_agent.energy.reconciler import Reconciler
from device_agent.meters.support.window import TOO_SHORT
from device_agent.runtime.backend import BackendChooser, graph_keys
from device_agent.runtime.interruption import Interrupted, cost_so_far
from device_agent.runtime.learner import Learner, LocalState
from device_agent.runtime.state import AgentState, RunState
from lowtide_core.accounting.cost import Cost, WorkSize
from lowtide_core.accounting.ledger import ASSUMED_POWER, CPU_TIME_MODEL, STOPPED, Activity, Entry
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.errors import Refused
from lowtide_core.learning.tensors import join_groups, split_groups
from lowtide_core.learning.traced.requests import ModelUse
from lowtide_core.learning.workloads.base import CollectsData, ResolvedWorkload
from lowtide_core.learning.workloads.interface import Context
from lowtide_core.protocol import topics
from lowtide_core.protocol.arrays import Tensors, pack_arrays, unpack_arrays
from lowtide_core.protocol.messages import PARTITION, Task
from lowtide_core.protocol.records import Blob, Malformed
from lowtide_core.runtime.blob_store import BlobStore
from lowtide_core.runtime.coroutines import Cancelled, Coroutine, compute, wait
from lowtide_core.runtime.machine import Machine

T = TypeVar("T")


RESULT = "result"  # its key in the blob store


class PartialWork(NamedTuple):
    """Work that is only a part of a training, such as one half of a split model."""

    cost: Cost  # as expected
    detail: str  # for its ledger row
    waited_s: Callable[[], float]  # how long it has waited for others


@dataclass(frozen=True)
class UnsizedWork(Generic[T]):
    """Work whose size shows only once it is done, such as a message to a Flower app. A meter reads it every time."""

    detail: str  # for its ledger row
    cost_of: Callable[[T], Cost]  # from its result, in place of a reading


@dataclass(eq=False)
class DeviceContext:
    """What a mode works with on a device: the workload, downloads, state between rounds, and measured work."""

    machine: Machine
    device: DeviceConfig
    state: AgentState
    run: RunState
    ledger: DeviceLedger
    blobs: BlobStore
    learner: Learner
    estimates: EstimateSender
    on_changed: Callable[[], None]  # has the state saved, and tells the coordinator
    check_in: Callable[[], None]  # likewise, and with its ledger rows
    reconciler: Reconciler | None = None
    backend: BackendChooser | None = None
    kept_blobs: set[str] = field(default_factory=set)  # keys that the mode still needs
    cached_model: tuple[int, Blob] | None = None  # by its round
    _warm: bool = False

    @property
    def workload(self) -> ResolvedWorkload:
        return self.learner.workload

    @property
    def codec(self) -> UpdateCodec:
        return self.learner.codec

    @property
    def work_size(self) -> WorkSize:
        """Of one training."""
        return self.estimates.work_size

    @property
    def weight(self) -> float:
        """Of the device's model in an average."""
        return self.run.weight or self.work_size.samples

    def workload_context(self, round: int, state: LocalState | None = None) -> Context:
        return self.workload.context(round, self.run.device_index, None if state is None else state["workload"])

    def make_ready_for(self, use: ModelUse) -> Coroutine[None]:
        """Fetches any further graphs that this needs."""
        if self.backend is not None:
            self.learner = replace(self.learner, workload=(yield from self.backend.extend(self.workload, use)))

    def expected(self, size: WorkSize) -> Cost:
        return self.device.estimator.expected(size, self.state.measured)

    def download(self, task: Task, *, cache: bool = False) -> Coroutine[Blob]:
        """`cache` holds the model until the device sleeps, in case it is asked to train on it next."""
        ref, cached, self.cached_model = task.model, self.cached_model, None
        if ref is None or ref.size > self.codec.max_bytes(self.codec.model_bytes):
            raise Refused("the model has the wrong size")
        if cached is not None and cached[0] == task.round:
            return cached[1]
        model = yield from self.machine.fetcher.fetch(topics.COORDINATOR, ref)
        self.cached_model = (task.round, model) if cache else None
        return model

    def count_base_download(self) -> None:
        """Before its first training. What came as a graph has been counted as it arrived."""
        if (size := self.run.config.base_bytes) and not (self.run.has_base or (self.backend and self.backend.fetches)):
            self.run.has_base = True
            self.ledger.count_download(size)

    def load_state(self, round: int) -> Coroutine[LocalState]:
        """As it was before this round, also when the round is being redone."""
        if not (earlier := [saved for saved in self.run.saved_rounds if saved < round]):
            return split_groups({})
        try:
            return split_groups(unpack_arrays((yield from compute(lambda: self.blobs.get(f"state-{earlier[-1]}")))))
        except (KeyError, Malformed):
            self.run.saved_rounds, self.run.lost_state = (), True
            self.on_changed()
            return split_groups({})

    def save_state(self, round: int, state: LocalState) -> Coroutine[None]:
        """The state from before this round stays too, in case the round has to be redone."""
        run, tensors = self.run, join_groups(state)

        def save() -> None:
            kept = {PARTITION, RESULT, *graph_keys(run, self.blobs), *(f"state-{r}" for r in run.saved_rounds)}
            self.blobs.keep_only(self.kept_blobs | kept)
            if tensors or run.saved_rounds:
                self.blobs.put(f"state-{round}", pack_arrays(tensors), durable=self.device.policy.real_devices)

        if tensors or run.saved_rounds or self.kept_blobs:
            yield from compute(save)
        if tensors or run.saved_rounds:
            run.saved_rounds = (*[earlier for earlier in run.saved_rounds if earlier < round][-1:], round)

    def collect(self, task: Task, model: Callable[[], Tensors], state: LocalState) -> Coroutine[None]:
        """Adds fresh samples to the state, if the workload gathers its own data."""
        if (collector := self.workload.optional(CollectsData)) is not None:
            size, context = collector.collection_size(self.work_size.samples), self.workload_context(task.round, state)
            collecting = compute(lambda: collector.collect(model(), context), seconds=self.expected(size).seconds)
            yield from self.measured(collecting, task, "collection", size)

    def unavailable_reason(self, round: int) -> str:
        """Why it cannot work in that round. Empty if it can."""
        if round < self.estimates.empty_until():
            return "its battery is too low"
        if (windows := self.device.limits.windows) is not None and not windows.window(round):
            return "it is outside its window"
        return self.device.unavailable_reason()

    def drop_out_if_due(self, task: Task, training: Cost, down_bytes: int, up_bytes: int) -> Coroutine[None]:
        """If a simulated device is to lose this training, lets the time until then pass, and raises DroppedOut."""
        if (share := self.device.limits.lost_at(task.round, training.seconds, down_bytes, up_bytes)) is not None:
            yield from compute(lambda: None, seconds=share * training.seconds)
            raise DroppedOut(training, share)

    def run_portable(self, call: Callable[[], T], task: Task, activity: Activity, size: WorkSize) -> Coroutine[T]:
        """Measures a picklable call, which a replay may run in another process."""
        return self.measured(compute(call, seconds=self.expected(size).seconds, portable=True), task, activity, size)

    def run_training(self, call: Callable[[], T], task: Task, weight_of: Callable[[T], float]) -> Coroutine[T]:
        """Runs and measures one training. A custom workload's sample count is taken from its update's weight."""

        def train() -> Coroutine[T]:
            seconds = (cost := self.expected(self.work_size)).seconds
            yield from self.drop_out_if_due(task, cost, self.codec.model_bytes, self.codec.update_bytes)
            result = yield from compute(call, seconds=seconds, portable=True)
            if (own := self.work_size.own) is not None:
                self.run.weight = weight_of(result)
                if (
                    not self.workload.knows_samples
                    and (samples := math.ceil(self.run.weight)) != self.work_size.samples
                ):
                    self.estimates.work_size = own.size(samples)
                    self.estimates.reset()
                    # A replay has let only the time of the earlier size pass.
                    yield from compute(lambda: None, seconds=max(0.0, self.expected(self.work_size).seconds - seconds))
            return result

        return self.measured(train(), task, "training", self.work_size)

    def measured(
        self,
        work: Coroutine[T],
        task: Task,
        activity: Activity,
        size: WorkSize,
        part: PartialWork | None = None,
        *,
        unsized: UnsizedWork[T] | None = None,
    ) -> Coroutine[T]:
        """Runs the work and records it in the ledger as an attempt of its own, also if it fails or comes too late."""
        expected, detail, waited_s = part or (None, unsized.detail if unsized else "", float)
        run, round, port = self.run, task.round, self.machine.port
        whole_run = self.reconciler.measurement(expected or self.expected(size)) if self.reconciler else None
        reading = self.device.estimator.reading(size, None if expected or unsized else self.state.measured, whole_run)
        if not (self._warm and self.workload.is_warm) and (reading is not None or self.device.policy.real_devices):
            yield from compute(self.workload.warm_up)
            self._warm = True

        # Saved before the work begins, so that a crash during it leaves a row of unknown cost.
        if round != run.worked:
            run.worked, run.attempts = round, {}
        attempt = run.attempts.get(activity, 0)
        run.attempts[activity] = attempt + 1
        run.running = Entry(round, activity, attempt=attempt, source="unknown", note=STOPPED)
        self.ledger.record_sleep(before=round)
        run.accounted_until = max(run.accounted_until, round + 1)
        if task.scheduled and activity != "evaluation" and round > run.began_in:
            run.began_in, run.trainings = round, run.trainings + 1
        self.on_changed()

        if reading is not None:
            try:
                yield from reading.start(self.machine)
            except Cancelled:  # it was still waiting for the meter
                run.running = None
                self.ledger.record_work(round, activity, attempt, Cost(0.0, 0.0, "modelled", "", note="it never began"))
                raise
        started, failure = port.now, None
        try:
            result = yield from work
        except Exception as error:
            failure = error

        size = self.work_size if activity == "training" and size.own else size  # it may have learnt its size
        guess = unsized.cost_of(result) if unsized and failure is None else expected or self.expected(size)
        if self.device.limits.keeps_pace:
            with contextlib.suppress(Cancelled):
                yield from wait(None, started + (failure.cost if isinstance(failure, DroppedOut) else guess).seconds)
        # Working time is not idle time. A profile's figure leaves out waiting for others, and a meter's does not.
        run.idle_s -= port.now - started - (waited_s() if reading is None else 0.0)
        cost = guess if reading is None else (yield from reading.stop(self.machine))
        if isinstance(failure, DroppedOut):
            cost = failure.cost
        elif isinstance(failure, Interrupted) and reading is None:
            cost = cost_so_far(cost, port.now - started, "its run ended before it did; it is counted by its time")
        elif failure is not None and reading is None:
            cost = replace(cost, source="modelled", note="it was cut short, and is counted as if whole")
        run.running, recorded = None, cost
        if cost.joules is None and TOO_SHORT in cost.note and self.ledger.power is not None:
            note = f"{ASSUMED_POWER}: {cost.note}" if guess.meter == CPU_TIME_MODEL else cost.note
            recorded = replace(guess, source="modelled", note=note)
        elif cost.joules is None:
            self.machine.notify(f"The energy of that work is unknown. {cost.note}")
        self.ledger.record_work(round, activity, attempt, recorded, detail)
        if failure is not None:
            raise failure
        was_read = reading is not None and cost.joules is not None and not (whole_run and whole_run.stood_in)
        if was_read and expected is None and size == self.work_size:
            if unsized and attempt and (earlier := self.state.measured) and earlier.work_size == size:
                joules, seconds = (
                    (cost.joules or 0.0) + (earlier.cost.joules or 0.0),
                    cost.seconds + earlier.cost.seconds,
                )
                cost = replace(cost, joules=joules, seconds=seconds)  # a round's training may take several messages
            self.state.measured = Measured(size, cost)
            self.estimates.reset()
        return result
