from collections.abc import Callable
from dataclasses import dataclass, field, replace

from device_agent.availability.limits import WorkLimits
from device_agent.bundles.policy import CodePolicy
from device_agent.energy.estimator import EnergyEstimator
from device_agent.energy.lock_timer import LockTimer
from device_agent.runtime.learner import Learner
from lowtide_core.accounting.coefficients import Coefficients
from lowtide_core.accounting.power import DevicePower
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.errors import Refused, require
from lowtide_core.grid.round_intensity import ALL_HOURS, RoundIntensity
from lowtide_core.grid.signal import Signal
from lowtide_core.grid.timetable import Timetable
from lowtide_core.learning.backends.choice import Backends
from lowtide_core.learning.settings import LocalFiles
from lowtide_core.learning.workloads import open_workload
from lowtide_core.privacy.settings import BlurChoice
from lowtide_core.processes.watchdog import WATCHDOG
from lowtide_core.protocol.messages import RunConfig
from lowtide_core.runtime.policy import TESTBED, RunPolicy


@dataclass(frozen=True)
class DeviceConfig:
    """A device's grid, link, energy source, hours and consent, from its join file or from `[fleet]`."""

    name: str
    signal: Signal
    timezone: str
    link: str
    estimator: EnergyEstimator
    hours: Callable[[], tuple[int, ...]] = lambda: ALL_HOURS  # local; they may change as they are learnt
    unavailable_reason: Callable[[], str] = lambda: ""  # why it cannot train right now; it must answer at once
    allows: frozenset[str] = frozenset()  # what it may send: "details", "data", "activations"
    own: LocalFiles = field(default_factory=LocalFiles)
    policy: RunPolicy = TESTBED
    backends: Backends = field(default_factory=Backends, kw_only=True)
    simulated_learner: Learner | None = None  # the coordinator's own, for a simulated device
    code: CodePolicy | None = None  # if its owner accepts code from the testbed

    blur: BlurChoice = field(default="none", kw_only=True)
    suspends: bool = False  # whether the agent suspends it between rounds, on the wall clock
    wake_lock: bool = False  # whether something keeps it from suspending while the agent runs
    lock_timer: LockTimer | None = None  # where that is not all the time
    timetable: Timetable | None = None  # from a trace; it works only where that and its hours agree
    limits: WorkLimits = field(default_factory=WorkLimits)

    @property
    def shares_details(self) -> bool:
        return "details" in self.allows

    def intensity(self, config: RunConfig) -> RoundIntensity:
        return RoundIntensity.of(
            self.signal, config.clock, self.timezone, self.hours(), config.cleanest_hour, self.timetable
        )

    def power(self, config: RunConfig, table: Coefficients) -> DevicePower:
        power = self.estimator.power(table)
        if self.suspends and config.clock.wall and config.sleeps:
            power = replace(power, suspends=True, rest_watts=table["suspended_watts"].central)
        return power.under_wake_lock(self.wake_lock and not self.times_lock(config))

    def times_lock(self, config: RunConfig) -> bool:
        """Whether it reports how long its wake lock was held. Otherwise the coordinator counts all the run's time."""
        return self.lock_timer is not None and (not self.wake_lock or (config.clock.wall and config.sleeps))

    def check_consent(self, config: RunConfig, mode_needs: tuple[str, ...]) -> None:
        """The mode's needs are the device's own knowledge, so a coordinator cannot leave them out."""
        for need in (*config.needs, *mode_needs):
            require(need in self.allows, f"the run needs its {need}, and its join file does not set share_{need}")
        require(
            self.blur != "all" or not config.has_budget,
            'the run has a budget of grams, which needs a true total, and its join file sets blur = "all"',
        )
        if self.signal.info.origin != "constant" and config.marginal not in (None, self.signal.info.marginal):
            raise Refused(f"the run counts {'marginal' if config.marginal else 'average'} intensities, unlike its grid")

    def open_learner(self, config: RunConfig) -> Learner:
        WATCHDOG.timeout_s = config.timeout_s
        if self.simulated_learner is not None:
            return self.simulated_learner
        workload = open_workload(config.task_config.with_local_files(self.own, config.model_spec), config.model_spec)
        algorithm = config.algorithm.with_local_file(self.own.algorithm)
        spec, seed = algorithm.shared_spec(config.model_spec), config.task_config.seed
        return Learner(workload, UpdateCodec(spec, config.compression, seed, algorithm.extras_bytes), algorithm)
