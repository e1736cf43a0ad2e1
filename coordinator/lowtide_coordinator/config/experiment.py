"""The experiment file, as records. Every key has a default; docs/reference/experiment.md explains them."""

import math
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import ClassVar, Literal, NamedTuple

from lowtide_coordinator.aggregation.optimizer import Aggregation
from lowtide_coordinator.config.fedbuff import FedBuffSettings
from lowtide_coordinator.config.fleet import Fleet
from lowtide_coordinator.config.selection import Selection
from lowtide_core.accounting.coefficients import Accounting, load_coefficients
from lowtide_core.bundles.contents import CodeSettings
from lowtide_core.compression.codecs import Compression
from lowtide_core.data.settings import Data
from lowtide_core.errors import require
from lowtide_core.file_ref import CodeOrName, TraceFile
from lowtide_core.grid.clock import Duration, parse_duration
from lowtide_core.learning.algorithms import CLOSED_FORM, AlgorithmSettings
from lowtide_core.learning.consensus import Consensus
from lowtide_core.learning.scores import Goal
from lowtide_core.learning.settings import FlowerSettings, Model, Reinforcement, TaskConfig, Training, WorkloadSettings
from lowtide_core.learning.split.protocol import CutPolicy
from lowtide_core.limits import MAX_ROUNDS
from lowtide_core.privacy.settings import Privacy
from lowtide_core.processes.watchdog import DEFAULT_TIMEOUT_S
from lowtide_profiles.grids import GridOrName


class ServerRatios(NamedTuple):
    """The server's energy as Savazzi et al. give it."""

    phi: float = 0.22
    beta: float = 0.05


@dataclass(frozen=True)
class Server:
    """The experiment's `[server]` table."""

    grid: GridOrName | float | None = None  # default: the fleet's first
    pue: float = 1.5
    meter: CodeOrName | None = None  # live runs only; default: its work is modelled
    phi: float | None = None  # a device's energy for a round of training, over the server's
    beta: float | None = None  # the energy of averaging, over the server's for a round of training

    def __post_init__(self) -> None:
        require(self.pue >= 1, "pue is at least 1.")
        require(min(self.ratios) >= 0 and self.phi != 0, "phi must be above 0, and beta not below it.")

    @property
    def ratios(self) -> ServerRatios:
        """As set, or else the paper's."""
        paper = ServerRatios()
        return ServerRatios(paper.phi if self.phi is None else self.phi, paper.beta if self.beta is None else self.beta)


@dataclass(frozen=True)
class Clock:
    """The experiment's `[clock]` table."""

    start: date | datetime | Literal["wall"] = date(2024, 1, 2)  # in the fleet's time zone, unless it has its own
    round: Duration = "1d"
    back_to_back: bool = False  # in a replay: the hardware is on only for as long as the rounds' work takes

    def __post_init__(self) -> None:
        parse_duration(self.round)
        require(self.start == "wall" or 1971 <= self.start.year < 3000, "start is out of range.")


@dataclass(frozen=True)
class Timing:
    """The experiment's `[timing]` table."""

    deadline: Duration | None = None  # default: 10 minutes on a testbed, the round on the wall clock, else a week
    quorum: float = 0.5  # of the scheduled updates; with fewer, the round leaves the model as it was
    join: Duration = "5m"  # how long the first round waits for the whole fleet
    horizon: int = 32  # the longest lease, in rounds
    timeout: Duration | None = None  # in real time, for users' code to make progress, as by ending a batch

    def __post_init__(self) -> None:
        for duration in (self.deadline or "1s", self.timeout or "1s", self.join):
            parse_duration(duration)
        require(0 <= self.quorum <= 1, "quorum is a share, from 0 to 1.")
        require(1 <= self.horizon <= 1000, "horizon must be from 1 to 1000.")

    def timeout_s(self, *, real_time: bool) -> float:
        """By default, a live device is not held for long by work that has missed its deadline."""
        if self.timeout is not None:
            return parse_duration(self.timeout)
        deadline_s = parse_duration(self.deadline) if self.deadline and real_time else DEFAULT_TIMEOUT_S
        return min(max(deadline_s, 20.0), DEFAULT_TIMEOUT_S)

    def quorum_of(self, scheduled: int) -> int:
        return max(1, math.ceil(self.quorum * scheduled - 1e-9))


@dataclass(frozen=True)
class Stop:
    """The `[stop]` table: a target for a score, or a budget of carbon or of privacy, that ends a run early."""

    loss: float | None = None
    accuracy: float | None = None
    grams: float | None = None
    target: float | None = None  # for the run's own metric
    mae: float | None = None
    mse: float | None = None
    rmse: float | None = None
    r2: float | None = None
    perplexity: float | None = None
    epsilon: float | None = None

    BUDGETS: ClassVar[tuple[str, ...]] = ("grams", "epsilon")  # the keys that are no targets

    def __post_init__(self) -> None:
        require(self.accuracy is None or 0 < self.accuracy <= 1, "accuracy is a share: above 0, and 1 at most.")
        require(self.grams is None or self.grams > 0, "grams must be above 0.")
        require(self.epsilon is None or self.epsilon > 0, "epsilon must be above 0.")

    @property
    def needs_validation(self) -> bool:
        """Whether it has a target, and so needs scores to monitor."""
        return self.target is not None or bool(self.by_metric)

    @property
    def by_metric(self) -> dict[str, float]:
        """The targets whose key names their metric."""
        others = *self.BUDGETS, "target"
        return {key: value for key, value in vars(self).items() if value is not None and key not in others}


@dataclass(frozen=True)
class SplitSettings:
    """The `[split]` table."""

    cut: int | CutPolicy = "carbon"  # the last block on the device, from 1, or how each device chooses it
    bill_idle_server: bool = False  # whether the server's wait for the devices counts
    server_idle_watts: float | None = None  # default: the share of a device's energy that Frohlich et al. found
    production: TraceFile | None = None  # of on-site power, for the devices of `run` and `replay`
    demand_response: TraceFile | None = None  # a schedule of reductions, likewise

    def __post_init__(self) -> None:
        require(isinstance(self.cut, str) or self.cut >= 1, "cut is the last block on the device, counted from 1.")
        require(0 <= (self.server_idle_watts or 0) <= 1e6, "server_idle_watts must be from 0 to a million.")


@dataclass(frozen=True)
class Experiment:
    """Every setting of a run."""

    seed: int = 0
    rounds: int = 20
    mode: str = "fa-d"
    recipe: str = "plain"
    metric: str | None = None  # default: the first of training.metrics, else accuracy, else the first of `evaluate`
    goal: Goal | None = None  # which way that is better; default: known for usual names
    notes: tuple[str, ...] = ()  # shown with the results
    accounting: Accounting | None = None  # default: the one that goes with `fleet.link`
    coefficients: dict[str, float | tuple[float, ...]] = field(default_factory=dict)
    data: Data = field(default_factory=Data)
    model: Model = field(default_factory=Model)
    training: Training = field(default_factory=Training)
    workload: WorkloadSettings = field(default_factory=WorkloadSettings)
    flower: FlowerSettings = field(default_factory=FlowerSettings)
    algorithm: AlgorithmSettings = field(default_factory=AlgorithmSettings)
    code: CodeSettings = field(default_factory=CodeSettings)
    selection: Selection = field(default_factory=Selection)
    aggregation: Aggregation = field(default_factory=Aggregation)
    compression: Compression = field(default_factory=Compression)
    privacy: Privacy = field(default_factory=Privacy)
    fleet: Fleet = field(default_factory=Fleet)
    server: Server = field(default_factory=Server)
    clock: Clock = field(default_factory=Clock)
    timing: Timing = field(default_factory=Timing)
    stop: Stop = field(default_factory=Stop)
    fedbuff: FedBuffSettings = field(default_factory=FedBuffSettings)
    consensus: Consensus = field(default_factory=Consensus)
    split: SplitSettings = field(default_factory=SplitSettings)
    reinforcement: Reinforcement = field(default_factory=Reinforcement)

    def __post_init__(self) -> None:
        require(1 <= self.rounds <= MAX_ROUNDS, f"rounds must be from 1 to {MAX_ROUNDS}.")
        self.data.check_rounds(self.rounds)
        load_coefficients(self.coefficients)
        require(
            self.fleet.blur != "all" or self.stop.grams is None,
            'stop.grams cannot be kept with totals that are rounded at random. Set fleet.blur = "rounds".',
        )
        require(self.mode == "fedbuff" or not self.fedbuff.order, 'fedbuff.order needs mode = "fedbuff".')
        require(
            self.selection.per_round <= self.fleet.devices,
            f"selection.per_round is {self.selection.per_round}, but the fleet has {self.fleet.devices} devices. "
            "Lower it, or raise fleet.devices.",
        )

    @property
    def server_grid(self) -> str | float:
        return self.fleet.grids[0] if self.server.grid is None else self.server.grid

    @property
    def is_one_shot(self) -> bool:
        return self.algorithm.name == CLOSED_FORM

    @property
    def task_config(self) -> TaskConfig:
        tables = self.data, self.model, self.training, self.reinforcement, self.workload
        return TaskConfig(self.seed, self.fleet.devices, *tables, flower=self.flower, head_only=self.is_one_shot)
