from dataclasses import dataclass

from lowtide_coordinator.modes.base import ServerContext
from lowtide_coordinator.modes.split.costs import CutCosts
from lowtide_core.learning.split import protocol
from lowtide_core.learning.split.costs import count_batches
from lowtide_core.learning.split.cut import Cut, ServerHalf, Splittable
from lowtide_core.learning.split.protocol import ServerCosts, SplitConfig, SplitRequest
from lowtide_core.learning.tensors import is_finite
from lowtide_core.learning.workloads.base import DIVERGED
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors, pack_arrays, unpack_arrays
from lowtide_core.protocol.messages import Request
from lowtide_core.protocol.records import Blob, Malformed, finite
from lowtide_core.runtime.calls import Declined
from lowtide_core.runtime.coroutines import Cancelled, Coroutine, compute


@dataclass
class _Attempt:
    round: int
    cut: Cut
    samples: int
    tail: ServerHalf
    batches: int  # at most
    batch_s: float
    step: int = 0


class TailServer:
    """The server's halves: one for each device that is training, served batch by batch."""

    def __init__(self, context: ServerContext, config: SplitConfig, costs: CutCosts) -> None:
        self._context, self._resolved, self._config, self._costs = context, context.resolved, config, costs
        self._attempts: dict[int, _Attempt] = {}
        self._heads: dict[tuple[int, int], Blob] = {}  # by round and cut

    def answer(self, device_index: int, request: Request, body: Coroutine[Blob]) -> Coroutine[Blob]:
        try:
            if request.subject in (protocol.BATCH, protocol.FINISH):
                return (yield from self._continue(device_index, request, body))
            if request.subject not in (protocol.COSTS, protocol.HEAD) or request.payload is not None:
                raise Malformed(f"it does not serve '{request.subject}'")
            asked = records.unpack((yield from body), SplitRequest)
            if request.subject == protocol.COSTS:
                return self._server_costs(device_index, request.round, asked.samples)
            return (yield from self._begin(device_index, request.round, self._config.cut(asked.cut), asked.samples))
        except (Cancelled, Declined):
            raise
        except Exception as error:  # a user's model can raise anything, and one device must not end the run
            self._attempts.pop(device_index, None)
            raise Declined(f"{protocol.FINAL}{error}") from error

    def head(self, round: int, cut: Cut) -> Blob:
        """Slow."""
        version = self._context.model.publish(round)
        if cut.last:
            return version.payload.blob
        if (round, cut.number) not in self._heads:
            self._heads[round, cut.number] = cut.codec(self._resolved.codec).pack_model(version.tensors, round)
        return self._heads[round, cut.number]

    def trained_tail(self, round: int, device_index: int, cut: Cut) -> Tensors:
        """Slow. Raises Malformed."""
        try:
            return {} if cut.last else unpack_arrays(self._context.blobs.get(_tail_key(round, device_index, cut)))
        except KeyError:
            raise Malformed(f"the server has trained no half for it at cut {cut.number}") from None

    def close_round(self) -> None:
        self._attempts, self._heads = {}, {}

    def _server_costs(self, device_index: int, round: int, samples: int) -> bytes:
        link = self._context.ledger.link_of(device_index)
        costs = tuple(self._costs.server(cut, samples, link) for cut in self._config.cuts)
        return records.pack(ServerCosts(costs, finite(self._resolved.accountant.intensity.forecast(round))))

    def _begin(self, device_index: int, round: int, cut: Cut, samples: int) -> Coroutine[Blob]:
        """The attempt is recorded whole and at once, so that it is in the ledger whoever crashes during it."""
        workload, ledger, name = self._resolved.workload, self._context.ledger, self._context.devices[device_index].name

        def open_tail() -> ServerHalf:
            tail = cut.divide(self._context.model.publish(round).tensors, workload.spec)[1]
            return workload.provide(Splittable).open_tail(cut, tail, workload.context(round, device_index))

        self._attempts.pop(device_index, None)
        if not cut.last:
            cost, batches = self._costs.tail(cut, samples), count_batches(workload.work_size(samples))
            tail = yield from compute(open_tail)
            self._attempts[device_index] = _Attempt(round, cut, samples, tail, batches, cost.seconds / batches)
            ledger.record_server(round, f"cut {cut.number}", cost, name)
        if self._config.bill_idle_server:
            ledger.record_server(round, "idle", self._costs.idle(cut, samples), name)
        return (yield from compute(lambda: self.head(round, cut)))

    def _continue(self, device_index: int, request: Request, body: Coroutine[Blob]) -> Coroutine[Blob]:
        attempt = self._attempts.get(device_index)
        if attempt is None or (attempt.round, attempt.step + 1) != (request.round, request.step):
            raise Declined("the server has lost its half, so the training must start again")
        attempt.step += 1
        if request.subject == protocol.FINISH:
            del self._attempts[device_index]
            return (yield from compute(lambda: self._store(device_index, attempt)))
        if attempt.step > attempt.batches:
            raise Malformed(f"{attempt.samples} samples make no more than {attempt.batches} batches")
        if request.payload is not None:
            self._samples_in(attempt.cut, request.payload.size)  # before any of it is fetched
        batch = yield from body
        samples = self._samples_in(attempt.cut, len(batch))
        return (yield from compute(lambda: attempt.tail.step(batch, samples), seconds=attempt.batch_s))

    def _samples_in(self, cut: Cut, size: int) -> int:
        samples, rest = divmod(size - cut.generator_bytes, cut.sample_bytes)
        if rest or not 1 <= samples <= self._resolved.experiment.training.batch_size + 1:
            raise Malformed(f"{size} bytes are not a batch at cut {cut.number}")
        return samples

    def _store(self, device_index: int, attempt: _Attempt) -> bytes:
        """Before the device is answered, so that a head is never reported without its tail on the disk."""
        tensors = attempt.tail.tensors()
        if attempt.step == 1:
            raise Malformed("it was sent no batch")
        if not is_finite(tensors):
            raise Malformed(DIVERGED)
        self._context.blobs.put(_tail_key(attempt.round, device_index, attempt.cut), pack_arrays(tensors), durable=True)
        return protocol.pack_metrics(attempt.tail.metrics(attempt.samples))


def _tail_key(round: int, device_index: int, cut: Cut) -> str:
    return f"server-half-{round}-{device_index}-{cut.number}"
