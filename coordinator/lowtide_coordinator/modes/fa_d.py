import functools
from collections.abc import Iterable, Mapping
from statistics import fmean

from lowtide_coordinator.aggregation.global_model import ModelVersion
from lowtide_coordinator.modes._synchronous import Outcome, SynchronousMode
from lowtide_coordinator.modes.base import Round, Transfer
from lowtide_coordinator.rounds.dispatcher import TaskSpec, result_key
from lowtide_core.accounting.cost import Cost
from lowtide_core.learning.workloads.base import Metrics, Update
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.messages import TRAIN, Task, TaskResult
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.coroutines import Coroutine, compute


class DeepSleepAveraging(SynchronousMode):
    """FA-D (Savazzi et al., arXiv 2206.10380): only the selected devices download, train and upload."""

    def tasks(self, round: Round) -> Coroutine[dict[int, TaskSpec]]:
        base, selected = (yield from compute(lambda: self.context.model.publish(round.number))), set(round.selected)

        def spec(index: int) -> TaskSpec:
            task, check = self.task(base, scheduled=index in selected), functools.partial(self.unpack, index, base)
            return TaskSpec(task, base, lambda _: self.resolved.codec.update_bytes, check)

        return {index: spec(index) for index in self.trainers(round)}

    def task(self, base: ModelVersion, *, scheduled: bool) -> Task:
        return Task(base.round, TRAIN, base.payload.ref, scheduled)

    def unpack(self, device_index: int, base: ModelVersion, result: TaskResult, payload: Blob) -> Tensors:
        """A device's trained model. Raises Malformed."""
        return self.resolved.codec.unpack_update(payload, base.tensors)

    def conclude(
        self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]
    ) -> Coroutine[Outcome]:
        context = self.context

        def read(index: int, base: ModelVersion) -> Update:
            result, payload = results[index], context.blobs.get(result_key(round.number, index))
            return Update(self.unpack(index, base, result, payload), result.samples, dict(result.metrics))

        left_out: dict[int, str] = {}
        if base := next((specs[index].base for index in results), None):
            readers = {index: functools.partial(read, index, base) for index in results}
            left_out = yield from compute(lambda: context.model.aggregate(readers, base))
            context.ledger.record_server(round.number, "averaging", self._averaging_cost())
        test, validation = yield from compute(lambda: context.model.evaluate(round.number))
        if not test and self.resolved.experiment.data.partition == "local":
            test = _held_out_metrics(result for index, result in results.items() if index not in left_out)
        return Outcome(test, validation, left_out=left_out)

    def transfers(self, round: Round) -> list[Transfer]:
        codec = self.resolved.codec
        downloads = [Transfer(index, "download", codec.model_bytes) for index in self.trainers(round)]
        return downloads + [Transfer(index, "upload", codec.update_bytes) for index in round.selected]

    def server_joules(self, round: Round) -> float:
        return self._averaging_cost().joules or 0.0

    def _averaging_cost(self) -> Cost:
        return self.resolved.server_round(self.context.registry.typical_samples())


def _held_out_metrics(results: Iterable[TaskResult]) -> Metrics:
    """With no test set, each device scores the model that it received on examples that it holds out."""
    scores = [(r.samples, r.loss, r.accuracy) for r in results if r.loss is not None and r.accuracy is not None]
    if not scores:
        return {}
    samples, losses, accuracies = zip(*scores, strict=True)
    return {"loss": fmean(losses, samples), "accuracy": fmean(accuracies, samples)}


MODE = DeepSleepAveraging
