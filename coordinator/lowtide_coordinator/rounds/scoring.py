"""Turns what a workload scored into a round's metrics, and judges them against `[stop]`."""

import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from lowtide_coordinator.config.monitoring import NEEDS_VALIDATION, primary_metric, stop_targets
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.storage.flags import UNSCORED
from lowtide_coordinator.storage.progress import Progress, RoundRecord, ScoredOn
from lowtide_core.errors import Refused
from lowtide_core.learning.scores import ALL_DEVICES, RETURN, VALIDATION, reaches, scores_in, under_prefix, with_prefix
from lowtide_core.learning.workloads.base import NOT_A_NUMBER
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.protocol.records import finite

_LONGEST_NAME = 200
_MAX_LISTED = 20


def unique_name(name: str, taken: Container[str]) -> str:
    """For a user's metric whose name a column has already."""
    return unique_name(f"metric_{name}", taken) if name in taken else name


@dataclass(frozen=True)
class Scorekeeper:
    """Keeps in `progress` which scores the run gives, so that its own metric is the same in every round."""

    resolved: ResolvedExperiment
    progress: Progress

    @property
    def metric(self) -> str | None:
        return primary_metric(self.resolved.experiment, self.progress.scored)

    def scores(self, metrics: Metrics) -> Metrics:
        """Under names that any file and terminal can hold. They may be NaN."""
        config = self.resolved.workload.config
        scores = {printable_name(name): value for name, value in scores_in(metrics, config).items()}
        if config.kind == "q-learning" and "loss" in scores:
            return {RETURN: 0.0 - scores["loss"]} | scores
        return scores

    def numbers(self, metrics: Metrics) -> Metrics:
        """The same, without those that are NaN or infinite."""
        return {name: value for name, value in self.scores(metrics).items() if finite(value) is not None}

    def add(self, record: RoundRecord, test: Metrics, validation: Metrics, scored_on: ScoredOn) -> RoundRecord:
        """Adds the scores to the record. A user's workload with no test scores reports those of validation."""
        progress, test, validation = self.progress, self.scores(test), self.scores(validation)
        if (
            validation
            and not test
            and progress.scored_on in ("", "validation")
            and self.resolved.experiment.workload.name
        ):
            test, scored_on = validation, "validation"
        others = with_prefix(VALIDATION, validation) | record.metrics
        if self.resolved.experiment.privacy.noise:
            others["epsilon"] = progress.epsilon
        test = {name if name not in others else unique_name(name, others | test): value for name, value in test.items()}
        progress.scored = tuple(dict.fromkeys((*progress.scored, *test)))
        progress.validated = tuple(dict.fromkeys((*progress.validated, *validation)))
        progress.scored_on = scored_on if test or scored_on == "personal" else progress.scored_on
        metrics = {name: value for name, value in (test | others).items() if finite(value) is not None}
        standard = ("accuracy", "loss", "validation_accuracy", "validation_loss")
        accuracy, loss, validation_accuracy, validation_loss = map(metrics.get, standard)
        record = replace(record, metrics=metrics, metric=self.metric or "", scored_on=progress.scored_on)
        record = replace(record, validation_accuracy=validation_accuracy, validation_loss=validation_loss)
        not_numbers = tuple(name for name in test | others if name not in metrics)
        return replace(record, accuracy=accuracy, loss=loss, not_numbers=not_numbers)

    def add_later(self, record: RoundRecord, test: Metrics) -> tuple[RoundRecord, str]:
        """Completes an unscored round. Also returns a warning, if that is its first of NaN."""
        warning = "" if "not-a-number" in record.flags else self.nan_warning(test, {})
        flags = tuple("not-a-number" if f == UNSCORED else f for f in record.flags if warning or f != UNSCORED)
        whole = self.add(record, test, {}, record.scored_on)
        return replace(whole, flags=flags, not_numbers=whole.not_numbers + record.not_numbers), warning

    def nan_warning(self, test: Metrics, validation: Metrics, reported: Iterable[Metrics] = ()) -> str:
        """Names the scores that were NaN or infinite. Empty if none was."""
        if any(NOT_A_NUMBER in metrics for metrics in (test, validation, *reported)):
            lost = "scores, so they are left empty"
        else:
            scores = (*self.scores(test).items(), *self.scores(validation).items())
            lost = ", ".join(dict.fromkeys(name for name, value in scores if finite(value) is None))
        return lost and f"in evaluation the model gives NaN for {lost}."

    def missing_metric_error(self) -> str:
        """Once the first scores are in: why the run cannot give a metric that its settings name. Empty if it can."""
        experiment, progress = self.resolved.experiment, self.progress
        if not progress.scored:
            return ""
        cure = "" if experiment.workload.name else ", or add it to training.metrics"
        if experiment.metric and experiment.metric not in progress.scored:
            return (
                f"The run has no metric '{experiment.metric}'. Set metric to one of {_listed(progress.scored)}{cure}."
            )
        try:
            targets = stop_targets(experiment, self.metric)
        except Refused as error:
            return str(error)
        if targets and not (available := progress.validated or (progress.scored if self._monitors_scores else ())):
            return f"[stop] {NEEDS_VALIDATION} Set some aside with data.validation."
        for name in (name for name, _, _ in targets if name not in available):
            return f"[stop] has a target for '{name}', but the scores that it monitors are {_listed(available)}."
        return ""

    def target_reached(self, record: RoundRecord) -> str:
        """Why to stop, or nothing."""
        progress = self.progress
        if progress.failure or not (progress.validated or self._monitors_scores):
            return ""
        scores = under_prefix(VALIDATION, record.metrics) if progress.validated else record.metrics
        scores = scores | under_prefix(ALL_DEVICES, scores)
        which = (
            "validation" if progress.validated else "devices' held-out" if progress.scored_on == "devices" else "test"
        )
        for name, target, goal in stop_targets(self.resolved.experiment, self.metric):
            if name in scores and reaches(scores[name], target, goal):
                return f"the {which} {name} reached {target:g}"
        return ""

    @property
    def _monitors_scores(self) -> bool:
        """Without validation. A built-in workload's test set is never monitored."""
        return bool(self.resolved.experiment.workload.name) or self.progress.scored_on == "devices"


def printable_name(name: str) -> str:
    return "".join(c if c.isprintable() else " " for c in name[:_LONGEST_NAME])


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(f"'{name}'" for name in itertools.islice(names, _MAX_LISTED))[:1500]
