"""An experiment made ready to run. Whatever makes it impossible is refused here, before any training."""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, time as time_of_day
from statistics import fmean
from typing import Self

from lowtide_coordinator.config.cohorts import uses_cohorts
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.config.fleet import FleetLinks
from lowtide_coordinator.config.monitoring import check_monitored_metrics
from lowtide_coordinator.devices.code_sender import CodeSender
from lowtide_coordinator.devices.registry import simulated_names
from lowtide_coordinator.modes.base import MODES, Mode
from lowtide_coordinator.privacy.checks import check_differential_privacy
from lowtide_coordinator.privacy.secure_checks import check_secure_aggregation
from lowtide_coordinator.selection.base import Strategy, load_strategy
from lowtide_coordinator.storage.warm_start import WarmStart
from lowtide_core.accounting.accountant import CarbonAccountant
from lowtide_core.accounting.coefficients import GRID, Coefficient, Coefficients, load_coefficients
from lowtide_core.accounting.cost import Cost
from lowtide_core.accounting.link import Link
from lowtide_core.accounting.power import DevicePower
from lowtide_core.accounting.units import DAY_S
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.errors import Refused, require
from lowtide_core.grid.clock import GridClock, parse_duration, time_zone
from lowtide_core.grid.readers.availability import AvailabilityTrace, read_availability
from lowtide_core.grid.round_intensity import RoundIntensity
from lowtide_core.grid.signal import Signal, Uncovered, format_time
from lowtide_core.learning.algorithms.support import ResolvedAlgorithm
from lowtide_core.learning.dry_run import DryWorkload, SizeOnlyCodec
from lowtide_core.learning.split.cut import Cut
from lowtide_core.learning.trainer.optimizer import why_numpy_cannot_train
from lowtide_core.learning.workloads import build_workload
from lowtide_core.learning.workloads.base import ResolvedWorkload, Traceable
from lowtide_core.limits import MAX_ESTIMATES, MAX_PAYLOAD_BYTES
from lowtide_core.processes.watchdog import WATCHDOG
from lowtide_core.protocol.messages import RunConfig
from lowtide_core.runtime.policy import RunPolicy
from lowtide_profiles.grids import home_time_zone, open_signals
from lowtide_profiles.library import load_profile
from lowtide_profiles.power import power_of
from lowtide_profiles.profile import Profile

_WEEK_S = 7 * 86_400.0
_SERVER = "the server, with its PUE"
_PHYSICAL_ONLY = (
    "[coefficients], server.meter, fleet.wake_lock and clock.back_to_back need a measured link, such as wifi."
)


@dataclass(frozen=True)
class ResolvedExperiment:
    """An experiment with all that its settings name loaded and checked."""

    experiment: Experiment
    policy: RunPolicy
    config: RunConfig
    workload: ResolvedWorkload
    algorithm: ResolvedAlgorithm
    codec: UpdateCodec
    strategy: Strategy
    mode: type[Mode]
    signals: dict[str | float, Signal]  # by the setting that names each
    profiles: tuple[Profile, ...]
    links: FleetLinks
    deadline_s: float
    warnings: tuple[str, ...]
    start: WarmStart = field(default_factory=WarmStart)
    code: CodeSender | None = None  # on a testbed, if devices need code of the run's
    by_cohort: bool = False  # whether one agent stands for idle devices that are alike
    availability: AvailabilityTrace | None = None

    @property
    def device_names(self) -> list[str]:
        """Of simulated devices. Real ones have names of their own."""
        return simulated_names(self.experiment.fleet.devices)

    def device_name(self, index: int) -> str:
        return simulated_names(self.experiment.fleet.devices, [index])[0]

    @property
    def link(self) -> Link:
        """The fleet's first, which stands for any that is not known."""
        return self.links.kinds[0].link

    @property
    def foreseeable(self) -> bool:
        """Whether later rounds' selections can be planned. A battery that runs low would upset them."""
        return self.strategy.foreseeable and not self.batteries_may_run_low

    @functools.cached_property
    def batteries_may_run_low(self) -> bool:
        """False if each would last for twice the most trainings that fit between two charges."""
        fleet, workload = self.experiment.fleet, self.workload
        if not fleet.battery_share:
            return False
        trainings = math.ceil(parse_duration(fleet.recharge) / self.config.clock.round_s)
        traffic_joules = max(self.traffic_joules(kind.link) for kind in self.links.kinds)
        traffic_s = self.links.longest_s(*self.mode.task_traffic(self))

        def task_joules(profile: Profile) -> float:
            cost, power = profile.cost(workload.work_size(workload.typical_samples)), self.assumed_power(profile)
            awake_s = fleet.slowest_over_fastest * cost.seconds + traffic_s
            return (cost.joules or 0.0) + traffic_joules + awake_s * (power.awake_watts if power else 0.0)

        phones = ((profile, profile.battery_joules) for profile in self.profiles)
        return any(2 * trainings * task_joules(each) > fleet.battery_share * full for each, full in phones if full)

    def traffic_joules(self, link: Link) -> float:
        """What a device spends on connecting, downloading and uploading, for one training."""
        download = link.receiver_pays * link.download_joules(self.codec.model_bytes, 1)
        return link.connection_joules + download + link.upload_joules(self.codec.update_bytes)

    @property
    def grace_s(self) -> float:
        """How long to wait for an answer that needs no training."""
        return min(self.deadline_s, self.config.clock.round_s / 10 if self.config.clock.wall else math.inf)

    @functools.cached_property
    def accountant(self) -> CarbonAccountant:
        """For the server's grid."""
        intensity = RoundIntensity.of(self.signals[self.experiment.server_grid], self.config.clock)
        return CarbonAccountant(intensity, self.config.pue)

    @functools.cached_property
    def coefficients(self) -> Coefficients:
        table = dict(load_coefficients(self.experiment.coefficients))
        for signal in self.signals.values():
            if signal.info.range is not None:  # the grid itself is a guess
                table[GRID] = Coefficient(signal.info.range[0], signal.actual(0, DAY_S), signal.info.range[1])
        return table

    def assumed_power(self, profile: Profile) -> DevicePower | None:
        """Of a device that has this profile of the fleet's. None under the accounting of Savazzi et al."""
        if self.config.accounting == "savazzi":
            return None
        return power_of(profile, self.coefficients).under_wake_lock(self.experiment.fleet.wake_lock)

    def server_training(self, samples: int) -> Cost:
        """A round of training on the server: by its operations, or a device's energy over phi (Savazzi et al.)."""
        size, server = self.workload.work_size(samples), self.experiment.server
        if self.config.accounting == "physical" and server.phi is None:
            return self.server_operations(size.operations)
        joules = server.pue * fmean(profile.cost(size).joules or 0 for profile in self.profiles) / server.ratios.phi
        return Cost(joules, 0.0, "modelled", "a device's energy over phi", _SERVER)

    def server_round(self, samples: int, *, averages: bool = True) -> Cost:
        """A round's work on the server besides training: a fixed cost, or beta of a training (Savazzi et al.)."""
        if self.config.accounting == "physical" and self.experiment.server.beta is None:
            return self._on_server("server_round", 1)
        training = self.server_training(samples)
        return replace(training, joules=averages * self.experiment.server.ratios.beta * (training.joules or 0.0))

    def server_operations(self, macs: float) -> Cost:
        return self._on_server("server_gmac", macs / 1e9)

    def server_cpu(self, seconds: float) -> Cost:
        """Work on the server of which only the CPU time is known."""
        return replace(self._on_server("server_core_watts", seconds), seconds=seconds)

    def _on_server(self, coefficient: str, amount: float) -> Cost:
        return Cost(
            self.config.pue * amount * self.coefficients[coefficient].central, 0.0, "modelled", coefficient, _SERVER
        )

    def started_at(self, start: float, *, foresight: bool = False) -> Self:
        """The same, for a run whose clock has already been started."""
        clock = replace(self.config.clock, start=start, foresight=foresight)
        return replace(self, config=replace(self.config, clock=clock))


def prepare(experiment: Experiment, policy: RunPolicy) -> ResolvedExperiment:
    fleet, selection, rounds = experiment.fleet, experiment.selection.widened, experiment.rounds
    timeout_s = WATCHDOG.timeout_s = experiment.timing.timeout_s(real_time=policy.real_time)
    mode, strategy = _mode(experiment), load_strategy(selection.strategy, selection.args)
    warnings = mode.check_selection(experiment, strategy)
    _check_needs(experiment, strategy, policy)
    fleet.check_for(policy)
    require(
        selection.per_round <= fleet.devices,
        f"selection.per_round and selection.extra make {selection.per_round}, but fleet.devices is {fleet.devices}.",
    )
    require(
        mode.over_selects or not experiment.selection.extra,
        f"The mode {experiment.mode} cannot close a round on its first results. Leave out selection.extra.",
    )
    table, profiles = load_coefficients(experiment.coefficients), tuple(map(load_profile, fleet.profiles))
    links = FleetLinks.build(fleet, experiment.seed, experiment.accounting, table)
    accounting = links.accounting
    physical_only = (
        experiment.coefficients or experiment.server.meter or fleet.wake_lock or experiment.clock.back_to_back
    )
    require(accounting == "physical" or not physical_only, _PHYSICAL_ONLY)
    if fleet.fixed_share is not None:
        profiles = tuple(replace(profile, fixed_share=fleet.fixed_share, fixed_joules=0.0) for profile in profiles)

    signals = open_signals([*(() if policy.real_devices else fleet.grids), experiment.server_grid], fleet.basis)
    clock = _clock(experiment, next(iter(signals.values())), policy)
    plans_ahead = strategy.lookahead(selection, rounds) > 0
    clock = replace(clock, forecast_every=experiment.timing.horizon, plans_ahead=plans_ahead)
    for signal in signals.values():
        _check_coverage(signal, clock, rounds)
    trace = read_availability(fleet.availability, repeat=fleet.repeat_availability) if fleet.availability else None
    if trace is not None and not fleet.repeat_availability:
        trace.check_covers(clock, rounds)
    require(
        not fleet.battery_share or any(profile.battery_joules for profile in profiles),
        "fleet.battery_share needs a profile with a battery, such as pixel-5.",
    )

    workload = build_workload(experiment.task_config, policy)
    _check_workload(workload, experiment, mode, strategy)
    per_merge, summed = mode.updates_per_merge(experiment), experiment.privacy.secure_aggregation
    algorithm = ResolvedAlgorithm.build(experiment.algorithm, workload, per_merge, summed=summed)
    by_cohort, ignored = uses_cohorts(experiment, policy, strategy, workload)
    warnings = [*warnings, *workload.warnings, *ignored]
    _check_algorithm(algorithm, experiment, mode, strategy)
    check_differential_privacy(experiment, mode, strategy, workload, algorithm)
    layout = algorithm.shared_spec(workload.spec), experiment.compression, experiment.seed, algorithm.extras_bytes
    codec = (UpdateCodec if policy.trains else SizeOnlyCodec)(*layout)
    require(
        not (experiment.model.start_from and policy.real_devices and (algorithm.personal or not mode.has_global_model)),
        "In cfa, and under an algorithm with personal tensors, real devices make their own initial weights, which "
        "model.start_from cannot reach. Load the weights in the code that builds the model.",
    )
    start = WarmStart.build(workload)
    algorithm = algorithm if policy.trains else ResolvedAlgorithm()
    workload = workload if policy.trains else DryWorkload(workload)
    require(codec.model_bytes <= MAX_PAYLOAD_BYTES, f"The model is over the limit of {MAX_PAYLOAD_BYTES} bytes.")

    default_deadline_s = clock.round_s if clock.wall else 600.0 if policy.real_devices else _WEEK_S
    deadline_s = parse_duration(experiment.timing.deadline) if experiment.timing.deadline else default_deadline_s
    config = RunConfig(
        rounds,
        clock,
        experiment.mode,
        workload.config.for_devices(),
        workload.spec,
        experiment.compression,
        experiment.server.pue,
        sleeps=mode.sleeps,
        marginal=next((s.info.marginal for s in signals.values() if s.info.origin != "constant"), None),
        counts_sleep=mode.counts_sleep and accounting == "savazzi",
        accounting=accounting,
        coefficients={name: table[name].central for name in experiment.coefficients},
        horizon=experiment.timing.horizon,
        lookahead=min(strategy.lookahead(selection, rounds), MAX_ESTIMATES // 2),
        heartbeat_s=min(120.0, deadline_s / 5),
        cleanest_hour=selection.cleanest_hour,
        needs=mode.needs + (("details",) if strategy.needs_details else ()),
        timeout_s=timeout_s,
        algorithm=algorithm.for_devices(),
        privacy=experiment.privacy.resolved(selection.per_round),
        has_budget=experiment.stop.grams is not None,
    )
    notes = (*experiment.notes, *warnings)
    learning = workload, algorithm, codec
    resolved = ResolvedExperiment(
        experiment, policy, config, *learning, strategy, mode, signals, profiles, links, deadline_s, notes, start
    )
    check_secure_aggregation(resolved)
    config = replace(config, mode_settings=mode.settings(resolved))
    if fleet.backend == "numpy" and not policy.real_devices and "data" not in mode.needs:
        _check_numpy(workload, mode.cuts(config))
    return replace(resolved, by_cohort=by_cohort, config=config, availability=trace)


def _mode(experiment: Experiment) -> type[Mode]:
    from lowtide_coordinator.modes._one_shot import OneShot, check_one_shot  # like every mode, it imports this file

    check_one_shot(experiment)
    return OneShot if experiment.is_one_shot else MODES.load(experiment.mode)


def _check_numpy(workload: ResolvedWorkload, cuts: Sequence[Cut]) -> None:
    if (model := workload.optional(Traceable)) is not None:
        try:
            reason = why_numpy_cannot_train(workload.config.training)
            require(not reason, reason)
            model.trace(model.first_graph(cuts))
        except Refused as error:
            raise Refused(f'{error} Set fleet.backend = "torch".') from error


def _check_needs(experiment: Experiment, strategy: Strategy, policy: RunPolicy) -> None:
    name, stop = experiment.selection.strategy, experiment.stop
    validates, reader = strategy.needs_validation or stop.needs_validation, "[stop]" if stop.needs_validation else name
    require(
        policy.trains or not (strategy.needs_losses or validates),
        f"--no-train gives no losses or accuracies, which {reader} needs.",
    )
    require(experiment.flower.app or not strategy.needs_app, f"The strategy {name} is for Flower apps. Choose another.")
    if strategy.needs_details and not policy.real_devices and not experiment.fleet.share_details:
        raise Refused(f"The strategy {name} needs each device's details. Set fleet.share_details = true.")
    require(
        experiment.fleet.meter is None or (policy.real_time and not policy.real_devices),
        "fleet.meter is for `lowtide run`: a replay uses profiles, and a testbed's device names its own meter.",
    )


def _check_workload(workload: ResolvedWorkload, experiment: Experiment, mode: type[Mode], strategy: Strategy) -> None:
    check_monitored_metrics(experiment, strategy, workload)
    if mode.selects and strategy.needs_losses and (reason := workload.why_no_losses(probes=strategy.probes)):
        raise Refused(f"The strategy {experiment.selection.strategy} chooses by loss, but {reason}")


def _check_algorithm(
    algorithm: ResolvedAlgorithm, experiment: Experiment, mode: type[Mode], strategy: Strategy
) -> None:
    if reason := mode.incompatibility_with(algorithm):
        raise Refused(
            f"The algorithm {algorithm.label} cannot run in the mode {experiment.mode}: {reason}. Choose fa-d."
        )
    require(
        not (algorithm.personal and (strategy.needs_validation or experiment.stop.needs_validation)),
        f"Under {algorithm.label} each device has a model of its own, so there is none to validate. Leave out the "
        "target in [stop], and choose a strategy that needs no validation data.",
    )


def _clock(experiment: Experiment, first_signal: Signal, policy: RunPolicy) -> GridClock:
    start, round_s = experiment.clock.start, parse_duration(experiment.clock.round)
    if start == "wall":
        return GridClock(float(math.ceil(time.time())), round_s, wall=policy.real_time)
    zone = time_zone(experiment.fleet.timezone or home_time_zone(first_signal) or "UTC")
    moment = start if isinstance(start, datetime) else datetime.combine(start, time_of_day())
    return GridClock(moment.replace(tzinfo=moment.tzinfo or zone).timestamp(), round_s)


def _check_coverage(signal: Signal, clock: GridClock, rounds: int) -> None:
    start, end = clock.interval(0, rounds)
    require(end < 32e9, "The run would end after the year 2980. Lower rounds or clock.round.")
    if signal.info.origin == "service" and not clock.wall:
        raise Refused(f'{signal.info.label} is a live service, which needs a live run and clock.start = "wall".')
    if signal.info.origin == "trace":
        try:
            signal.actual(start, end)
            signal.forecast(start, end)
        except Uncovered as error:
            raise Refused(
                f"The run needs grid data from {format_time(start)} to {format_time(end)}, but {error} "
                "Move clock.start, lower rounds or clock.round, or give a longer trace."
            ) from error
