"""FedBuff (Nguyen et al., arXiv 2106.06639): the server updates the model whenever enough updates have arrived."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from lowtide_coordinator.aggregation.global_model import GlobalModel, ModelVersion, checkpoint_key
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.modes._synchronous import Outcome
from lowtide_coordinator.modes.base import Round, ServerContext
from lowtide_coordinator.modes.fa_d import DeepSleepAveraging
from lowtide_coordinator.modes.fedbuff.state import BufferState
from lowtide_coordinator.modes.fedbuff.timeline import Timeline
from lowtide_coordinator.modes.fedbuff.turns import RecordedTurns, SelectedTurns, Turns, recorded_order
from lowtide_coordinator.rounds.budget import Budget
from lowtide_coordinator.rounds.dispatcher import TaskSpec, gather
from lowtide_coordinator.storage.arrivals import Arrival, TaskOutcome
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_core.errors import Failed, require
from lowtide_core.learning.algorithms.support import ResolvedAlgorithm
from lowtide_core.learning.workloads.interface import Update
from lowtide_core.protocol import records
from lowtide_core.protocol.messages import DROPPED_OUT, TaskResult
from lowtide_core.runtime.coroutines import Coroutine, compute, wait

_PATIENCE_S = 10.0  # for a device that is due to renew its estimates. Everyone else is held up meanwhile


class FedBuff(DeepSleepAveraging):
    """`selection.per_round` devices are at work at any time, each on the model of the round in which it started.

    A round is one update of the model. As a task ends, the next device of the queue starts.
    """

    supports_secure_aggregation = False
    tasks_outlast_rounds = True
    over_selects = False

    def __init__(self, context: ServerContext) -> None:
        super().__init__(context)
        stored, self._settings = context.progress.mode_state, context.resolved.experiment.fedbuff
        self._state = state = records.unpack(stored, BufferState) if stored else BufferState()
        self._timeline = Timeline(context, state)
        self._turns: Turns = (RecordedTurns if self._settings.order else SelectedTurns)(context, state, self._timeline)
        self._specs: dict[int, TaskSpec] = {}  # of the running tasks, and those that ended in the open round
        self._results: dict[int, TaskResult] = {}  # of the latter
        self._left_out: Collection[int] = ()
        self._recovered = False

    @classmethod
    def updates_per_merge(cls, experiment: Experiment) -> int:
        return experiment.fedbuff.buffer_for(experiment.selection.per_round)

    @classmethod
    def settings(cls, resolved: ResolvedExperiment) -> bytes:
        experiment, strategy = resolved.experiment, resolved.strategy
        selection, buffer = experiment.selection, cls.updates_per_merge(experiment)
        require(
            buffer <= selection.per_round,
            f"fedbuff.buffer is {buffer}, but only selection.per_round = {selection.per_round} devices work at once. "
            "Lower the buffer, or raise per_round.",
        )
        require(
            not (strategy.probes or strategy.lookahead(selection, experiment.rounds)),
            f"The strategy {selection.strategy} needs to know who is free in a round, which fedbuff cannot tell. "
            "Choose another, such as ca-fcs.",
        )
        if experiment.fedbuff.order:
            require(not resolved.policy.real_time, "fedbuff.order is for `lowtide replay`: a live run makes its own.")
            recorded_order(resolved)
        return b""

    @classmethod
    def incompatibility_with(cls, algorithm: ResolvedAlgorithm) -> str:
        return "updates there start from different models" * algorithm.acts_on_devices

    def step(self) -> Coroutine[RoundRecord | None]:
        context, progress, turns = self.context, self.context.progress, self._turns
        opened = context.machine.port.now - progress.open_s
        if not self._recovered:
            yield from self._recover()
        if progress.selected is None:
            yield from context.selector.wait_for_estimates(_PATIENCE_S if self.resolved.policy.real_time else math.inf)
            turns.plan()
            progress.ended = turns.ended or Budget(self).refusal(context.selector.round_of(turns.this_round))
            progress.selected, progress.unsaved = None if progress.ended else (), True
            if progress.ended:
                return None
        budgeted = len(progress.selected or ()) + len(turns.this_round)
        base = yield from compute(lambda: context.model.publish(progress.round))
        yield from self._start_tasks(base, budgeted)
        context.pace.expect(base.round + 1, self._timeline.openings(base.round, turns.buffer))
        context.selector.release_others()
        while self._timeline.running and not turns.is_complete:
            yield from self._end_a_task(opened)
            yield from self._start_tasks(base, budgeted)
        return (yield from self._close())

    def spec(self, device_index: int, base: ModelVersion, *, scheduled: bool) -> TaskSpec:
        return replace(super().spec(device_index, base, scheduled=scheduled), durable=True)

    def merge(self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]) -> dict[int, str]:
        latest = self.context.model.publish(round.number)

        def read(index: int) -> Update:
            """Its change, made to the latest model. Buffers are no steps, and are taken as they are."""
            update, base = self.stored_update(index, specs[index], results[index]), specs[index].base
            if base is None or base.round == latest.round:
                return update
            names = (tensor.name for tensor in self.resolved.codec.spec.parameters if tensor.name in update.tensors)
            moved = {name: update.tensors[name] - base.tensors[name] + latest.tensors[name] for name in names}
            return replace(update, tensors=update.tensors | moved)

        shares = {index: self._settings.weight(round.number - result.round) for index, result in results.items()}
        return self.context.model.aggregate(
            {index: functools.partial(read, index) for index in results}, latest, shares
        )

    def conclude(
        self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]
    ) -> Coroutine[Outcome]:
        outcome = yield from super().conclude(round, specs, results)
        self._left_out = outcome.left_out.keys() | (specs.keys() - results.keys())
        ages = [round.number - result.round for index, result in results.items() if index not in outcome.left_out]
        return replace(outcome, metrics=outcome.metrics | ({"staleness": sum(ages) / len(ages)} if ages else {}))

    def needed_in(self, device: DeviceRecord, first: int, planned: int) -> int:
        return self._turns.needed_in(device.device_index, first)

    def kept_blobs(self, next_round: int) -> set[str]:
        return {checkpoint_key(task.round) for task in self._timeline.running.values()}

    def finish(self, last_round: int) -> Coroutine[None]:
        """The tasks that are still running are wasted. If the run is extended, it starts others.

        A replay lets them end, so that what they cost does not depend on whether it has just been resumed.
        """
        dispatcher = self.context.dispatcher
        if self._timeline.is_modelled:
            if not self._recovered:
                yield from self._recover()
            yield from gather(dispatcher, self._specs, math.inf)
            yield from self.context.pace.wait_for_messages(self.context.machine.port)  # for the late ones
        else:
            for index in self._specs:
                dispatcher.cancel(index)
        self.context.progress.mode_state = records.pack(BufferState(turns=self._state.turns))
        yield from super().finish(last_round)

    def _recover(self) -> Coroutine[None]:
        """Assigns again what was open at a restart. Each task's model is made anew from its round's checkpoint."""
        context, self._recovered = self.context, True
        waiting = [arrival for arrival in self._state.ended if arrival.outcome != "late"]
        rounds = {task.device_index: task.round for task in self._timeline.running.values()}
        rounds |= {arrival.device_index: arrival.started_in for arrival in self._state.ended}

        def version(round: int) -> ModelVersion:
            model = (
                context.model if round == context.progress.round else GlobalModel(self.resolved, context.blobs, round)
            )
            return model.publish(round)

        versions = yield from compute(lambda: {round: version(round) for round in set(rounds.values())})
        self._specs = {index: self.spec(index, versions[round], scheduled=True) for index, round in rounds.items()}
        for arrival in waiting:  # its result is stored, unless a power cut has lost that
            self._state.ended.remove(arrival)
            self._timeline.start(arrival.device_index, arrival.started_in)
        self._state.updates = 0
        yield from self._assign(list(self._timeline.running))

    def _start_tasks(self, base: ModelVersion, budgeted: int) -> Coroutine[None]:
        """`budgeted` is how many the round may start before the carbon budget must be checked again."""
        selector, starting = self.context.selector, list[int]()
        for index in () if self._turns.is_complete else self._turns.to_start():
            if len(self.context.progress.selected or ()) < budgeted or not Budget(self).refusal(
                selector.round_of((*starting, index))
            ):
                starting.append(index)
                selector.select_now(index)
                self._timeline.start(index, base.round)
                self._specs[index] = self.spec(index, base, scheduled=True)
        self._save()
        yield from self._assign(starting)

    def _assign(self, indices: list[int]) -> Coroutine[None]:
        awake_by = yield from self.context.dispatcher.assign({index: self._specs[index] for index in indices})
        for index in indices:
            self._timeline.assigned(index, awake_by)

    def _end_a_task(self, opened: float) -> Coroutine[None]:
        dispatcher, timeline, recorded = self.context.dispatcher, self._timeline, self._turns.next_to_end()
        index = timeline.first() if recorded is None else recorded.device_index
        outcome: TaskOutcome = "late" if recorded is None else recorded.outcome
        arrived = None
        if recorded is None and timeline.will_be_late(index):
            yield from wait(None, timeline.deadline(index))
        elif recorded is None or recorded.has_update:
            deadline = timeline.deadline(index) if recorded is None else math.inf
            arrived = yield from dispatcher.next_result(deadline, index if timeline.is_modelled else None)
            outcome = "late" if arrived is None else "dropped" if arrived[1].problem else "merged"
        if recorded is not None and recorded.has_update and arrived is not None and arrived[1].problem:
            name, problem = self.context.devices[index].name, arrived[1].problem
            raise Failed(f"The replay cannot follow fedbuff.order, which has an update from {name}: {problem}")
        if arrived is not None:
            index = arrived[0]
            self._results[index] = arrived[1]
        elif outcome == "dropped":
            self._results[index] = replace(dispatcher.dismiss(index), problem=DROPPED_OUT)
        else:
            dispatcher.cancel(index)
        self._state.updates += outcome == "merged"
        task = timeline.end(index, outcome)
        self._state.ended.append(Arrival(index, task.round, outcome, self.context.machine.port.now - opened))

    def _close(self) -> Coroutine[RoundRecord]:
        context, state, buffer = self.context, self._state, self._turns.buffer
        round = context.selector.round_of(context.progress.selected or ())
        specs = {index: self._specs.pop(index) for index in sorted(arrival.device_index for arrival in state.ended)}
        quorum, estimates = (
            self.resolved.experiment.timing.quorum_of(buffer),
            context.selector.estimates(round, round.selected),
        )
        context.selector.publish()
        record = yield from self.close(round, specs, self._results, estimates, quorum, short=state.updates < buffer)

        def concluded(arrival: Arrival) -> Arrival:
            if arrival.has_update and arrival.device_index in self._left_out:
                return replace(arrival, outcome="left-out")
            return replace(
                arrival, weight=arrival.has_update * self._settings.weight(round.number - arrival.started_in)
            )

        return replace(record, arrivals=tuple(map(concluded, state.ended)))

    def on_commit(self) -> None:
        self._state.ended, self._state.updates, self._results = [], 0, {}
        self._save(always=True)

    def _save(self, *, always: bool = False) -> None:
        """A replay goes on from its last commit, so it needs nothing in between."""
        if always or self.resolved.policy.real_time:
            self._state.running = list(self._timeline.running.values())
            self.context.progress.mode_state, self.context.progress.unsaved = records.pack(self._state), True


MODE = FedBuff
