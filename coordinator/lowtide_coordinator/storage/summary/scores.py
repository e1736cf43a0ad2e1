"""What a run's scores are figures of, which depends on its workload and its mode, and how they spread over devices."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from lowtide_coordinator.config.experiment import Stop
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.storage.progress import DeviceScoring, FinalScores, Progress, RoundRecord
from lowtide_coordinator.storage.record import Description
from lowtide_core.learning.algorithms import CLOSED_FORM
from lowtide_core.learning.scores import POOLED_EXACTLY, RETURN, VALIDATION, Goal, goal_of
from lowtide_core.learning.settings import FLOWER
from lowtide_core.runtime.policy import POLICIES

_LABELS = {"mae": "MAE", "mse": "MSE", "rmse": "RMSE", "r2": "R²", "macro-f1": "macro F1"}
_HELD_OUT = (
    "With no test set, each device scores the model that it receives on examples that it holds out. So a round's "
    "score is that of the round before's model, on the devices that trained. It moves with the selection, and the best "
    "may be luck, so compare runs by the saved model's score."
)
_ALL_HELD_OUT = "With no test set, the coordinator scores the model on the examples that all the devices hold out."
_APPS_CLIENTS = "A round's score is the app's aggregate of its evaluation on that round's clients."
_PERSONAL = (
    "Each device keeps a part of the model to itself. A round's score is the mean, by samples, of each device's "
    "latest score for its own model on its own held-out data. The saved model is no device's."
)


@dataclass(frozen=True)
class Score:
    """One metric of a run: its column in rounds.csv, which way is better, and the words for it."""

    metric: str = "accuracy"
    goal: Goal | None = "max"  # None if unknown: there is then no best, and no target
    name: str = "test accuracy"
    short: str = "accuracy"  # for a column's heading
    meaning: str = ""  # where the name needs explaining

    @classmethod
    def of(cls, description: Description, rounds: Sequence[RoundRecord], metric: str | None = None) -> "Score":
        """By default, the run's own. Rounds that an earlier release stored do not say what they were scored on."""
        experiment, reinforcement = description.experiment, _is_reinforcement(description)
        own, scored_on = (rounds[-1].metric, rounds[-1].scored_on) if rounds else ("", "")
        own = own or experiment.get("metric") or (RETURN if reinforcement else "accuracy")
        metric = metric or own
        short, meaning = _LABELS.get(metric, metric), ""
        data = "validation" if scored_on == "validation" else "test"
        name = short if short.startswith(data) else f"{data} {short}"
        if reinforcement and metric == "accuracy":
            name, short = "share of episodes solved", "solved"
            meaning = "A test episode is solved if its return, the sum of its rewards, comes to the threshold."
        elif reinforcement and metric == RETURN:
            name, meaning = "mean return", "The return is the sum of a test episode's rewards."
        elif experiment["mode"] == FLOWER:
            name, meaning = (f"clients' {short}", _APPS_CLIENTS) if scored_on == "devices" else (name, "")
        elif scored_on == "personal":
            name, meaning = f"devices' mean {short}", _PERSONAL
        elif scored_on == "devices":
            name, meaning = f"held-out {short}", _ALL_HELD_OUT
            on_all = _devices_score_nothing(experiment) and not POLICIES[description.kind].real_devices
            if not on_all and experiment["mode"] != "cfa":
                name, meaning = f"selected devices' {name}", _HELD_OUT
            meaning += f" The {short} is the mean of theirs, by samples." * (metric not in POOLED_EXACTLY)
        elif not scored_on and experiment["data"]["partition"] == "local":
            name = short
            meaning = "Scores are on the test set or, where there is none, on examples that the devices hold out."
        if experiment["mode"] == "cfa":
            name, meaning = f"devices' mean {name.removeprefix('mean ')}", "" if scored_on == "devices" else meaning
            meaning += " Under cfa each device has a model of its own, and a round's score is the mean of theirs."
        goal = (experiment.get("goal") if metric == own else None) or goal_of(metric)
        return cls(metric, goal, name, short, meaning.strip())

    @classmethod
    def common(cls, scores: Iterable["Score"]) -> "Score | None":
        """With words that are true of them all. None if they cannot be ranked together."""
        distinct = set(scores) or {cls()}
        if len({(score.metric, score.goal) for score in distinct}) > 1:
            return None
        if len(distinct) == 1:
            return distinct.pop()
        shorts = {score.short for score in distinct}
        short = shorts.pop() if len(shorts) == 1 else "score"
        return replace(distinct.pop(), name=short, short=short, meaning="")

    @property
    def is_share(self) -> bool:
        """Whether it reads as a percentage."""
        return self.metric == "accuracy"

    def values(self, rounds: Iterable[RoundRecord]) -> list[float]:
        return [round.metrics[self.metric] for round in rounds if self.metric in round.metrics]

    def best(self, values: Iterable[float]) -> float | None:
        return None if self.goal is None else (max if self.goal == "max" else min)(values, default=None)


@dataclass(frozen=True)
class DeviceScore:
    """One device's value of the run's metric."""

    device: str | None  # None for one that keeps its details private
    value: float


@dataclass(frozen=True)
class DeviceSpread:
    """How the run's metric spreads over its devices."""

    scoring: DeviceScoring
    worst: DeviceScore | None  # these two are None if the metric has no goal, or the devices are alike
    best: DeviceScore | None
    median: float
    devices: list[DeviceScore]  # those that were scored, from the lowest value to the highest
    alike: bool = False  # whether their scores are equal, or differ by chance alone

    @classmethod
    def of(
        cls, final: FinalScores, fleet: Mapping[str, DeviceRecord], goal: Goal | None, description: Description
    ) -> "DeviceSpread | None":
        names = {i: name for i, (name, d) in enumerate(fleet.items()) if d.details}
        ranked = [DeviceScore(names.get(index), value) for index, value in sorted(final.devices, key=lambda d: d[1])]
        if len(ranked) < 2:
            return None
        experiment = description.experiment
        shares_data = not (experiment.get("workload", {}).get("name") or _is_reinforcement(description))
        is_iid = shares_data and experiment["data"]["partition"] == "iid" and final.scoring == "final-model"
        alike = is_iid or math.isclose(ranked[0].value, ranked[-1].value, rel_tol=1e-6)
        ends = {"max": (ranked[0], ranked[-1]), "min": (ranked[-1], ranked[0]), None: (None, None)}
        return cls(final.scoring, *ends[None if alike else goal], median(each.value for each in ranked), ranked, alike)


def last_values(rounds: Sequence[RoundRecord], progress: Progress) -> dict[str, float | None]:
    """Of each metric. One that became NaN is None, so that a diverged run is not given an earlier round's score."""
    values: dict[str, float | None] = dict.fromkeys(metric_names(rounds, progress))
    for round in rounds:
        if "not-a-number" in round.flags:  # a device, or the built-in trainer, does not say which were
            values |= dict.fromkeys(round.not_numbers or values)
        values |= round.metrics
    return values


def metric_names(rounds: Iterable[RoundRecord], progress: Progress) -> list[str]:
    """Also those that were never a number."""
    scored = *progress.scored, *(VALIDATION + name for name in progress.validated)
    return list(dict.fromkeys((*scored, *(name for round in rounds for name in round.metrics))))


def score_notes(description: Description, progress: Progress, scores: Sequence[Score]) -> Iterator[str]:
    """`scores` are those that have a value, the run's own first."""
    yield from dict.fromkeys(
        s.meaning for s in scores if s.meaning and (s is scores[0] or _is_reinforcement(description))
    )
    if scores and scores[0].goal is None:
        yield f'No best {scores[0].short} is given. Set goal = "max" or "min" to say which way is better.'
    stop = description.experiment["stop"]
    targets = [value for key, value in stop.items() if key not in Stop.BUDGETS and value is not None]
    if targets and progress.scored and not progress.validated:
        source = "the devices' held-out scores" if progress.scored_on == "devices" else "the workload's evaluate"
        source = "the app's evaluation" if description.experiment["mode"] == FLOWER else source
        yield f"With nothing to validate on, [stop] monitors {source}, so the last score may flatter the model."
    elif targets and progress.released and not progress.scored:
        yield "No round was scored, so [stop] had nothing to monitor."
    if not scores and progress.released and _lacks_test_set(description):
        yield (
            f"Nothing was scored, since devices score no model under {description.experiment['mode']}. "
            "Give the coordinator a test set as data.dataset."
        )
    if progress.final.problem:
        yield f"The final model could not be scored for each device. {progress.final.problem}"


def _devices_score_nothing(experiment: Mapping[str, Any]) -> bool:
    return experiment["mode"] in ("centralized", "split") or experiment.get("algorithm", {}).get("name") == CLOSED_FORM


def _lacks_test_set(description: Description) -> bool:
    """Of a run without scores: whether it is of the built-in trainer on real devices' own files."""
    experiment = description.experiment
    is_local = experiment["data"]["partition"] == "local" and not experiment.get("workload", {}).get("name")
    return is_local and POLICIES[description.kind].real_devices and _devices_score_nothing(experiment)


def with_return(round: RoundRecord, description: Description) -> RoundRecord:
    """Release 0.1.0 stored the mean return of reinforcement learning only as minus the loss."""
    if round.loss is None or not _is_reinforcement(description):
        return round
    return replace(round, metrics={RETURN: 0.0 - round.loss} | round.metrics)


def _is_reinforcement(description: Description) -> bool:
    return bool(description.experiment.get("reinforcement", {}).get("environment"))
