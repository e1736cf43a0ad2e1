"""Split learning, with a cut that each device may move every round."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from lowtide_coordinator.aggregation.global_model import ModelVersion
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.modes._synchronous import Outcome
from lowtide_coordinator.modes.base import Round, ServerContext, TaskTraffic, Transfer
from lowtide_coordinator.modes.fa_d import DeepSleepAveraging, update_of
from lowtide_coordinator.modes.split.config import split_config
from lowtide_coordinator.modes.split.costs import CutCosts
from lowtide_coordinator.modes.split.server import TailServer
from lowtide_coordinator.rounds.dispatcher import TaskSpec
from lowtide_core.accounting.cost import Cost
from lowtide_core.learning.algorithms.support import ResolvedAlgorithm
from lowtide_core.learning.split import protocol
from lowtide_core.learning.split.costs import ServerCost, bytes_down, bytes_up, count_batches
from lowtide_core.learning.split.cut import Cut
from lowtide_core.learning.split.protocol import SplitConfig
from lowtide_core.learning.workloads.interface import Metrics, Update
from lowtide_core.protocol import records
from lowtide_core.protocol.messages import TRAIN, Request, RunConfig, Task, TaskResult
from lowtide_core.protocol.records import Blob, Malformed
from lowtide_core.runtime.coroutines import Coroutine

NO_CUT_COMPLIES = "no-cut-complies"
_OF_THE_CUT = {protocol.CUT, protocol.COMPLIES, protocol.SIGNAL}
_OF_THE_CUT |= {protocol.CARBON_CUT_IDLE_BILLED, protocol.CARBON_CUT_IDLE_FREE}
_SIGNAL_COLUMNS = {"renewable": "production_watts", "demand-response": "reduction"}


class SplitLearning(DeepSleepAveraging):
    """Frohlich et al. (arXiv 2608.14242): a device trains the first blocks, and the server the rest for it.

    The halves are joined and then averaged as in FA-D, which is what the last cut amounts to.
    """

    devices_score = supports_differential_privacy = supports_secure_aggregation = False
    needs = ("activations",)

    def __init__(self, context: ServerContext) -> None:
        super().__init__(context)
        self._config = records.unpack(self.resolved.config.mode_settings, SplitConfig)
        self._costs = CutCosts(self.resolved)
        self._server = TailServer(context, self._config, self._costs)

    @classmethod
    def settings(cls, resolved: ResolvedExperiment) -> bytes:
        return records.pack(split_config(resolved))

    @classmethod
    def incompatibility_with(cls, algorithm: ResolvedAlgorithm) -> str:
        return "a device there has only a part of the model" * bool(algorithm.acts_on_devices or algorithm.personal)

    @classmethod
    def cuts(cls, config: RunConfig) -> list[Cut]:
        return records.unpack(config.mode_settings, SplitConfig).allowed

    @classmethod
    def task_traffic(cls, resolved: ResolvedExperiment) -> TaskTraffic:
        size, cuts = resolved.workload.work_size(resolved.workload.typical_samples), cls.cuts(resolved.config)
        down, up = (max(count(cut, size, resolved.codec) for cut in cuts) for count in (bytes_down, bytes_up))
        return TaskTraffic(down, up, 3 * count_batches(size) + 8)  # a large batch and its reply are fetched

    @classmethod
    def describe(cls, resolved: ResolvedExperiment) -> dict[str, Any]:
        costs = CutCosts(resolved)
        return {"samples": costs.typical_samples, "cuts": [asdict(cost) for cost in costs.typical()]}

    def task(self, base: ModelVersion, *, scheduled: bool) -> Task:
        """It names no model, since a device fetches only the blocks before the cut that it then chooses."""
        return Task(base.round, TRAIN)

    def answer(self, device_index: int, request: Request, body: Coroutine[Blob]) -> Coroutine[Blob]:
        return self._server.answer(device_index, request, body)

    def unpack(self, device_index: int, base: ModelVersion, result: TaskResult, payload: Blob) -> Update:
        cut = self._cut_of(result)
        codec = cut.codec(self.resolved.codec)
        received = codec.unpack_model(self._server.head(base.round, cut))
        head = codec.unpack_update(payload, received)
        # What compression did to the head on its way down is not the device's work.
        names = [tensor.name for tensor in codec.spec.parameters if tensor.name in head]
        head |= {name: head[name] + (base.tensors[name] - received[name]) for name in names}
        return update_of(device_index, result, head | self._server.trained_tail(base.round, device_index, cut))

    def conclude(
        self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]
    ) -> Coroutine[Outcome]:
        outcome = yield from super().conclude(round, specs, results)
        self._server.close_round()
        devices = self.context.devices
        failing = [devices[i].name for i, r in results.items() if not dict(r.metrics).get(protocol.COMPLIES, 1)]
        text = f"no cut complies with the {self._config.policy} policy on {len(failing)} device(s), "
        text += f"which took the cut of least energy: {', '.join(failing[:10])}"
        metrics = self._metrics(round.number, list(results.values()), len(failing)) if results else {}
        return replace(outcome, metrics=metrics, warnings={NO_CUT_COMPLIES: text} if failing else {})

    def reported_scores(self, result: TaskResult) -> Metrics:
        """Half a model cannot be scored on a device's held-out examples, in place of a test set."""
        scores = super().reported_scores(result) if self._cut_of(result).last else {}
        return {name: value for name, value in scores.items() if name not in _OF_THE_CUT}

    def transfers(self, round: Round) -> list[Transfer]:
        codec, transfers = self.resolved.codec, []
        for index in round.selected:
            cut, size = self._costliest_cut(index)[0], self.resolved.workload.work_size(self._samples(index))
            transfers += [Transfer(index, "upload", bytes_up(cut, size, codec))]
            transfers += [Transfer(index, "download", bytes_down(cut, size, codec))]
        return transfers

    def server_joules(self, round: Round) -> float:
        costs = (self._costliest_cut(index)[1] for index in round.selected)
        return sum(cost.joules + cost.idle_joules for cost in costs) + super().server_joules(round)

    def training_share(self, device_index: int) -> float:
        samples = self._samples(device_index)
        whole = self._costs.head_joules(self._config.cuts[-1], samples)
        return self._costs.head_joules(self._costliest_cut(device_index)[0], samples) / whole if whole else 1.0

    def _samples(self, device_index: int) -> int:
        return self.context.devices[device_index].samples or 1

    def _costliest_cut(self, device_index: int) -> tuple[Cut, ServerCost]:
        """That the device may choose. By carbon it chooses none that emits more than the one of least energy."""
        samples, link = self._samples(device_index), self.context.ledger.link_of(device_index)

        def joules(cut: Cut) -> float:
            server, size = self._costs.server(cut, samples, link), self.resolved.workload.work_size(samples)
            codec, pue = self.resolved.codec, self.resolved.config.pue
            traffic = link.whole_joules("upload", bytes_up(cut, size, codec), pue)
            traffic += link.whole_joules("download", bytes_down(cut, size, codec), pue)
            return self._costs.head_joules(cut, samples) + traffic + server.joules + server.idle_joules

        cut = (min if self._config.policy == "carbon" else max)(self._config.allowed, key=joules)
        return cut, self._costs.server(cut, samples, link)

    def _cut_of(self, result: TaskResult) -> Cut:
        if (number := dict(result.metrics).get(protocol.CUT)) is None:
            raise Malformed("it does not say at which cut it trained")
        return self._config.cut(number)

    def _metrics(self, round: int, results: list[TaskResult], not_complying: int) -> Metrics:
        """Means are over the devices that gave the metric."""
        accountant, cuts = self.resolved.accountant, [self._cut_of(result) for result in results]
        counts = Counter(cut.number for cut in cuts)
        metrics = {"cut": fmean(counts.elements()), "not_complying": float(not_complying)}
        metrics |= {f"devices_at_cut_{cut.number}": float(counts[cut.number]) for cut in self._config.allowed}
        signal = _SIGNAL_COLUMNS.get(self._config.policy, "device_grams_per_kwh")
        for name in (protocol.SIGNAL, protocol.CARBON_CUT_IDLE_BILLED, protocol.CARBON_CUT_IDLE_FREE):
            if given := [
                value for result in results for key, value in result.metrics if key == name and abs(value) < 1e15
            ]:
                metrics[signal if name == protocol.SIGNAL else name] = fmean(given)
        if math.isfinite(forecast := accountant.intensity.forecast(round)):
            metrics["server_grams_per_kwh"] = forecast
        waits = (self._costs.idle(cut, result.samples) for cut, result in zip(cuts, results, strict=True))
        one_joule = accountant.price_work(round, "server", Cost(1.0, 0.0, "modelled", ""), self.context.ledger.instant)
        if one_joule.grams is not None:
            metrics["grams_idle_server"] = one_joule.grams * math.fsum(wait.joules or 0.0 for wait in waits)
        return metrics


MODE = SplitLearning
