import copy
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import fmean

from lowtide_coordinator.aggregation.global_model import ModelVersion
from lowtide_coordinator.modes._synchronous import Outcome, SynchronousMode
from lowtide_coordinator.modes.base import Round, Transfer
from lowtide_coordinator.rounds.dispatcher import TaskSpec, result_key
from lowtide_core.accounting.cost import Cost
from lowtide_core.learning.algorithms.support import ResolvedAlgorithm
from lowtide_core.learning.workloads.base import LOCAL
from lowtide_core.learning.workloads.interface import Metrics, Update
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.messages import TRAIN, Task, TaskResult
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.coroutines import Coroutine, compute


class DeepSleepAveraging(SynchronousMode):
    """FA-D (Savazzi et al., arXiv 2206.10380): only the selected devices download, train and upload."""

    @classmethod
    def why_not(cls, algorithm: ResolvedAlgorithm) -> str:
        return ""

    def tasks(self, round: Round) -> Coroutine[dict[int, TaskSpec]]:
        model, codec, selected = self.context.model, self.resolved.codec, set(round.selected)
        base, most_bytes = (
            (yield from compute(lambda: model.publish(round.number))),
            codec.most_bytes(codec.update_bytes),
        )

        def spec(index: int) -> TaskSpec:
            task, check = self.task(base, scheduled=index in selected), functools.partial(self.unpack, index, base)
            if self.resolved.algorithm.acts_on_devices:
                task = replace(task, settings=records.pack(model.merged_in(index)))
            return TaskSpec(task, base, lambda _: most_bytes, check)

        return {index: spec(index) for index in self.trainers(round)}

    def task(self, base: ModelVersion, *, scheduled: bool) -> Task:
        return Task(base.round, TRAIN, base.payload.ref, scheduled)

    def unpack(self, device_index: int, base: ModelVersion, result: TaskResult, payload: Blob) -> Update:
        """Raises Malformed."""
        codec = self.resolved.codec
        update = update_of(device_index, result, codec.unpack_update(payload, base.tensors))
        return replace(update, extras=codec.update_extras(payload))

    def conclude(
        self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]
    ) -> Coroutine[Outcome]:
        context = self.context

        def read(index: int, base: ModelVersion) -> Update:
            update = self.unpack(index, base, results[index], context.blobs.get(result_key(round.number, index)))
            return update if self.resolved.algorithm.is_built_in else copy.deepcopy(update)  # which makes it writable

        left_out: dict[int, str] = {}
        if base := next((specs[index].base for index in results), None):
            readers = {index: functools.partial(read, index, base) for index in results}
            left_out = yield from compute(lambda: context.model.aggregate(readers, base))
            context.ledger.record_server(round.number, "averaging", self._averaging_cost())
        test, validation = yield from compute(lambda: context.model.evaluate(round.number))
        if self.resolved.algorithm.personal:
            test = _personal_metrics(filter(None, (device.latest_training for device in context.devices)))
        elif not test and self.resolved.experiment.data.partition == "local":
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


def update_of(device_index: int, result: TaskResult, tensors: Tensors) -> Update:
    return Update(tensors, result.weight or result.samples, result.all_metrics, device=device_index)


def _personal_metrics(results: Iterable[TaskResult]) -> Metrics:
    """The mean over devices, by samples, of each one's latest score for its own model."""
    scores: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for result in results:
        for name, value in result.metrics:
            if name.startswith(LOCAL):
                scores[name.removeprefix(LOCAL)].append((value, result.samples))
    return {name: fmean(*zip(*pairs, strict=True)) for name, pairs in scores.items()}


def _held_out_metrics(results: Iterable[TaskResult]) -> Metrics:
    """With no test set, each device scores the model that it received on examples that it holds out."""
    scores = [(r.samples, r.loss, r.accuracy) for r in results if r.loss is not None and r.accuracy is not None]
    if not scores:
        return {}
    samples, losses, accuracies = zip(*scores, strict=True)
    return {"loss": fmean(losses, samples), "accuracy": fmean(accuracies, samples)}


MODE = DeepSleepAveraging
