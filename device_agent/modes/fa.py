"""Federated averaging, on a device."""

import functools
from dataclasses import replace

from device_agent.modes._secure_sums import SecureSumClient
from device_agent.modes.base import DeviceMode, TaskOutput
from device_agent.runtime.context import DeviceContext
from device_agent.runtime.learner import LOCAL_MODEL, Learner, LocalState, commit_or_roll_back
from lowtide_core.errors import require
from lowtide_core.learning.tensors import average
from lowtide_core.learning.workloads.interface import Update
from lowtide_core.privacy.randomness import SecretSource
from lowtide_core.privacy.settings import Privacy
from lowtide_core.protocol import records, topics
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.messages import LastMerge, Request, Task
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.coroutines import Coroutine
from lowtide_core.runtime.payload import Payload
from lowtide_core.secure_aggregation.messages import PHASES
from lowtide_core.secure_aggregation.quantisation import Contribution


class AveragingDevice(DeviceMode):
    """Downloads the global model, trains it, and uploads the update if it is selected."""

    supports_secure_aggregation = True

    def __init__(self, context: DeviceContext) -> None:
        super().__init__(context)
        self._sums = SecureSumClient(context) if context.run.config.privacy.secure_aggregation else None

    def perform(self, task: Task) -> Coroutine[TaskOutput]:
        context, learner = self.context, self.context.learner
        model = yield from context.download(task)
        context.count_base_download()
        state = yield from context.load_state(task.round)

        def acting_model() -> Tensors:
            return learner.with_personal(_starting_model(learner.codec.unpack_model(model), state), state)

        yield from context.collect(task, acting_model, state)
        if self._sums is not None:
            return (yield from self._train_for_sum(self._sums, task, model, state))
        call = functools.partial(train, learner, task, context.run.device_index, model, state)
        return (yield from context.run_training(call, task, lambda output: output.weight))

    def probe(self, task: Task) -> Coroutine[TaskOutput]:
        require(self._sums is None, "under secure aggregation, it tells no loss of its own")
        return super().probe(task)

    def pack_state(self) -> bytes:
        return self._sums.pack_state() if self._sums else b""

    def on_rounds_closed(self, before: int) -> None:
        if self._sums is not None:
            self._sums.release(before)

    def answer(self, peer: str, request: Request, body: Coroutine[Blob]) -> Coroutine[Blob]:
        if self._sums is not None and peer == topics.COORDINATOR and request.subject in PHASES:
            return self._sums.answer(request, body)
        return super().answer(peer, request, body)

    def _train_for_sum(
        self, sums: SecureSumClient, task: Task, model: Blob, state: LocalState
    ) -> Coroutine[TaskOutput]:
        """The result has neither the weight nor any metric."""
        context, config = self.context, self.context.run.config
        secrets = SecretSource.of(context.device.policy, config.task_config.seed)
        arguments = context.learner, task, context.run.device_index, model, state, config.privacy, secrets
        call = functools.partial(_train_for_sum, *arguments)
        output, contribution = yield from context.run_training(call, task, lambda both: both[0].weight)
        payload = None if contribution is None else (yield from sums.hold(contribution))
        return replace(output, weight=1, payload=payload)


def _train(learner: Learner, task: Task, index: int, model: Blob, state: LocalState) -> tuple[Update, Tensors]:
    """The update, and the model as it was received."""
    codec = learner.codec
    received = codec.unpack_model(model)
    if learner.algorithm.acts_on_devices:
        commit_or_roll_back(state, records.unpack(task.settings, LastMerge).round, task.round)
    update = learner.train(_starting_model(received, state), codec.model_extras(model), task.round, index, state)
    state[LOCAL_MODEL] = {} if task.scheduled else update.tensors
    return update, received


def train(learner: Learner, task: Task, index: int, model: Blob, state: LocalState) -> TaskOutput:
    (update, received), codec, payload = _train(learner, task, index, model, state), learner.codec, None
    if task.scheduled:
        blob, state["residual"] = codec.pack_update(update.tensors, received, state["residual"], task.round, index)
        payload = Payload.of(codec.with_extras(blob, update.extras))
    return TaskOutput(update.weight, update.metrics, payload, state)


def _train_for_sum(
    learner: Learner, task: Task, index: int, model: Blob, state: LocalState, privacy: Privacy, secrets: SecretSource
) -> tuple[TaskOutput, Contribution | None]:
    (update, received), where = _train(learner, task, index, model, state), learner.workload.context(task.round, index)
    contribution = Contribution.of(update, received, where, privacy, secrets) if task.scheduled else None
    return TaskOutput(update.weight, state=state), contribution


def _starting_model(received: Tensors, state: LocalState) -> Tensors:
    """In `fa`, work that was not uploaded is not thrown away."""
    return average([(state[LOCAL_MODEL], 1), (received, 1)]) if state[LOCAL_MODEL] else received


MODE = AveragingDevice
