"""Federated averaging, on a device."""

import functools

from device_agent.modes.base import DeviceMode, TaskOutput
from device_agent.runtime.context import LocalState
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.learning.tensors import average
from lowtide_core.learning.workloads.base import Workload, train_checked
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.messages import Task
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.coroutines import Coroutine
from lowtide_core.runtime.payload import Payload


class AveragingDevice(DeviceMode):
    """Downloads the global model, trains it, and uploads the update if it is selected."""

    def perform(self, task: Task) -> Coroutine[TaskOutput]:
        context = self.context
        model = yield from context.download(task)
        state = yield from context.load_state(task.round)
        yield from context.collect(task, lambda: _starting_model(context.codec.unpack_model(model), state), state)
        call = functools.partial(train, context.workload, context.codec, task, context.run.device_index, model, state)
        return (yield from context.run_portable(call, task, "training", context.work_size))


def train(workload: Workload, codec: UpdateCodec, task: Task, index: int, model: Blob, state: LocalState) -> TaskOutput:
    received, context = codec.unpack_model(model), workload.context(task.round, index, state["workload"])
    update, payload = train_checked(workload, _starting_model(received, state), context), None
    state["own"] = {} if task.scheduled else update.tensors
    if task.scheduled:
        blob, state["residual"] = codec.pack_update(update.tensors, received, state["residual"], task.round, index)
        payload = Payload.of(blob)
    return TaskOutput(round(update.weight), update.metrics, payload, state)


def _starting_model(received: Tensors, state: LocalState) -> Tensors:
    """In `fa`, work that was not uploaded is not thrown away."""
    return average([(state["own"], 1), (received, 1)]) if state["own"] else received


MODE = AveragingDevice
