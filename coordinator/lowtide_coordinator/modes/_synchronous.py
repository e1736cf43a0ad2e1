"""The round that synchronous modes share: select, assign, wait for every result or the deadline, and merge."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from lowtide_coordinator.modes.base import Mode, Round
from lowtide_coordinator.rounds.budget import Budget
from lowtide_coordinator.rounds.device_scores import can_score_devices, over_all, score_devices
from lowtide_coordinator.rounds.dispatcher import SURPLUS, TaskSpec, gather
from lowtide_coordinator.rounds.failures import count_failure
from lowtide_coordinator.rounds.scoring import Scorekeeper
from lowtide_coordinator.storage.flags import DROP_OUT, MAX_NAMED, UNSCORED, DeviceProblem
from lowtide_coordinator.storage.progress import DeviceScoring, FinalScores, RoundRecord, ScoredOn
from lowtide_core import seeds
from lowtide_core.errors import Failed, Refused
from lowtide_core.learning.scores import ALL_DEVICES, trains_with_held_out, with_prefix
from lowtide_core.learning.workloads.base import ScoresInParts
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.protocol.messages import DROPPED_OUT, TaskResult
from lowtide_core.runtime.coroutines import Coroutine, compute


@dataclass(frozen=True)
class Outcome:
    """How good the model is after a round."""

    test: Metrics
    validation: Metrics
    metrics: Metrics = field(default_factory=dict)  # further columns of rounds.csv
    warnings: dict[str, str] = field(default_factory=dict)  # a flag for rounds.csv, and what it means
    left_out: dict[int, str] = field(default_factory=dict)  # devices whose updates were far from the others, and how
    causes_by_flag: dict[str, dict[int, str]] = field(default_factory=dict)  # and then by device
    scored_on: ScoredOn = "test"
    unscored: bool = False  # whether the test set is left for the driver to score, once the round is committed
    merged: Collection[int] | None = None  # whose updates reached the model, if not all but those left out


class SynchronousMode(Mode):
    """A mode whose every task ends within its own round."""

    devices_score: ClassVar[bool] = True  # whether they get the whole model, to score on what they hold out

    @abstractmethod
    def tasks(self, round: Round) -> Coroutine[dict[int, TaskSpec]]: ...

    @abstractmethod
    def conclude(
        self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]
    ) -> Coroutine[Outcome]:
        """Merges and evaluates. `results` is in device order, and empty without a quorum."""

    def reported_scores(self, result: TaskResult) -> Metrics:
        """The scores on held-out data that came with a device's training."""
        return {}

    def evaluate(self, round: int) -> Coroutine[Outcome]:
        """Scores the global model. Nothing monitors a built-in workload's test set, so a replay need not wait."""
        model, policy = self.context.model, self.resolved.policy
        has_test_set = self.context.progress.scored_on == "test"  # the first scores settle the run's metrics
        if has_test_set and not policy.real_time and self.resolved.workload.optional(ScoresInParts) is not None:
            return Outcome({}, (yield from compute(lambda: model.validate(round))), unscored=True)
        return Outcome(*(yield from compute(lambda: model.evaluate(round))))

    def kept_awake(self, round: Round) -> Collection[int]:
        """The devices that `conclude` still needs after their results. It lets them sleep."""
        return ()

    def step(self) -> Coroutine[RoundRecord | None]:
        context, experiment = self.context, self.resolved.experiment
        round = yield from context.selector.open_round(Budget(self))
        if round is None:
            return None
        estimates = context.selector.estimates(round, round.selected)
        specs = yield from self.tasks(round)
        needed, taken = experiment.selection.per_round, set[int]()

        def enough(index: int, result: TaskResult) -> bool:
            taken.update([index] * (specs[index].task.scheduled and not result.problem))
            return len(taken) == needed

        if extra := experiment.selection.extra:  # of devices that are equally quick, the same must not always win
            order = seeds.stream(experiment.seed, "assignment", round.number).permutation(list(specs))
            specs = {index: specs[index] for index in order.tolist()}
        awake_by = yield from context.dispatcher.assign(specs)
        context.selector.release_others(but=self.kept_awake(round))
        deadline = awake_by + self.resolved.deadline_s
        arrived = yield from gather(context.dispatcher, specs, deadline, enough if extra else None)
        scheduled = sum(spec.task.scheduled for spec in specs.values())
        quorum = experiment.timing.quorum_of(min(scheduled, needed) if extra else scheduled)
        short = self.selects and len(round.selected) < experiment.selection.per_round
        return (yield from self.close(round, specs, arrived, estimates, quorum, short=short))

    def close(
        self,
        round: Round,
        specs: Mapping[int, TaskSpec],
        arrived: Mapping[int, TaskResult],
        estimates: tuple[float, float],
        quorum: int,
        *,
        short: bool,
    ) -> Coroutine[RoundRecord]:
        """Merges, scores and records a round. `specs` are the tasks that ended in it, late if they have not arrived."""
        context = self.context
        wanted = sorted(index for index, spec in specs.items() if spec.task.scheduled)
        results = {index: arrived[index] for index in wanted if index in arrived and not arrived[index].problem}
        over_epsilon = len(results) >= quorum and context.privacy.refusal(results)
        merged = results if len(results) >= quorum and not over_epsilon else {}
        outcome = yield from self.conclude(round, specs, merged)
        lacks_test_set = outcome.scored_on == "devices" or not (outcome.test or outcome.unscored)
        if not self.devices_score and self._holds_out_data and lacks_test_set:
            outcome = replace(outcome, test=(yield from self._score_on_all(round.number)), scored_on="devices")

        problems = self._problems(round, specs, arrived, outcome)
        unavailable = {index for index, result in arrived.items() if result.unavailable}
        count_failure(context, [index for index in wanted if index not in unavailable], results)
        reported = (dict(result.metrics) for index, result in results.items() if index not in outcome.left_out)
        if text := self._keeper.nan_warning(outcome.test, outcome.validation, reported):
            outcome = replace(outcome, warnings=outcome.warnings | {"not-a-number": text})
        for text in outcome.warnings.values():
            context.machine.notify(f"Round {round.number + 1}: {text}")
        flags = {
            "short": short,
            "empty": self.selects and not (round.selected or wanted),
            "late": problems["late"],
            "no-quorum": wanted and not (merged or over_epsilon),
            "over-epsilon": over_epsilon,
            "absent": problems["absent"],
            "dropped": problems["dropped"],
            DROP_OUT: problems[DROP_OUT],
            "outlier": problems["outlier"],
            UNSCORED: outcome.unscored,
        }
        used = (merged if self.has_global_model else results).keys() - outcome.left_out.keys()
        used = used if outcome.merged is None else set(outcome.merged)
        record = RoundRecord(
            round.number,
            tuple(context.devices[index].name for index in round.selected),
            len(used & merged.keys()),
            0.0,  # the loop times the round
            *estimates,
            flags=(*filter(flags.get, flags), *outcome.warnings),
            metrics=outcome.metrics,
            wasted=tuple((specs[i].task.round, context.devices[i].name) for i in wanted if i not in used),
            problems=tuple(
                DeviceProblem(context.devices[index].name, flag, cause)
                for flag, causes in problems.items()
                for index, cause in itertools.islice(causes.items(), MAX_NAMED)
            ),
        )
        record = self._keeper.add(record, outcome.test, outcome.validation, outcome.scored_on)
        context.progress.failure = context.progress.failure or self._keeper.missing_metric_error()
        if self._may_stop_by_luck(record):
            scores = self._keeper.numbers((yield from self._score_on_all(round.number)))
            record = replace(record, metrics=record.metrics | with_prefix(ALL_DEVICES, scores))
        return record

    def finish(self, last_round: int) -> Coroutine[None]:
        if self.context.progress.scored:
            self.context.progress.final = yield from compute(lambda: self._final_scores(last_round))

    @property
    def _keeper(self) -> Scorekeeper:
        return Scorekeeper(self.resolved, self.context.progress)

    @property
    def _holds_out_data(self) -> bool:
        """Whether the coordinator can read the examples that devices hold out of their own files."""
        return trains_with_held_out(self.resolved.workload.config) and can_score_devices(self.context)

    def _may_stop_by_luck(self, record: RoundRecord) -> bool:
        """Whether only some devices' scores reach a target of `[stop]`, and the others' can be found."""
        context = self.context
        of_some = record.scored_on == "devices" and self.devices_score and record.merged < len(context.devices)
        can_check = self.has_global_model and not context.progress.validated and can_score_devices(context)
        return of_some and can_check and bool(self._keeper.target_reached(record))

    def _score_on_all(self, round: int) -> Coroutine[Metrics]:
        try:
            return (yield from compute(lambda: over_all(self.context, score_devices(self.context, round))))
        except Refused as error:  # the run has begun, and can be resumed
            raise Failed(str(error)) from error

    def _final_scores(self, round: int) -> FinalScores:
        """The final model is scored for each device, unless more of them have reported scores. Slow."""
        context, keeper, final = self.context, self._keeper, FinalScores()
        own_models = not self.has_global_model or self.resolved.algorithm.personal
        scoring: DeviceScoring = "own-model" if own_models else "received-model"
        by_device = self._latest_scores(self.reported_scores)
        try:
            no_test_set = context.progress.scored_on == "devices"
            if not (self.has_global_model or no_test_set):
                final = FinalScores(keeper.numbers(context.model.evaluate(round)[0]))
            elif can_score_devices(context):
                scored = score_devices(context, round, sample=not no_test_set)
                final = FinalScores(keeper.numbers(over_all(context, scored)) if no_test_set else {})
                values = self._own_metric({index: keeper.numbers(metrics) for index, metrics in scored.items()})
                if self.has_global_model and len(values) >= len(by_device):
                    scoring, by_device = "final-model", values
        except (Refused, Failed) as error:  # no reason to lose a run that has ended
            final = FinalScores(problem=str(error)[:1000])
        if not by_device and self.has_global_model and self.resolved.experiment.workload.name:
            scoring, by_device = "training", self._latest_scores(lambda result: result.all_metrics)
        if self.resolved.experiment.privacy.secure_aggregation:  # no figure of one device's
            return final
        return replace(final, devices=tuple(by_device.items()), scoring=scoring)

    def _latest_scores(self, read: Callable[[TaskResult], Metrics]) -> dict[int, float]:
        """The run's metric in each device's latest committed result, unless that was left out."""
        keeper, left_out = self._keeper, self.context.model.left_out
        results = {d.device_index: d.latest for d in self.context.devices if d.device_index not in left_out}
        return self._own_metric({index: keeper.scores(read(result)) for index, result in results.items() if result})

    def _own_metric(self, scores: Mapping[int, Metrics]) -> dict[int, float]:
        metric = self._keeper.metric
        return {index: own[metric] for index, own in scores.items() if metric and metric in own}

    def _problems(
        self, round: Round, specs: Mapping[int, TaskSpec], arrived: Mapping[int, TaskResult], outcome: Outcome
    ) -> dict[str, dict[int, str]]:
        """For each flag, the devices behind it, and why. Each device's record is told how its task went."""
        devices, notify = self.context.devices, self.context.machine.notify
        outliers = {index: f"its update was left out: {how}" for index, how in outcome.left_out.items()}
        failed = {i: result.problem for i, result in arrived.items() if result.problem not in ("", SURPLUS)}
        lost = {index: failed.pop(index) for index, result in arrived.items() if result.problem == DROPPED_OUT}
        missed = f"it missed the deadline of {self.resolved.deadline_s:g} s (timing.deadline)"
        late = {index: devices[index].lost or missed for index in specs if index not in arrived}
        for index, cause in itertools.islice((late | outliers).items(), MAX_NAMED):
            notify(f"Round {round.number + 1}, {devices[index].name}: {cause}")
        for index in specs:
            devices[index].missed_latest = index in late
        for index in {index for index, result in arrived.items() if not result.problem} | outliers.keys():
            devices[index].on_outcome(outliers.get(index, ""))
        absent = np.ones(len(devices), bool)
        absent[np.asarray(round.active, int)] = False
        missing = {i: devices[i].trouble or "it has not joined" for i in np.flatnonzero(absent).tolist()}
        found = {"late": late, "absent": missing, "dropped": failed, DROP_OUT: lost, "outlier": outliers}
        return found | outcome.causes_by_flag
