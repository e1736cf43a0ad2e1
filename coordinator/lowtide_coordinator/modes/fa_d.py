import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from lowtide_coordinator.aggregation.global_model import ModelVersion
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.modes._synchronous import Outcome, SynchronousMode
from lowtide_coordinator.modes.base import Round, ServerContext, TaskTraffic, Transfer
from lowtide_coordinator.privacy.secure_aggregation import SecureAggregation
from lowtide_coordinator.rounds.dispatcher import TaskSpec, result_key
from lowtide_core.accounting.cost import Cost
from lowtide_core.learning.algorithms.support import ResolvedAlgorithm
from lowtide_core.learning.scores import pooled, scores_in, trains_with_held_out, under_prefix
from lowtide_core.learning.workloads.base import LOCAL
from lowtide_core.learning.workloads.interface import Metrics, Update
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.messages import TRAIN, LastMerge, Task, TaskResult
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.coroutines import Coroutine, compute


class DeepSleepAveraging(SynchronousMode):
    """FA-D (Savazzi et al., arXiv 2206.10380): only the selected devices download, train and upload."""

    over_selects = True
    supports_differential_privacy = supports_secure_aggregation = True

    def __init__(self, context: ServerContext) -> None:
        super().__init__(context)
        self._secure = SecureAggregation(context) if self.resolved.experiment.privacy.secure_aggregation else None

    @classmethod
    def incompatibility_with(cls, algorithm: ResolvedAlgorithm) -> str:
        return ""

    @classmethod
    def task_traffic(cls, resolved: ResolvedExperiment) -> TaskTraffic:
        plain = super().task_traffic(resolved)
        return SecureAggregation.task_traffic(resolved, plain) if resolved.config.privacy.secure_aggregation else plain

    def training_share(self, device_index: int) -> float:
        return 1.0 + (self._secure.share_of_training if self._secure else 0.0)

    def tasks(self, round: Round) -> Coroutine[dict[int, TaskSpec]]:
        if self._secure and not self._secure.open(round):
            return {}
        base, selected = (yield from compute(lambda: self.context.model.publish(round.number))), set(round.selected)
        return {index: self.spec(index, base, scheduled=index in selected) for index in self.trainers(round)}

    def spec(self, device_index: int, base: ModelVersion, *, scheduled: bool) -> TaskSpec:
        task, codec = self.task(base, scheduled=scheduled), self.resolved.codec
        if self.resolved.algorithm.acts_on_devices:
            task = replace(task, settings=records.pack(LastMerge(self.context.model.merged_in(device_index))))
        check = functools.partial(self.unpack, device_index, base)
        spec = TaskSpec(task, base, lambda _: codec.max_bytes(codec.update_bytes), check)
        return self._secure.spec(spec) if self._secure else spec

    def kept_awake(self, round: Round) -> Collection[int]:
        return round.selected if self._secure else ()

    def task(self, base: ModelVersion, *, scheduled: bool) -> Task:
        return Task(base.round, TRAIN, base.payload.ref, scheduled)

    def unpack(self, device_index: int, base: ModelVersion, result: TaskResult, payload: Blob) -> Update:
        """Raises Malformed."""
        codec = self.resolved.codec
        update = update_of(device_index, result, codec.unpack_update(payload, base.tensors))
        return replace(update, extras=codec.update_extras(payload))

    def stored_update(self, device_index: int, spec: TaskSpec, result: TaskResult) -> Update:
        """Reads and decodes it, so call this inside `compute`."""
        assert spec.base is not None
        return self.unpack(
            device_index, spec.base, result, self.context.blobs.get(result_key(result.round, device_index))
        )

    def merge(self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]) -> dict[int, str]:
        """Advances the global model, and returns the outliers. Slow."""
        readers = {
            index: functools.partial(self.stored_update, index, specs[index], results[index]) for index in results
        }
        return self.context.model.aggregate(readers, self.context.model.publish(round.number))

    def conclude(
        self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]
    ) -> Coroutine[Outcome]:
        context = self.context
        if self._secure:
            return (yield from self._conclude_securely(self._secure, round, results))
        left_out: dict[int, str] = {}
        if results and context.privacy.charge(results):
            left_out = yield from compute(lambda: self.merge(round, specs, results))
            context.ledger.record_server(round.number, "averaging", self._averaging_cost())
        outcome = replace((yield from self.evaluate(round.number)), left_out=left_out)
        if self.resolved.algorithm.personal:
            latest = filter(None, (device.latest_training for device in context.devices))
            return replace(outcome, test=self._pooled(latest), scored_on="personal")
        if not outcome.test and context.progress.scored_on != "test":
            test = self._pooled(result for index, result in results.items() if index not in left_out)
            return replace(outcome, test=test, scored_on="devices")
        return outcome

    def _conclude_securely(
        self, secure: SecureAggregation, round: Round, trained: Collection[int]
    ) -> Coroutine[Outcome]:
        context, merged = self.context, (yield from secure.merge(round, trained))
        if merged.devices:
            context.ledger.record_server(round.number, "averaging", self._averaging_cost())
        outcome, causes_by_flag = (yield from self.evaluate(round.number)), {"left-sum": merged.dropped}
        outcome = replace(outcome, warnings=merged.warnings, causes_by_flag=causes_by_flag, merged=merged.devices)
        if (personal := self.resolved.algorithm.personal) or (
            not outcome.test and context.progress.scored_on != "test"
        ):
            return replace(
                outcome, test=self._scores_in(merged.metrics), scored_on="personal" if personal else "devices"
            )
        return outcome

    def reported_scores(self, result: TaskResult) -> Metrics:
        return self._scores_in(result.all_metrics)

    def _scores_in(self, metrics: Metrics) -> Metrics:
        config = self.resolved.workload.config
        if trains_with_held_out(config) and not self.resolved.algorithm.personal:
            return scores_in(metrics, config)
        return under_prefix(LOCAL, metrics)

    def transfers(self, round: Round) -> list[Transfer]:
        codec = self.resolved.codec
        downloads = [Transfer(index, "download", codec.model_bytes) for index in self.trainers(round)]
        if self._secure:
            return downloads + self._secure.transfers(round)
        return downloads + [Transfer(index, "upload", codec.update_bytes) for index in round.selected]

    def server_joules(self, round: Round) -> float:
        return (self._averaging_cost().joules or 0.0) + (self._secure.server_joules(round) if self._secure else 0.0)

    def _pooled(self, results: Iterable[TaskResult]) -> Metrics:
        return pooled((self.reported_scores(result), result.weight or result.samples) for result in results)

    def _averaging_cost(self) -> Cost:
        hidden = self._secure and not self.resolved.workload.spec.samples and self._secure.typical_samples
        return self.resolved.server_round(hidden or self.context.registry.typical_samples())


def update_of(device_index: int, result: TaskResult, tensors: Tensors) -> Update:
    return Update(tensors, result.weight or result.samples, result.all_metrics, device=device_index)


MODE = DeepSleepAveraging
