"""Turns what was asked of `lowtide advise`, about an experiment, a run or plain numbers, into its answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lowtide.advise.advice import Advice, advise
from lowtide.advise.closed_form import Scenario
from lowtide.advise.cuts import CutAdvice, advise_cuts
from lowtide.advise.one_shot import OneShotAdvice, advise_one_shot, as_trained
from lowtide.advise.repricing import Repriced, reprice
from lowtide.advise.scenarios import overall_rate, resolve_for_advice, scenario_of
from lowtide.config.defaults import resolve
from lowtide.config.experiment_file import load_experiment, read_settings
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_core.accounting.coefficients import Coefficients, load_coefficients
from lowtide_core.accounting.cost import SLEEP_WATTS
from lowtide_core.errors import Refused, require
from lowtide_core.flower.app import PROJECT_FILE
from lowtide_core.grid.clock import parse_duration
from lowtide_profiles.grids import open_signals
from lowtide_profiles.library import load_profile
from lowtide_profiles.links import load_link
from lowtide_profiles.power import power_of

# With these and no experiment, nothing has to be worked out from a model or a data set.
_ESSENTIALS = {"model_bytes": "--model-size", "data_bytes": "--data-size", "device_joules": "--device-joules"}
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


@dataclass(frozen=True)
class Question:
    """The arguments of `lowtide advise`."""

    subject: str | None = None  # an experiment, or a run's folder
    settings: Mapping[str, Any] = field(default_factory=dict)  # by dotted key
    figures: Mapping[str, Any] = field(default_factory=dict)  # fields of Scenario, which replace the subject's
    rounds_by_mode: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    """The output of `lowtide advise`."""

    advice: Advice | None
    run: Repriced | None = None
    cuts: CutAdvice | None = None
    problem: str = ""  # why a run has no advice beside its ledger
    left_out: tuple[str, ...] = ()  # the keys that are set and change the grams, but that the closed form lacks
    one_shot: OneShotAdvice | None = None  # for an experiment, unless options replace its figures


def answer(question: Question) -> Answer:
    subject, settings, figures = question.subject, question.settings, dict(question.figures)
    if "model_bytes" in figures:
        figures["update_bytes"] = figures["model_bytes"]
    if subject is None and figures.keys() & _ESSENTIALS.keys():
        experiment = load_experiment(None, settings)
        table = load_coefficients(experiment.coefficients)
        link = load_link(experiment.fleet.links[0], experiment.accounting, table)
        scenario = _from_numbers(experiment, figures, table if link.receiver_pays else None)
        return Answer(advise(scenario, link, question.rounds_by_mode, table), left_out=_left_out(experiment))
    if subject is None or not Path(subject).is_dir() or Path(subject, PROJECT_FILE).exists():
        experiment = resolve(written := read_settings(subject, settings))
        resolved = resolve_for_advice(as_trained(written, experiment))
        cuts = advise_cuts(resolved) if resolved.experiment.mode == "split" else None
        advice = _advice(resolved, scenario_of(resolved), figures, question.rounds_by_mode)
        one_shot = None if figures.keys() - {"rounds", "active"} else advise_one_shot(written, experiment, advice)
        return Answer(advice, cuts=cuts, left_out=_left_out(experiment), one_shot=one_shot)
    run, from_run = reprice(Path(subject), settings)
    if from_run.experiment.is_one_shot:
        return Answer(None, run, problem="A one-shot run has only the mode fa-d. For advice, name its experiment.")
    try:
        resolved = resolve_for_advice(from_run.experiment)
        planned = scenario_of(resolved)
    except Refused as error:  # the data never left the devices, or the run's files are elsewhere
        return Answer(None, run, problem=f"The modes cannot be compared here: {error} Give plain numbers instead.")
    scenario = replace(planned, uploads=min(planned.uploads, run.rounds), **from_run.figures)
    advice = _advice(resolved, scenario, figures, question.rounds_by_mode)
    return Answer(advice, run, left_out=_left_out(from_run.experiment))


def _left_out(experiment: Experiment) -> tuple[str, ...]:
    fleet, privacy = experiment.fleet, experiment.privacy
    others = {
        "all but the first of fleet.link": len(set(fleet.links)) > 1,
        "selection.extra": experiment.selection.extra,
        "[privacy], which rules out cfa and centralized": privacy.secure_aggregation or privacy.clip,
        "the mode fedbuff": experiment.mode == "fedbuff",
        "one-shot learning, so each mode trains the network for all its rounds": experiment.is_one_shot,
    }
    return (*(f"fleet.{key}" for key in fleet.straggler_keys), *filter(others.get, others))


def _advice(
    resolved: ResolvedExperiment, scenario: Scenario, figures: dict[str, Any], rounds_by_mode: Mapping[str, float]
) -> Advice:
    if (
        "device_joules" in figures and resolved.config.accounting == "savazzi"
    ):  # the server's energy follows a device's, by phi
        figures = {"server_joules": figures["device_joules"] / resolved.experiment.server.ratios.phi} | figures
    return advise(replace(scenario, **figures), resolved.link, rounds_by_mode, resolved.coefficients)


def parse_size(text: str) -> float:
    """The bytes in "180kbit", "1.08MB" or "796840"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmg]i?|)(bits?|bytes?|b))?", text.strip(), re.IGNORECASE)
    if match is None or match[3] == "b":  # which some write for bits, and others for bytes
        raise Refused(f"{text!r} is not a size. Write it like 180kbit, 1.08MB, or a number of bytes.")
    in_bits = (match[3] or "").lower().startswith("bit")
    return float(match[1]) * _PREFIXES[(match[2] or "").lower()] / (8 if in_bits else 1)


def parse_rounds(assignments: list[str]) -> dict[str, float]:
    rounds = {}
    for assignment in assignments:
        match = re.fullmatch(r"([\w-]+)=(\d{1,9})", assignment.strip())
        if match is None:
            raise Refused(f"--needs takes MODE=ROUNDS, such as cfa=70, not {assignment!r}.")
        rounds[match[1]] = float(match[2])
    return rounds


def _from_numbers(experiment: Experiment, figures: dict[str, Any], physical: Coefficients | None) -> Scenario:
    missing = [option for name, option in _ESSENTIALS.items() if name not in figures]
    require(not missing, f"Advice from plain numbers also needs {' and '.join(missing)}. Or name an experiment.")
    fleet, server = experiment.fleet, experiment.server

    signals = open_signals([*fleet.grids, experiment.server_grid], fleet.basis)
    devices = figures.get("devices", fleet.devices)
    defaults: dict[str, Any] = {
        "devices": devices,
        "active": min(experiment.selection.per_round, devices),
        "rounds": experiment.rounds,
        "neighbours": min(1, devices - 1),
        "server_joules": figures["device_joules"] / server.ratios.phi,
        "sleep_joules": SLEEP_WATTS * parse_duration(experiment.clock.round),
        "device_grams_per_kwh": sum(overall_rate(signals[grid]) for grid in fleet.grids) / len(fleet.grids),
        "server_grams_per_kwh": overall_rate(signals[experiment.server_grid]),
        "pue": server.pue,
        "beta": server.ratios.beta,
    }
    if physical is not None:
        power = power_of(load_profile(fleet.profiles[0]), physical)
        defaults |= {"sleep_joules": 0.0, "efficiency": power.efficiency, "hardware": power.hardware}
    return Scenario(**defaults | figures)
