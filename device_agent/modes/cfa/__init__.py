"""Consensus, on a device: send its model, mix in its neighbours', and train."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence

from device_agent.modes.base import DeviceMode, TaskOutput
from device_agent.modes.cfa.inbox import SUBJECT, ConsensusState, Inbox, PeerModel
from device_agent.runtime.context import DeviceContext
from device_agent.runtime.learner import LOCAL_MODEL, LocalState
from lowtide_core.errors import require
from lowtide_core.learning import consensus
from lowtide_core.learning.consensus import ConsensusConfig, Neighbours
from lowtide_core.learning.outliers import Norms
from lowtide_core.learning.scores import TEST, VALIDATION, scores_in, trains_with_held_out, with_prefix
from lowtide_core.learning.tensors import average
from lowtide_core.learning.traced.requests import ModelUse
from lowtide_core.learning.workloads.base import LOCAL, NOT_A_NUMBER, ResolvedWorkload, train_checked
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.messages import SEND_MODEL, Request, RunConfig, ScheduleTable, Task
from lowtide_core.protocol.records import Blob, finite
from lowtide_core.runtime.calls import Declined
from lowtide_core.runtime.coroutines import Condition, Coroutine, compute, wait, wait_until
from lowtide_core.runtime.payload import Payload

_RETRY_S = 1.0
_PREFIXES = (TEST, VALIDATION, LOCAL)


class ConsensusDevice(DeviceMode):
    """Takes each round's step in order and once. Results wait in a journal until the coordinator asks for them.

    Its state holds two models: LOCAL_MODEL, as its last training left it, and "served", which it would put to use.
    """

    def __init__(self, context: DeviceContext) -> None:
        super().__init__(context)
        self._config = records.unpack(context.run.config.mode_settings, ConsensusConfig)
        self._state = records.unpack(context.run.mode_state or records.pack({}), ConsensusState)
        self._inbox, self.runs_offline = Inbox(context, self._state), self._config.runs_offline
        self._stepping, self._stepped = False, Condition()

    def pack_state(self) -> bytes:
        return b"" if self._state == ConsensusState() else records.pack(self._state)

    @classmethod
    def model_use(cls, config: RunConfig) -> ModelUse:
        return ModelUse(trains=True, evaluates=True, initialises=True)

    def perform(self, task: Task) -> Coroutine[TaskOutput]:
        state = self._state
        if task.kind == SEND_MODEL:
            return (yield from self._send_served_model(task.round))
        yield from wait_until(self._stepped, lambda: not self._stepping or state.mixed >= task.round)
        if state.mixed < task.round:
            yield from self._step(task, self._config.patience_s)
        state.journal = tuple(result for result in state.journal if result.round >= task.round)
        if (result := next((result for result in state.journal if result.round == task.round), None)) is None:
            require(not task.scheduled, "it skipped this round while the coordinator was down")
            return TaskOutput(0)
        return TaskOutput(result.weight or result.samples, result.all_metrics, extra=result.extra)

    def run_offline(self, table: ScheduleTable, still_offline: Callable[[], bool]) -> Coroutine[None]:
        context, state, config = self.context, self._state, self.context.run.config

        def active(round: int) -> list[int]:
            return [index for index in table.rows[round % len(table.rows)] if table.devices[index] and round >= 0]

        for round in range(context.run.round, config.rounds):
            yield from wait_until(self._stepped, lambda: not self._stepping)
            if not still_offline():
                return
            seed = config.task_config.seed
            tasks = consensus.tasks(self._config, seed, round, active(round), active(round - 1), table.devices)
            if round > state.mixed and (task := tasks.get(context.run.device_index)):
                if (now := context.ledger.instant()) is not None:
                    yield from wait(None, context.machine.port.now + config.clock.interval(round)[0] - now)
                if round > state.mixed and not self._stepping:
                    # The others may have several rounds to run first.
                    yield from self._step(task, self._config.patience_s * (round - state.mixed), offline=True)
                    context.machine.notify(f"Ran round {round + 1} from the schedule, without the coordinator.")

    def answer(self, peer: str, request: Request, body: Coroutine[Blob]) -> Coroutine[Blob]:
        yield from self._inbox.receive(peer, request, body)
        return b""

    def _initial(self) -> Tensors:
        return self.context.learner.start(self.context.workload.initial(self.context.workload_context(0)))

    def _send_served_model(self, round: int) -> Coroutine[TaskOutput]:
        served, codec = (yield from self.context.load_state(round + 1))["served"], self.context.codec.uncompressed
        payload = yield from compute(lambda: Payload.of(codec.pack_model(served or self._initial(), 0)))
        return TaskOutput(self.context.weight, payload=payload)

    def _step(self, task: Task, patience_s: float, *, offline: bool = False) -> Coroutine[None]:
        context, neighbours = self.context, records.unpack(task.settings, Neighbours)
        self._stepping = True
        try:
            state = yield from context.load_state(task.round)
            # The coordinator filters out outliers. A device does too, if offline or once it has a model of its own.
            checks = (offline or bool(state[LOCAL_MODEL])) and not (neighbours.left_out or self._config.keep_outliers)
            if neighbours.left_out or not state[LOCAL_MODEL]:
                state[LOCAL_MODEL] = yield from compute(self._initial)
            deadline = context.machine.port.now + patience_s
            if neighbours.receivers:
                yield from self._send(state[LOCAL_MODEL], task.round, neighbours.receivers, deadline)
            if task.scheduled:
                output = yield from self._mix_and_train(task, neighbours, state, deadline, checks=checks)
                yield from context.save_state(task.round, state)
                self._state.journal = (*self._state.journal, output.result(task))
            self._state.mixed = task.round
            self._inbox.discard(before=task.round + 1)
            context.ledger.record_traffic_and_idle(task.round)
            context.on_changed()
        finally:
            self._stepping = False
            self._stepped.notify_all()

    def _send(self, own: Tensors, round: int, receivers: Sequence[str], deadline: float) -> Coroutine[None]:
        """To all at once. It ends when each has confirmed, or at the deadline."""
        context, machine, done, waiting = self.context, self.context.machine, Condition(), set(receivers)
        model = yield from compute(lambda: context.codec.pack_model(own, round, context.run.device_index + 1))
        samples = math.ceil(context.weight)
        weight = None if samples == context.weight else context.weight

        def deliver(receiver: str) -> Coroutine[None]:
            while machine.port.now < deadline:
                try:
                    yield from machine.calls.call(
                        receiver, SUBJECT, round, model, step=samples, weight=weight, deadline=deadline
                    )
                    break
                except Declined:  # it may be starting up
                    yield from wait(None, machine.port.now + max(_RETRY_S, self._config.patience_s / 10))
            waiting.remove(receiver)
            done.notify_all()

        deliveries = [machine.scheduler.start(deliver(receiver)) for receiver in sorted(waiting)]
        try:
            yield from wait_until(done, lambda: not waiting)
        finally:
            for delivery in deliveries:
                delivery.cancel()

    def _model_of(self, peer: PeerModel) -> Tensors:
        return self.context.codec.unpack_model(self.context.blobs.get(peer.key))

    def _without_far(self, peers: list[PeerModel], own: Tensors) -> Coroutine[list[PeerModel]]:
        def find() -> list[PeerModel]:
            spec = self.context.workload.spec
            norms = Norms.of_model(own, spec)
            return [peer for peer in peers if Norms.of_model(self._model_of(peer), spec).dwarfs(norms)]

        far = yield from compute(find)
        for peer in far:
            self.context.machine.notify(
                f"The model of {peer.sender} is far larger than this device's, and is left out."
            )
        return [peer for peer in peers if peer not in far]

    def _mix_and_train(
        self, task: Task, neighbours: Neighbours, state: LocalState, deadline: float, *, checks: bool
    ) -> Coroutine[TaskOutput]:
        context, size = self.context, self.context.work_size
        peers = yield from self._inbox.wait_for(task.round, neighbours.senders, deadline)
        if checks and peers:
            peers = yield from self._without_far(peers, state[LOCAL_MODEL])

        def mix() -> Tensors:
            own = [] if neighbours.left_out and peers else [(state[LOCAL_MODEL], context.weight)]
            others = ((self._model_of(peer), peer.weight or peer.samples) for peer in peers)
            return average(itertools.chain(own, others))

        mixed = yield from compute(mix)
        yield from context.collect(task, lambda: mixed, state)
        call = functools.partial(_train, context.workload, mixed, context.workload_context(task.round, state))
        update, state["workload"] = yield from context.run_training(call, task, lambda result: result[0].weight)
        # Local steps pull a model toward the device's own labels. So, as with a server, what is evaluated and
        # given to the user is the model after averaging.
        state[LOCAL_MODEL], state["served"] = update.tensors, mixed if peers else update.tensors

        observed = self._config.observes(task.round, context.run.config.rounds)
        observe = functools.partial(
            _observe, context.workload, state["served"], context.workload_context(task.round, state), observed
        )
        counted, meter = observed and context.device.policy.real_devices, context.ledger.whole_meter
        if read := counted and meter is not None and not meter.shelf:
            observing = context.run_portable(observe, task, "evaluation", size.forward_only(size.samples))
        else:
            observing = compute(observe, portable=True)
        (test, validation, local), sketch = yield from observing
        evaluated = round(sum(scores.pop("samples", 0) for scores in (test, validation, local)))
        if counted and evaluated and not read:
            context.ledger.record_unread_work(task.round, "evaluation", context.expected(size.forward_only(evaluated)))
        if observed and not test and trains_with_held_out(context.workload.config):
            test = update.metrics  # only there are they on held-out examples, not on those it trained on
        metrics = {name: value for name, value in update.metrics.items() if not name.startswith(_PREFIXES)}
        metrics["accuracy"] = test.get("accuracy", math.nan)
        norms = yield from compute(lambda: Norms.of_update(update.tensors, mixed, context.workload.spec))
        metrics |= {name: norm for name, norm in zip(consensus.NORMS, norms, strict=True) if norm}
        for prefix, scores in zip(_PREFIXES, (test, validation, local), strict=True):
            metrics |= with_prefix(prefix, scores_in(scores, context.workload.config))
            metrics |= {NOT_A_NUMBER: 1} if NOT_A_NUMBER in scores or None in map(finite, scores.values()) else {}
        if missed := len(neighbours.senders) - len(peers):
            metrics["neighbours_missed"] = missed
        return TaskOutput(update.weight, metrics, extra=sketch)


def _train(workload: ResolvedWorkload, model: Tensors, context: Context) -> tuple[Update, Tensors]:
    """It returns the state, since it may run in another process."""
    return train_checked(workload, model, context), context.state


def _observe(workload: ResolvedWorkload, model: Tensors, own: Context, evaluate: bool) -> tuple[list[Metrics], bytes]:
    """The scores in the order of their prefixes, and a sketch. The device's state stays as it is."""
    context, sketch = workload.context(own.round), consensus.sketch(model, workload.spec, workload.config.seed)
    if not evaluate:
        return [{}, {}, {}], sketch
    local = workload.evaluate_locally(model, copy.deepcopy(own)) if workload.config.workload.name else {}
    return [workload.evaluate(model, context), workload.validate(model, context), local], sketch


MODE = ConsensusDevice
