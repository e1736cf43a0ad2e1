"""What the recipe one-shot would save on an experiment, by the same closed form as its modes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lowtide.advise.advice import Advice
from lowtide.advise.closed_form import MODES, ledger_of
from lowtide.advise.scenarios import resolve_for_advice, scenario_of
from lowtide.config.defaults import resolve
from lowtide.config.one_shot import ONE_SHOT
from lowtide_coordinator.accounting.uncertainty import range_of, total_draws
from lowtide_coordinator.config.experiment import Experiment
from lowtide_core.errors import Refused
from lowtide_core.learning import ridge
from lowtide_core.learning.settings import RANDOM_FEATURES
from lowtide_core.learning.workloads.closed_form import head_size
from lowtide_core.settings import TomlTable

_OF_TRAINING = ("recipe", "mode", "algorithm", "aggregation", "compression", "selection", "fedbuff", "stop")


@dataclass(frozen=True)
class OneShotAdvice:
    """One turn for each device, against the experiment's mode. With a `problem`, there are no figures."""

    problem: str = ""
    against: str = ""
    features: int = 0
    grams: float = 0.0
    grams_range: list[float] | None = None  # from 5 to 95%
    times_less: float | None = None  # None on a grid that emits nothing
    times_less_range: list[float] | None = None  # on the same draws for both


def as_trained(table: TomlTable, experiment: Experiment) -> Experiment:
    """The experiment itself. If that is one-shot, the same data and model under plain federated averaging."""
    if not experiment.is_one_shot:
        return experiment
    model = table.get("model", {})
    if experiment.model.name == RANDOM_FEATURES != model.get("name"):  # its arguments do not fit the model it replaced
        arguments = {key: value for key, value in model.get("args", {}).items() if key not in experiment.model.args}
        model = model | {"args": arguments}
    return resolve(_without_method(table) | {"model": model})


def advise_one_shot(table: TomlTable, experiment: Experiment, advice: Advice) -> OneShotAdvice:
    """`table` has the settings that the user gave, and `experiment` is what they mean."""
    against = experiment.mode if experiment.mode in advice.scenario.modes else MODES[0]
    try:
        if not experiment.is_one_shot:
            base = _without_method(table)
            model = {key: value for key, value in base.get("model", {}).items() if key not in ("lora", "start_from")}
            experiment = resolve(base | {"model": model, "recipe": ONE_SHOT})
        resolved = resolve_for_advice(experiment)
        usual = scenario_of(resolved)
    except Refused as error:
        return OneShotAdvice(str(error))
    size = head_size(resolved.workload.spec)
    solving = (resolved.server_operations(ridge.solving_macs(*size)).joules or 0.0) / usual.pue
    once = replace(usual, rounds=1, active=usual.devices, server_round_joules=usual.averaging_joules + solving)
    once = replace(once, model_bytes=usual.model_bytes + resolved.config.base_bytes)
    own_rounds = next(option.rounds for option in advice.options if option.mode == against)
    ledgers = [
        ledger_of(scenario, mode, resolved.link)
        for scenario, mode in ((once, "fa-d"), (replace(advice.scenario, rounds=own_rounds), against))
    ]
    ours, theirs = (sum(row.grams or 0.0 for row in ledger) for ledger in ledgers)
    table_of_ranges = resolved.coefficients if advice.accounting == "physical" else {}
    our_draws, their_draws = (total_draws(ledger, table_of_ranges) for ledger in ledgers)
    found = OneShotAdvice("", against, size[0], ours, range_of(our_draws))
    return (
        replace(found, times_less=theirs / ours, times_less_range=range_of(their_draws / our_draws)) if ours else found
    )


def one_shot_lines(advice: OneShotAdvice) -> Iterator[str]:
    if advice.grams_range is None:
        yield f"\nThe recipe one-shot does not fit this experiment. {advice.problem}"
        return
    line = '\nWith recipe = "one-shot" it would emit {:.3g} g ({:.2g} to {:.2g})'.format(
        advice.grams, *advice.grams_range
    )
    if advice.times_less is not None and advice.times_less_range is not None:
        times, (low, high), way = advice.times_less, advice.times_less_range, "less"
        if 0 < times < 1:
            times, low, high, way = 1 / times, 1 / high, 1 / low, "more"
        line += f": {times:.1f} times {way} than {advice.against} ({low:.1f} to {high:.1f})"
    yield f"{line}."
    yield (
        f"That changes the model, to a linear layer on {advice.features} fixed features. To see how well that does, "
        "give the same experiment to `lowtide compare --vary recipe=plain,one-shot`."
    )


def _without_method(table: TomlTable) -> TomlTable:
    return {key: value for key, value in table.items() if key not in _OF_TRAINING}
