import functools
import math
from collections.abc import Iterator, Mapping
from statistics import fmean, pstdev

import numpy as np

from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.modes._synchronous import Outcome, SynchronousMode
from lowtide_coordinator.modes.base import Round, ServerContext, TaskTraffic, Transfer
from lowtide_coordinator.rounds.dispatcher import TaskSpec, gather, result_key
from lowtide_core.errors import Failed, require
from lowtide_core.grid.clock import parse_duration
from lowtide_core.learning import consensus
from lowtide_core.learning.consensus import SKETCH_VALUES, ConsensusConfig, Neighbours
from lowtide_core.learning.outliers import MeasuredUpdate, Norms
from lowtide_core.learning.scores import TEST, VALIDATION, trains_with_held_out, under_prefix
from lowtide_core.learning.workloads.base import FINAL_LOSS, LOCAL
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.protocol import records
from lowtide_core.protocol.messages import SEND_MODEL, Task, TaskResult
from lowtide_core.runtime.coroutines import Coroutine, compute, nothing


class ConsensusAveraging(SynchronousMode):
    """CFA (Savazzi et al., arXiv 2206.10380): devices mix their neighbours' models into their own, then train.

    There is no parameter server. Devices evaluate their own models, and report the metrics and a sketch.
    """

    has_global_model = False

    def __init__(self, context: ServerContext) -> None:
        super().__init__(context)
        self._config = records.unpack(self.resolved.config.mode_settings, ConsensusConfig)
        self.runs_offline = self._config.runs_offline

    @classmethod
    def settings(cls, resolved: ResolvedExperiment) -> bytes:
        experiment, settings = resolved.experiment, resolved.experiment.consensus
        require(
            not resolved.strategy.probes,
            f"The strategy {experiment.selection.strategy} probes a global model, and cfa has none. Choose another.",
        )
        indices, names = range(experiment.fleet.devices), set(resolved.device_names)
        for end in (end for edge in settings.edges for end in edge):
            known = end in indices if isinstance(end, int) else resolved.policy.real_devices or end in names
            require(known, f"consensus.edges names {end!r}, but the fleet's devices are 0 to {len(indices) - 1}.")
        edges = tuple((str(one), str(other)) for one, other in settings.edges)
        exchange_s = 0.0 if resolved.policy.real_time else resolved.links.longest_s(*cls.task_traffic(resolved))
        patience_s = min(parse_duration(settings.patience) + exchange_s, resolved.deadline_s / 3)
        offline = not experiment.stop.needs_validation and experiment.stop.grams is None  # only we can stop a run early
        topology = settings.topology, settings.neighbours, edges
        keep = experiment.aggregation.keep_outliers
        return records.pack(ConsensusConfig(*topology, patience_s, settings.observe_every, offline, keep))

    @classmethod
    def task_traffic(cls, resolved: ResolvedExperiment) -> TaskTraffic:
        """One device may serve all that train, and hear all that are awake."""
        size = resolved.experiment.selection.per_round * resolved.codec.model_bytes
        return TaskTraffic(2 * size, 2 * size, 8)

    def needed_in(self, device: DeviceRecord, first: int, planned: int) -> int:
        """Its neighbours may want its model in the round after it trained."""
        return min(planned, device.selected_in + 1) if device.selected_in + 1 >= first else planned

    def tasks(self, round: Round) -> Coroutine[dict[int, TaskSpec]]:
        yield from nothing()
        return {index: TaskSpec(task, with_peers=True) for index, task in self._tasks(round).items()}

    def conclude(
        self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]
    ) -> Coroutine[Outcome]:
        left_out = yield from compute(lambda: self.context.model.find_outliers(self._updates(round.number)))
        latest = self._latest().values() if self._config.observes(round.number, self.resolved.config.rounds) else ()
        test, validation, local = (
            [under_prefix(p, dict(r.metrics)) for r in latest] for p in (TEST, VALIDATION, LOCAL)
        )
        held_out = trains_with_held_out(self.resolved.workload.config)
        if any(local) and not any(test):
            test, held_out = local, True
        accuracies = [scores["accuracy"] for scores in test if "accuracy" in scores]
        metrics = {"accuracy_spread": pstdev(accuracies)} if accuracies else {}
        if distances := self._distances():
            metrics["consensus_distance"] = math.sqrt(fmean(distance**2 for distance in distances.values()))

        missed = [index for index, result in results.items() if dict(result.metrics).get("neighbours_missed")]
        names, cause = (
            (self.context.devices[index].name for index in missed[:10]),
            "went ahead without a neighbour's model",
        )
        warnings = {"neighbour-missed": f"{', '.join(names)} {cause}."} if missed else {}
        causes_by_flag = {"neighbour-missed": dict.fromkeys(missed, f"it {cause}")}
        scores = _means(test), _means(validation)
        return Outcome(*scores, metrics, warnings, left_out, causes_by_flag, "devices" if held_out else "test")

    def reported_scores(self, result: TaskResult) -> Metrics:
        return under_prefix(LOCAL, dict(result.metrics)) or under_prefix(TEST, dict(result.metrics))

    def finish(self, last_round: int) -> Coroutine[None]:
        yield from self._fetch_model(last_round)
        yield from super().finish(last_round)

    def _fetch_model(self, last_round: int) -> Coroutine[None]:
        """Fetches the model that is nearest to the consensus, from the devices that trained last if it can."""
        context, codec, distances, latest = (
            self.context,
            self.resolved.codec.uncompressed,
            self._distances(),
            self._latest(),
        )
        task = Task(last_round, SEND_MODEL)
        spec = TaskSpec(task, max_bytes=lambda _: codec.model_bytes, check=lambda _, blob: codec.unpack_model(blob))
        for index in sorted(latest, key=lambda index: (-latest[index].round, distances.get(index, 0.0), index)):
            if context.devices[index].active:
                awake_by = yield from context.dispatcher.assign({index: spec})
                results = yield from gather(context.dispatcher, [index], awake_by + self.resolved.deadline_s)
                if index in results and results[index].payload is not None:
                    blob = yield from compute(functools.partial(context.blobs.get, result_key(last_round, index)))
                    context.model.replace(codec.unpack_model(blob))
                    return
        if latest:
            raise Failed("No device sent its model. Start one again; the same command then resumes the run.")

    def transfers(self, round: Round) -> list[Transfer]:
        """Those between neighbours and, since any round may be the last, the final upload on the costliest link."""
        codec, tasks = self.resolved.codec, self._tasks(round)
        receivers = {index: records.unpack(task.settings, Neighbours).receivers for index, task in tasks.items()}
        costliest = sorted(round.active, key=lambda index: self.context.ledger.link_of(index).upload_joules(1))[-1:]
        final = [Transfer(index, "upload", codec.uncompressed.model_bytes) for index in costliest]
        return [Transfer(index, "peer", codec.model_bytes) for index in tasks for _ in receivers[index]] + final

    def _tasks(self, round: Round) -> dict[int, Task]:
        names, seed = [device.name for device in self.context.devices], self.resolved.experiment.seed
        previous, left_out = sorted(set(round.previous).intersection(round.active)), self.context.model.left_out
        return consensus.tasks(self._config, seed, round.number, round.selected, previous, names, left_out)

    def _latest(self) -> dict[int, TaskResult]:
        """The latest result of each device that has trained, unless that was left out."""
        devices = (device for device in self.context.devices if device.device_index not in self.context.model.left_out)
        return {device.device_index: result for device in devices if (result := device.latest_training)}

    def _updates(self, round: int) -> Iterator[MeasuredUpdate]:
        """As the devices measured them. A round without a quorum counts too: its models are heard all the same."""
        for device in self.context.devices:
            if (result := device.latest_training) and result.round == round:
                metrics = dict(result.metrics)
                norms = Norms(*(metrics.get(name, 0.0) for name in consensus.NORMS))
                yield MeasuredUpdate(device.device_index, result.samples, norms, metrics.get(FINAL_LOSS, 0.0))

    def _distances(self) -> dict[int, float]:
        """How far each model is from their mean, over the length of that mean."""
        sketches = {
            index: values.astype(float)
            for index, result in self._latest().items()
            if len(result.extra) == 4 * SKETCH_VALUES
            and np.isfinite(values := np.frombuffer(result.extra, "<f4")).all()
        }
        if not sketches:
            return {}
        centre = np.mean(list(sketches.values()), axis=0)
        length = float(np.linalg.norm(centre)) or 1.0
        return {index: float(np.linalg.norm(values - centre)) / length for index, values in sketches.items()}


def _means(reported: list[Metrics]) -> Metrics:
    """Plain ones, since each device scores a model of its own."""
    names = dict.fromkeys(name for scores in reported for name in scores)
    return {name: fmean(scores[name] for scores in reported if name in scores) for name in names}


MODE = ConsensusAveraging
