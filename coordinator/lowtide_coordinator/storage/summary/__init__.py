"""A run's totals: summary.json."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import get_args

from lowtide_coordinator.accounting.uncertainty import range_of, total_draws
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.storage.flags import first_few
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.record import Description, OriginTotals, Record, Status
from lowtide_coordinator.storage.summary.privacy import PrivacySpent, blur_notes
from lowtide_coordinator.storage.summary.saving import training_saved
from lowtide_coordinator.storage.summary.scores import DeviceSpread, Score, last_values, score_notes, with_return
from lowtide_coordinator.storage.summary.trouble import Problem, problems_of, trouble_of
from lowtide_coordinator.storage.summary.waste import Waste
from lowtide_coordinator.storage.wall import Wall, embodied_grams, wall_total
from lowtide_core.accounting.coefficients import Accounting
from lowtide_core.accounting.ledger import ASSUMED_POWER, COMMUNICATION, METER_FAILED, ON_SERVER_GRID, Activity
from lowtide_core.bundles.parts import REPLACEABLE
from lowtide_core.grid.signal import STALE
from lowtide_core.learning.backends.software import Software
from lowtide_core.limits import MAX_DEVICES
from lowtide_core.runtime.policy import POLICIES

_FORMAT = 1


@dataclass(frozen=True)
class Stage:
    """The totals of one stage of continual learning."""

    first_round: int
    rounds: int
    final_accuracy: float | None
    grams_training: float
    grams_total: float
    final_score: float | None = None


@dataclass(frozen=True)
class Summary:
    """A run's totals, as summary.json holds them."""

    format: int
    status: Status
    ended: str  # why no further round was run
    rounds: int
    best_accuracy: float | None
    final_accuracy: float | None
    model_accuracy: float | None  # of the model that was saved
    metric: str | None  # the run's own; None if nothing was scored
    best_score: float | None  # these three are of that metric; there is no best without a goal
    final_score: float | None
    model_score: float | None
    score: Score  # what that metric is
    other_scores: list[Score]
    spread: DeviceSpread | None  # of the run's metric, once it has ended
    metrics: dict[str, float | None]  # the last value of every metric in rounds.csv; None for NaN
    accounting: Accounting
    grams: dict[str, float]  # the extra total, by activity, with "communication" and "total"
    grams_range: list[float]  # of that total, from 5 to 95%
    metered: bool  # whether a meter read a whole device, in which case the wall total leads
    wall: Wall | None  # these two are None under the accounting of Savazzi et al.
    embodied_grams: float | None  # in neither total
    sources: dict[str, dict[str, float]]  # grams by activity, then by how they were obtained
    unknown: dict[str, int]  # rows without a figure, by activity; they are in no total
    training_saved: float | None  # share, against random selection, on the estimates
    bytes: dict[str, int]
    devices: int  # in the fleet
    selections: dict[str, int]  # past MAX_DEVICES, only of those that trained
    flagged_rounds: dict[str, int]
    problems: list[Problem]  # the devices behind those flags
    devices_in_trouble: dict[str, str]  # now, or when the run ended, each with the cause
    model_sha256: str | None
    seconds: float
    notes: list[str]
    stages: list[Stage]  # empty unless the data comes in stages
    hindsight: float | None  # the least training grams under the fairness rules; of a replay only
    software: dict[str, Software] = field(default_factory=dict)  # of each real device
    privacy: PrivacySpent = field(default_factory=PrivacySpent)
    rounds_seconds: float = 0.0  # the sum of its rounds' seconds: in a replay, on the virtual clock
    wasted: Waste = field(default_factory=Waste)


def summarise(record: Record) -> Summary:
    description, progress, rounds = record.description(), record.progress(), scored_rounds(record)
    size = description.experiment["fleet"]["devices"]
    (figures, unknown, sent), stale = record.totals_by_source(), record.rows_noting(STALE)

    def total(*activities: str) -> float:  # fsum, so that the order in which rows arrived cannot matter
        return math.fsum(g for (activity, _), values in figures.items() if activity in activities for g in values)

    activities = get_args(Activity)
    sources: dict[str, dict[str, float]] = {}
    for (activity, source), values in sorted(figures.items()):
        sources.setdefault(activity, {})[source] = math.fsum(values)
    origins, devices, physical = record.totals_by_origin(), record.devices(), description.accounting == "physical"
    extra, by_device = [origin for origin in origins if origin.boundary == "extra"], record.device_totals()
    notes = description.notes + [f"{stale} row(s) were priced on {STALE}; ledger.csv says why."] * bool(stale)
    if any(origin.note.startswith(ON_SERVER_GRID) for origin in extra):
        notes.append(f"Devices that keep their details private have their traffic and rest priced {ON_SERVER_GRID}.")
    notes += [*_meter_notes(origins), *blur_notes(origins)]
    for part in REPLACEABLE:
        if owners := [device.name for device in devices if part in device.own_code]:
            notes.append(f"In place of the run's {part}, {first_few(owners, len(owners))} ran the device's own copy.")
    named = record.fleet(devices) if size <= MAX_DEVICES else {d.name: d for d in devices if d.trainings}
    wall = wall_total(description, origins, devices, by_device, named) if physical else None
    (status, cause), score, last = record.status(), Score.of(description, rounds), last_values(rounds, progress)
    others = (name for name in progress.scored or ("accuracy", "loss") if name != score.metric and name in last)
    scores = [score] * (score.metric in last) + [Score.of(description, rounds, name) for name in others]
    notes += score_notes(description, progress, scores)
    if description.experiment["mode"] == "fa":
        notes.append("Under fa every device trains in every round. Selection chooses only whose update is sent.")
    saved: Mapping[str, float | None] = {} if progress.scored_on == "personal" else last
    if progress.scored_on == "devices":  # no round scored the saved model on them all
        saved = progress.final.model if progress.released else {}
    elif description.experiment["mode"] == "cfa":  # earlier releases kept the accuracy alone, and apart
        saved = progress.final.model or {"accuracy": record.value("model_accuracy")}
    scored = record.fleet(devices) if progress.final.devices and size > MAX_DEVICES else named
    troubles = {device.name: trouble_of(device, run_finished=progress.finished) for device in devices if device.name}
    return Summary(
        format=_FORMAT,
        status=status,
        ended=progress.ended if status == "unfinished" else cause,
        rounds=len(rounds),
        best_accuracy=max(Score().values(rounds), default=None),
        final_accuracy=last.get("accuracy"),
        model_accuracy=saved.get("accuracy"),
        metric=score.metric if score.metric in last else None,
        best_score=score.best(score.values(rounds)),
        final_score=last.get(score.metric),
        model_score=saved.get(score.metric),
        score=score,
        other_scores=[each for each in scores if each is not score],
        spread=DeviceSpread.of(progress.final, scored, score.goal, description) if progress.released else None,
        metrics=last,
        grams={"total": total(*activities), "communication": total(*COMMUNICATION)} | {a: total(a) for a in activities},
        accounting=description.accounting,
        grams_range=range_of(total_draws(extra, description.coefficient_table())),
        metered=any(origin.boundary == "wall" and origin.source == "measured" for origin in origins),
        wall=wall,
        embodied_grams=embodied_grams(description, devices, by_device, rounds, wall.seconds) if wall else None,
        sources=sources,
        unknown=dict(unknown),
        training_saved=training_saved(rounds, record.trainings(), _guessing(description, devices)),
        bytes={"up": sent["upload"], "down": sent["download"], "peer": sent["peer"]},
        devices=size,
        selections={name: device.trainings for name, device in named.items()},
        flagged_rounds=dict(Counter(flag for round in rounds for flag in round.flags)),
        problems=problems_of(rounds),
        devices_in_trouble={name: trouble for name, trouble in troubles.items() if trouble},
        model_sha256=record.value("model_sha256"),
        seconds=record.value("seconds") or 0.0,
        notes=notes,
        stages=_stages(record, description.stage_starts, rounds, score.metric),
        hindsight=record.value("hindsight") if len(rounds) == description.experiment["rounds"] else None,
        software={device.name: device.software for device in devices if device.software},
        rounds_seconds=math.fsum(round.seconds for round in rounds),
        wasted=Waste.of(record, rounds, devices),
        privacy=PrivacySpent.of(description, devices),
    )


def scored_rounds(record: Record) -> list[RoundRecord]:
    """The committed rounds as users see them."""
    description = record.description()
    return [with_return(round, description) for round in record.rounds()]


def _meter_notes(origins: list[OriginTotals]) -> Iterator[str]:
    if failed := [origin for origin in origins if origin.note.startswith(METER_FAILED)]:
        cause = max((origin.note for origin in failed), key=len).removesuffix(".")
        yield f"{sum(origin.rows for origin in failed)} row(s) are modelled, since {cause}."
    if rows := sum(origin.rows for origin in origins if ASSUMED_POWER in origin.note):
        yield (
            f"{rows} row(s) of work were too short for their meter, and are billed {ASSUMED_POWER}. "
            "`lowtide profile record` measures it."
        )


def _guessing(description: Description, devices: list[DeviceRecord]) -> list[str]:
    """A simulated device without a meter knows its energy from the start."""
    measures = POLICIES[description.kind].real_devices or description.experiment["fleet"].get("meter")
    return [device.name for device in devices if measures and device.estimates]


def _stages(record: Record, starts: list[int], rounds: list[RoundRecord], metric: str) -> list[Stage]:
    stages = []
    for first, following in itertools.pairwise([*starts, len(rounds)]):
        if completed := rounds[first:following]:
            totals = record.totals_by_round(first, first + len(completed))
            grams = math.fsum(t.grams_training for t in totals), math.fsum(t.grams_total for t in totals)
            stages.append(
                Stage(first, len(completed), completed[-1].accuracy, *grams, completed[-1].metrics.get(metric))
            )
    return stages
