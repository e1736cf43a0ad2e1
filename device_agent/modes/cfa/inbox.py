"""Models that neighbours have sent. Each is stored before it is confirmed, so its sender may sleep."""

from collections.abc import Sequence
from dataclasses import dataclass

from device_agent.runtime.context import DeviceContext
from lowtide_core.protocol.messages import Request, TaskResult
from lowtide_core.protocol.records import Blob, Malformed
from lowtide_core.runtime.calls import Declined
from lowtide_core.runtime.coroutines import Condition, Coroutine, compute, wait_until

SUBJECT = "model"  # of the call that brings one
_MAX_PER_SENDER = 2


@dataclass(frozen=True)
class PeerModel:
    """A neighbour's model, which lies in the blob store."""

    round: int
    sender: str
    samples: int
    weight: float | None = None  # as in TaskResult

    @property
    def key(self) -> str:
        return f"peer-{self.round}-{self.sender}"


@dataclass
class ConsensusState:
    """What a device in `cfa` must remember across a restart."""

    mixed: int = -1  # the latest round that it has completed
    inbox: tuple[PeerModel, ...] = ()
    journal: tuple[TaskResult, ...] = ()  # of completed rounds that the coordinator may yet ask about


class Inbox:
    """Receives neighbours' models, and holds them until their round is mixed."""

    def __init__(self, context: DeviceContext, state: ConsensusState) -> None:
        self._context, self._state, self._changed = context, state, Condition()
        context.kept_blobs.update(model.key for model in state.inbox)

    def receive(self, sender: str, request: Request, body: Coroutine[Blob]) -> Coroutine[None]:
        context, state = self._context, self._state
        model = PeerModel(request.round, sender, request.step, request.weight)
        fits = request.payload is None or request.payload.size <= context.codec.model_bytes
        in_range = 0 < model.samples <= 10**9 and model.round < context.run.config.rounds
        in_range &= model.weight is None or 0 < model.weight <= model.samples
        if not (request.subject == SUBJECT and fits and in_range):
            raise Declined("that is not a model of this run")
        self.discard(before=max(context.run.round, state.mixed + 1))
        # A sender that has run ahead waits here.
        yield from wait_until(self._changed, lambda: sum(m.sender == sender for m in state.inbox) < _MAX_PER_SENDER)
        if model.round <= state.mixed or model in state.inbox:
            return
        blob = yield from body

        def store() -> None:
            context.codec.unpack_model(blob)
            context.blobs.put(model.key, blob)

        context.kept_blobs.add(model.key)
        try:
            yield from compute(store)
        except Malformed as error:
            context.kept_blobs.discard(model.key)
            context.machine.report_dropped(sender, str(error))
            raise Declined(str(error)) from error

        state.inbox = (*(kept for kept in state.inbox if kept.key != model.key), model)
        context.on_changed()
        self._changed.notify_all()

    def wait_for(self, round: int, senders: Sequence[str], deadline: float) -> Coroutine[list[PeerModel]]:
        """The models that came in time, in the order of `senders`."""

        def arrived() -> list[PeerModel]:
            by_sender = {model.sender: model for model in self._state.inbox if model.round == round}
            return [by_sender[sender] for sender in senders if sender in by_sender]

        self.discard(before=round)
        yield from wait_until(self._changed, lambda: len(arrived()) == len(senders), deadline)
        return arrived()

    def discard(self, before: int) -> None:
        self._context.kept_blobs.difference_update(model.key for model in self._state.inbox if model.round < before)
        self._state.inbox = tuple(model for model in self._state.inbox if model.round >= before)
        self._changed.notify_all()
