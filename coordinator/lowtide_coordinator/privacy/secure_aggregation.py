"""A round under secure aggregation: the way from the trainings to the model."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from lowtide_coordinator.aggregation.global_model import ModelVersion
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.modes.base import Round, ServerContext, TaskTraffic, Transfer
from lowtide_coordinator.privacy.secure_sum import NoSum, SecureSums
from lowtide_coordinator.rounds.dispatcher import TaskSpec, result_key
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.limits import CHUNK_BYTES
from lowtide_core.protocol import records
from lowtide_core.protocol.records import Malformed
from lowtide_core.runtime.coroutines import Coroutine, compute
from lowtide_core.secure_aggregation import cost
from lowtide_core.secure_aggregation.graph import degree_for
from lowtide_core.secure_aggregation.messages import PHASES
from lowtide_core.secure_aggregation.quantisation import Contribution, Layout, Plan, is_rounded_away, noisy_range
from lowtide_core.secure_aggregation.vector import Vector

_SUM = "secure-sum"  # its key in the blob store
_MAX_LEFT_OUT = 10  # rounds running. Whether the devices are faulty or their updates have grown, nothing is learnt
_CONTROL_BYTES, _NEIGHBOUR_BYTES = 2_000, 320  # at most, for both sums, to or from one device


@dataclass(frozen=True)
class Merged:
    """What came of a round's sums."""

    devices: Collection[int] = ()  # whose updates reached the model
    metrics: Metrics = field(default_factory=dict)  # their means
    warnings: dict[str, str] = field(default_factory=dict)  # by flag
    dropped: dict[int, str] = field(default_factory=dict)  # the devices that left the sum, and why


class SecureAggregation:
    """Stands in for fetching and merging single updates. A training's result then holds only names and shapes."""

    def __init__(self, context: ServerContext) -> None:
        self._context, self._resolved, self._spec = context, context.resolved, context.resolved.codec.spec
        self._privacy = context.resolved.config.privacy
        self.typical_samples = context.resolved.workload.typical_samples  # by the latest sum's weight

    def open(self, round: Round) -> bool:
        """Before the tasks are assigned. False if the round is too small for a sum, and so needs no training."""
        state = self._context.progress.secure_sums
        if not (self._resolved.policy.real_devices or state.ended):
            # Simulated devices store no update in the run's folder. If it has been resumed, they train again.
            state.ranges = None
            for index in round.selected:
                self._context.devices[index].discard_result()
        return len(round.selected) >= self._fewest(round)

    def spec(self, plain: TaskSpec) -> TaskSpec:
        def check(_: object, payload: records.Blob) -> None:
            size = Plan(records.unpack(payload, Layout), b"").shape(self._spec).nbytes
            if size > self._resolved.codec.max_bytes(_masked_bytes(self._resolved) + CHUNK_BYTES):
                raise Malformed("its extras are too large")

        durable = self._resolved.policy.real_devices  # or after a power cut, a device could be asked to train twice
        return replace(plain, max_bytes=lambda _: CHUNK_BYTES, check=check, durable=durable)

    @staticmethod
    def task_traffic(resolved: ResolvedExperiment, plain: TaskTraffic) -> TaskTraffic:
        control = _CONTROL_BYTES + _NEIGHBOUR_BYTES * _most_neighbours(resolved)
        down_bytes, _, round_trips = plain
        return TaskTraffic(down_bytes + control, _masked_bytes(resolved) + control, round_trips + 2 * len(PHASES) + 2)

    def transfers(self, round: Round) -> list[Transfer]:
        """All but the model's download."""
        down, up, _ = self.task_traffic(self._resolved, TaskTraffic(0, 0))
        return [
            each
            for i in round.selected
            for each in (Transfer(i, "download", int(down)), Transfer(i, "upload", int(up)))
        ]

    def server_joules(self, round: Round) -> float:
        seconds = sum(cost.server_seconds(len(round.selected), 0, size) for size in (0, _masked_bytes(self._resolved)))
        return self._resolved.server_cpu(seconds).joules or 0.0

    @functools.cached_property
    def share_of_training(self) -> float:
        """A device's work for both sums, over that of the quickest typical training."""
        resolved, neighbours, size = self._resolved, _most_neighbours(self._resolved), _masked_bytes(self._resolved)
        seconds = sum(cost.device_seconds(phase, neighbours, each) for phase in PHASES for each in (0, size))
        work = resolved.workload.work_size(resolved.workload.typical_samples)
        training_s = min(profile.cost(work).seconds for profile in resolved.profiles)
        return (seconds + cost.privacy_seconds(self._privacy, size // 4)) / training_s

    def merge(self, round: Round, trained: Collection[int]) -> Coroutine[Merged]:
        """Sums the updates of the devices that have trained, lets them sleep, and advances the model."""
        context, state = self._context, self._context.progress.secure_sums
        base = yield from compute(lambda: context.model.publish(round.number))
        total = (yield from compute(self._stored_total)) if state.ended else None
        if trained and not state.ended:
            context.selector.release_others(but=trained)
            sums = SecureSums(context, round.number, self._fewest(round))
            try:
                total = yield from self._sum(sums, base, trained)
            except NoSum as error:
                state.failure = str(error)
            left = sums.dropped.items()
            state.dropped = tuple(each for each in sorted(left) if total is None or each[0] not in state.summed)
            state.ended = context.progress.unsaved = True
        context.selector.release_others()

        dropped = {index: f"it left the secure sum: {cause}" for index, cause in state.dropped}
        warnings = {"left-sum": f"{len(dropped)} device(s) trained, and then left the secure sum."} if dropped else {}
        if total is None:
            if trained or 0 < len(round.selected) < self._fewest(round):
                why = state.failure or f"it needs {self._fewest(round)} devices (privacy.min_devices)"
                warnings["no-quorum"] = f"there is no secure sum, and the model stays as it was: {why}."
            return Merged(warnings=warnings, dropped=dropped)
        if total.changes and not self._privacy.noise:
            self.typical_samples = max(1, int(total.weight / len(state.summed)))
        fault, progress = (yield from compute(lambda: self._apply(total, base, state.summed))), context.progress
        progress.sums_left_out = progress.sums_left_out + 1 if fault else 0
        if progress.sums_left_out >= _MAX_LEFT_OUT:
            progress.failure = f"The last {progress.sums_left_out} secure sums were all left out: {fault}"
        if fault:
            return Merged(warnings=warnings | {"outlier": f"the secure sum was left out: {fault}"}, dropped=dropped)
        return Merged(state.summed, total.pooled_metrics(), warnings, dropped)

    def _sum(self, sums: SecureSums, base: ModelVersion, trained: Collection[int]) -> Coroutine[Contribution]:
        context, state = self._context, self._context.progress.secure_sums
        keys = {index: result_key(base.round, index) for index in trained}
        layouts = yield from compute(lambda: {i: records.unpack(context.blobs.get(k), Layout) for i, k in keys.items()})
        plan, cohort = _common_plan(layouts)
        sums.dropped |= dict.fromkeys(layouts.keys() - set(cohort), "its extras differ from the other devices'")
        try:
            if self._privacy.noise:  # its bound is public, and a sum of ranges would have no noise to cover it
                state.ranges = [noisy_range(self._privacy, len(context.devices))] * len(plan.tensors(self._spec))
            elif state.ranges is None:
                total = yield from sums.sum(cohort, plan, state.ranged, lambda _: True)
                state.ranges, context.progress.unsaved = total.vector.figures(), True
            plan = plan.within(state.ranges)
            total = yield from sums.sum(state.ranged or cohort, plan, state.summed, context.privacy.charge)
            if len(total.devices) < len(state.ranged) and any(state.ranges) and is_rounded_away(total.vector):
                raise NoSum("a device gave ranges far beyond the others' updates, and then left")
            return (yield from compute(lambda: self._store_total(total.vector, plan, base)))
        except Malformed as error:
            raise NoSum(f"a device is faulty, since {error}") from error

    def _store_total(self, vector: Vector, plan: Plan, base: ModelVersion) -> Contribution:
        """Once its devices sleep, a sum cannot be made again."""
        devices = len(self._context.progress.secure_sums.summed)
        total = Contribution.mean_of(vector, devices, plan, self._spec, base.round, has_values=bool(base.tensors))
        self._context.blobs.put(_SUM, total.pack(), durable=self._resolved.policy.real_time)
        return total

    def _stored_total(self) -> Contribution | None:
        with contextlib.suppress(KeyError, Malformed):
            if (total := Contribution.unpack(self._context.blobs.get(_SUM))).round == self._context.progress.round:
                return total
        return None

    def _apply(self, mean: Contribution, base: ModelVersion, devices: Collection[int]) -> str:
        if not self._privacy.noise:
            return self._context.model.aggregate_mean(mean.as_update(base.tensors), base, devices)
        self._context.model.apply_noisy_sum(mean.total_change(base.tensors), base, devices)
        return ""

    def _fewest(self, round: Round) -> int:
        experiment = self._resolved.experiment
        quorum = experiment.timing.quorum_of(min(len(round.selected), experiment.selection.per_round))
        return max(self._privacy.min_devices or 0, quorum)


def _masked_bytes(resolved: ResolvedExperiment) -> int:
    return Plan(Layout(), b"").shape(resolved.codec.spec).nbytes + sum(resolved.codec.extras_bytes[1:])


def _most_neighbours(resolved: ResolvedExperiment) -> int:
    return degree_for(resolved.experiment.selection.per_round)


def _common_plan(layouts: Mapping[int, Layout]) -> tuple[Plan, list[int]]:
    """For the devices with the usual extras. A metric that only some have is left out: its sum might be one's own."""
    extras = Counter(layout.extras for layout in layouts.values()).most_common(1)[0][0]
    cohort = [index for index, layout in layouts.items() if layout.extras == extras]
    metrics = set.intersection(*(set(layouts[index].metrics) for index in cohort))
    return Plan(Layout(tuple(sorted(metrics)), extras)), cohort
