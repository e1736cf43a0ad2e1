"""The round that synchronous modes share: select, assign, wait for every result or the deadline, and merge."""

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from lowtide_coordinator.modes.base import Mode, Round
from lowtide_coordinator.rounds.budget import worst_case_grams
from lowtide_coordinator.rounds.dispatcher import TaskSpec, gather
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_core.errors import Failed
from lowtide_core.learning.workloads.base import Metrics
from lowtide_core.protocol.messages import TaskResult
from lowtide_core.protocol.records import finite
from lowtide_core.runtime.coroutines import Coroutine

_MAX_FAILED_ROUNDS = 3


@dataclass(frozen=True)
class Outcome:
    """How good the model is after a round."""

    test: Metrics
    validation: Metrics
    metrics: Metrics = field(default_factory=dict)  # further columns of rounds.csv
    warnings: dict[str, str] = field(default_factory=dict)  # a flag for rounds.csv, and what it means


class SynchronousMode(Mode):
    """A mode whose every task ends within its own round."""

    _failed_rounds = 0

    @abstractmethod
    def tasks(self, round: Round) -> Coroutine[dict[int, TaskSpec]]: ...

    @abstractmethod
    def conclude(
        self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]
    ) -> Coroutine[Outcome]:
        """Merges and evaluates. `results` is in device order, and empty without a quorum."""

    def step(self) -> Coroutine[RoundRecord | None]:
        context, experiment = self.context, self.resolved.experiment
        round = yield from context.selector.open_round(functools.partial(worst_case_grams, self))
        if round is None:
            return None
        grams_estimated, grams_random = self._estimates(round)
        specs = yield from self.tasks(round)
        awake_by = yield from context.dispatcher.assign(specs)
        context.selector.release_others()
        arrived = yield from gather(context.dispatcher, specs, awake_by + self.resolved.deadline_s)

        wanted, late = sorted(index for index, spec in specs.items() if spec.task.scheduled), len(specs) - len(arrived)
        results = {index: arrived[index] for index in wanted if index in arrived and not arrived[index].problem}
        self._abort_on_repeated_failure([arrived[index].problem if index in arrived else "" for index in wanted])
        merged = results if len(results) >= experiment.timing.quorum_of(len(wanted)) else {}
        outcome = yield from self.conclude(round, specs, merged)

        for text in outcome.warnings.values():
            context.machine.notify(f"Round {round.number}: {text}")
        flags = {
            "short": self.selects and len(round.selected) < experiment.selection.per_round,
            "late": late,
            "no-quorum": wanted and not merged,
            "absent": len(round.active) < len(context.devices),
            "dropped": len(results) + late < len(wanted),
        }
        return RoundRecord(
            round.number,
            tuple(context.devices[index].name for index in round.selected),
            len(merged),
            0.0,  # the loop times the round
            grams_estimated,
            grams_random,
            accuracy=outcome.test.get("accuracy"),
            loss=finite(outcome.test.get("loss")),
            validation_accuracy=outcome.validation.get("accuracy"),
            validation_loss=finite(outcome.validation.get("loss")),
            flags=(*filter(flags.get, flags), *outcome.warnings),
            metrics=outcome.metrics,
        )

    def _estimates(self, round: Round) -> tuple[float, float]:
        """The selected devices' grams, and the expected grams of as many drawn at random."""
        offered, chosen = (
            [grams for index in indices if math.isfinite(grams := self.context.devices[index].estimate(round.number))]
            for indices in (round.active, round.selected)
        )
        return math.fsum(chosen), len(chosen) * fmean(offered or [0.0])

    def _abort_on_repeated_failure(self, problems: list[str]) -> None:
        """With simulated devices, rounds in which every training fails are a fault of the experiment."""
        if problems:
            self._failed_rounds = self._failed_rounds + 1 if all(problems) else 0
        repeated = self._failed_rounds >= min(_MAX_FAILED_ROUNDS, self.resolved.config.rounds)
        if repeated and not self.resolved.policy.real_devices:
            raise Failed(f"Every training has failed for {self._failed_rounds} round(s): {problems[0]}")
