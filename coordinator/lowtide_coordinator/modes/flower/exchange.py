"""Carries one batch of a ServerApp's messages to their devices, and collects the replies."""

import functools
from collections.abc import Mapping

from lowtide_coordinator.aggregation.global_model import ModelVersion
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.modes.base import ServerContext
from lowtide_coordinator.modes.flower.requests import AppMessage, AppRequest, Delivery
from lowtide_coordinator.rounds.dispatcher import TaskSpec, result_key
from lowtide_coordinator.storage.flags import DROP_OUT
from lowtide_core.errors import Failed
from lowtide_core.flower.host.channel import NO_REPLY, NODE_UNAVAILABLE, RAISED, is_training
from lowtide_core.flower.messages import Instruction, Reply
from lowtide_core.limits import MAX_PAYLOAD_BYTES
from lowtide_core.protocol import records
from lowtide_core.protocol.messages import DROPPED_OUT, EVALUATE, TRAIN, Task, TaskResult
from lowtide_core.protocol.records import Malformed
from lowtide_core.runtime.coroutines import Coroutine, compute
from lowtide_core.runtime.payload import Payload

_INLINE_BYTES = 16 << 10  # of a message's smallest records, which go with its task. The rest is often the same for all


def exchange(context: ServerContext, request: AppRequest) -> Coroutine[tuple[Delivery, ...]]:
    """One for each message, in their order."""
    selected = set(context.progress.selected or ())
    messages = {m.device_index: m for m in request.messages if m.device_index in selected}
    messages = {index: message for index, message in messages.items() if _is_reachable(context.devices[index])}
    specs = yield from compute(lambda: _tasks(request, messages))
    awake_by = yield from context.dispatcher.assign(specs)
    results = yield from _gather(context, messages, awake_by)

    def delivery(message: AppMessage) -> Delivery:
        if (index := message.device_index) not in messages:
            known = 0 <= index < len(context.devices)
            cause = context.devices[index].trouble or "it is not available" if known else "there is no such node"
            return Delivery(Reply(error=(NODE_UNAVAILABLE, cause)), "absent")
        return _delivery(context, message, results.get(index), awake_by)

    return (yield from compute(lambda: tuple(map(delivery, request.messages))))


def _is_reachable(device: DeviceRecord) -> bool:
    return device.active or (device.participation == "late" and device.awake)


def _tasks(request: AppRequest, messages: Mapping[int, AppMessage]) -> dict[int, TaskSpec]:
    @functools.cache
    def payload_of(parts: tuple[int, ...]) -> ModelVersion:
        if len(blob := b"".join(request.blobs[part] for part in parts)) > MAX_PAYLOAD_BYTES:
            raise Failed(f"A message of the app's has {len(blob):,} bytes, and the limit is {MAX_PAYLOAD_BYTES:,}.")
        return ModelVersion(request.round, Payload.of(blob), {})

    def spec(message: AppMessage) -> TaskSpec:
        room, blobs = _INLINE_BYTES, request.blobs
        by_size = sorted(message.parts, key=lambda part: len(blobs[part]))
        inline = {part for part in by_size if (room := room - len(blobs[part])) >= 0}
        large = tuple(part for part in message.parts if part not in inline)
        parts = tuple((blobs[part], 0) if part in inline else (b"", len(blobs[part])) for part in message.parts)
        instruction = Instruction(request.number, message.type, message.group, message.ttl_s, message.limit_s, parts)
        kind, base = TRAIN if is_training(message.type) else EVALUATE, payload_of(large) if large else None
        ref = base.payload.ref if base else None
        task = Task(request.round, f"{kind} {request.number}", ref, settings=records.pack(instruction))
        return TaskSpec(task, base, lambda result: 0 if result.extra else MAX_PAYLOAD_BYTES)

    return {index: spec(message) for index, message in messages.items()}


def _gather(
    context: ServerContext, messages: Mapping[int, AppMessage], awake_by: float
) -> Coroutine[dict[int, TaskResult]]:
    """Unless timing.deadline is set, a device that says it is at work has for as long as the app allows."""
    resolved, port, results = context.resolved, context.machine.port, dict[int, TaskResult]()
    deadline, last = awake_by + resolved.deadline_s, awake_by + _limit_s(context, messages)
    while len(results) < len(messages):
        if arrived := (yield from context.dispatcher.next_result(min(deadline, last))):
            results[arrived[0]] = arrived[1]
            continue
        pending = [context.devices[index] for index in messages.keys() - results.keys()]
        if port.now >= last or resolved.experiment.timing.deadline or not any(d.awake and d.at_work for d in pending):
            break
        deadline = port.now + resolved.deadline_s
    for index in sorted(messages.keys() - results.keys()):
        context.dispatcher.cancel(index)
    return results


def _limit_s(context: ServerContext, messages: Mapping[int, AppMessage]) -> float:
    """Simulated devices wait for one another's cores, or live in virtual time, so each keeps its own limit."""
    limits = [message.limit_s for message in messages.values()]
    return max(limits) if limits and context.resolved.policy.real_devices else float("inf")


def _delivery(context: ServerContext, message: AppMessage, result: TaskResult | None, awake_by: float) -> Delivery:
    if result is None:
        cause = context.devices[message.device_index].lost
        if context.resolved.policy.real_devices and context.machine.port.now >= awake_by + message.limit_s:
            return Delivery(Reply(error=(NO_REPLY, cause or f"it missed the app's {message.limit_s:g} s")), "late")
        cause = cause or f"it missed the deadline of {context.resolved.deadline_s:g} s (timing.deadline)"
        return Delivery(Reply(error=(NODE_UNAVAILABLE, cause)), "late")
    if result.problem:
        error = NODE_UNAVAILABLE if result.unavailable else RAISED, result.problem
        return Delivery(Reply(error=error), DROP_OUT if result.problem == DROPPED_OUT else "dropped", is_logged=True)
    try:
        reply = records.unpack(result.extra or context.blobs.get(result_key(result.round, message.device_index)), Reply)
    except Malformed as error:
        reply = Reply(error=(RAISED, f"its reply was dropped: {error}"))
    return Delivery(reply, "" if reply.error is None else "late" if reply.error[0] == NO_REPLY else "dropped")
