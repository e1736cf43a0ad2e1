"""Sums up a round of a Flower app: whom it addressed, what went wrong, and its metrics."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from lowtide_coordinator.modes.base import Round, ServerContext
from lowtide_coordinator.modes.flower.requests import Answer, AppRequest
from lowtide_coordinator.rounds.scoring import Scorekeeper, printable_name, unique_name
from lowtide_coordinator.storage.flags import MAX_NAMED, DeviceProblem
from lowtide_coordinator.storage.progress import RoundRecord, ScoredOn
from lowtide_core.flower.host.channel import CLIENTS, INITIAL, SERVER, TRAINING, is_training
from lowtide_core.learning.scores import with_prefix
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.messages import UNAVAILABLE

_PERCENT = "percent_accuracy"
_UNUSED = "it was chosen, but the app's own sampling left it out"


@dataclass
class RoundSummary:
    """What happened in one round of an app so far. Devices are given by their indices."""

    context: ServerContext
    round: Round
    trainers: set[int] = field(default_factory=set)
    addressed: set[int] = field(default_factory=set)
    problems: dict[int, tuple[str, str]] = field(default_factory=dict)  # each device's first, with its flag
    failed_trainers: set[int] = field(default_factory=set)
    logged: set[tuple[int, str]] = field(default_factory=set)  # the causes that the dispatcher has reported
    overruns: bool = False

    @property
    def participants(self) -> tuple[int, ...]:
        return tuple(sorted(self.trainers or self.addressed))

    @property
    def succeeded(self) -> set[int]:
        """The participants whose every training, or without any, whose every message, had a reply."""
        return self.trainers - self.failed_trainers if self.trainers else self.addressed - self.problems.keys()

    def add(self, request: AppRequest, answer: Answer) -> None:
        self.overruns |= request.overruns
        for message, delivery in zip(request.messages, answer.deliveries, strict=True):
            if not 0 <= (index := message.device_index) < len(self.context.devices):
                continue
            self.addressed.add(index)
            self.trainers.update([index] * is_training(message.type))
            if delivery.reply.error is not None:
                self.failed_trainers.update([index] * is_training(message.type))
                flag = delivery.flag if is_training(message.type) or delivery.flag != "dropped" else "evaluation-failed"
                self.problems.setdefault(index, (flag, delivery.reply.error[1] or "it replied with an error"))
                self.logged.update([(index, delivery.reply.error[1])] * delivery.is_logged)

    def record(self, last: AppRequest, model: Tensors) -> RoundRecord:
        context, participants, problems = self.context, self.participants, list[DeviceProblem]()
        for index in self.addressed:
            flag, cause = self.problems.get(index, ("", ""))
            context.devices[index].missed_latest = flag == "late"
            if (flag in ("", "dropped") and not cause.startswith(UNAVAILABLE)) or (
                flag == "evaluation-failed" and not self.trainers
            ):
                context.devices[index].on_outcome(cause)
        wanted = 0 if context.resolved.strategy.needs_app else context.resolved.experiment.selection.per_round
        unused = dict.fromkeys(set(self.round.selected if wanted else ()) - set(participants), ("short", _UNUSED))
        for index, (flag, cause) in itertools.islice(sorted((unused | self.problems).items()), MAX_NAMED):
            problems.append(DeviceProblem(context.devices[index].name, flag, cause))
            if (index, cause) not in self.logged:
                context.machine.notify(f"Round {self.round.number + 1}, {problems[-1].device}: {cause}")
        flags = (
            ["short"] * (len(participants) < wanted) + ["empty"] * (not participants) + ["more-rounds"] * self.overruns
        )
        flags += dict.fromkeys(flag for flag, _ in self.problems.values())
        names = tuple(context.devices[index].name for index in participants)
        merged = len(self.succeeded)
        scores, others, scored_on = self._metrics(last)
        lost = [name for name, value in (scores | others).items() if math.isnan(value)]
        lost += ["some of its model's weights"] * any(np.isnan(array).any() for array in model.values())
        if lost:
            flags.append("not-a-number")
            context.machine.notify(f"Round {self.round.number + 1}: the app gives NaN for {', '.join(lost)}.")
        figures = merged, 0.0, *context.selector.estimates(self.round, participants if wanted else ())
        record = RoundRecord(self.round.number, names, *figures, flags=tuple(flags), problems=tuple(problems))
        wasted = tuple((record.round, context.devices[index].name) for index in sorted(self.failed_trainers))
        return Scorekeeper(context.resolved, context.progress).add(
            replace(record, metrics=others, wasted=wasted), scores, {}, scored_on
        )

    def _metrics(self, last: AppRequest) -> tuple[Metrics, Metrics, ScoredOn]:
        """The run's scores are the server's evaluation, unless the clients' came first. The other has a prefix."""
        found = defaultdict[str, Metrics](dict)
        for source, name, value in last.metrics:
            found[source][printable_name(name)] = math.nan if value is None else value
        for scores in (found[SERVER], found[CLIENTS]):  # Lowtide's `accuracy` is a share
            if "accuracy" in scores and (scores["accuracy"] > 1 or _PERCENT in self.context.progress.scored):
                scores[_PERCENT] = scores.pop("accuracy")
        training = {name: value for name, value in found[TRAINING].items() if name.startswith("train")}
        for name, value in found[TRAINING].items():
            if not name.startswith("train"):
                training[unique_name(f"train_{name}", training)] = value
        progress = self.context.progress
        progress.scored_on = progress.scored_on or ("test" if found[SERVER] or found[INITIAL] else "")
        if progress.scored_on == "test":
            return found[SERVER], training | with_prefix("clients_", found[CLIENTS]), "test"
        return found[CLIENTS], training | with_prefix("server_", found[SERVER]), "devices"
