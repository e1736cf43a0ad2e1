"""How far a run has come, and the changes to that which the store must record."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.selection.base import StrategyState
from lowtide_coordinator.storage.arrivals import Arrival
from lowtide_coordinator.storage.flags import MAX_NAMED, DeviceProblem
from lowtide_core.accounting.ledger import Entry

# What a round's scores were taken on: "devices" is the data that they hold out, and "personal" the same with each
# device's own model. It is empty until a round is scored.
ScoredOn: TypeAlias = Literal["", "test", "validation", "devices", "personal"]
# How each device's score was found: on the coordinator for the final model, or as the device last reported it, for the
# model that it received, for its own, or from its training, where nothing is held out.
DeviceScoring: TypeAlias = Literal["final-model", "received-model", "own-model", "training"]


@dataclass(frozen=True)
class FinalScores:
    """What is scored as a run ends."""

    model: dict[str, float] = field(default_factory=dict)  # of the saved model, if the rounds did not score that
    devices: tuple[tuple[int, float], ...] = ()  # the run's metric, by device
    scoring: DeviceScoring = "final-model"
    problem: str = ""


@dataclass
class SecureSumState:
    """What outlasts a restart of a round's secure sums. Keys, shares and masked vectors do not."""

    ranged: list[int] = field(default_factory=list)  # the devices in the sum of ranges, once its unmasking has begun
    ranges: list[float] | None = None
    summed: list[int] = field(default_factory=list)  # the same for the sum of updates
    ended: bool = False
    failure: str = ""
    dropped: tuple[tuple[int, str], ...] = ()  # devices, each with the cause


@dataclass
class Progress:
    """Where a run stands. The fields that `__init__` takes are stored, and outlast a restart."""

    run: str  # its id
    incarnation: int = 0  # counts the coordinator's starts
    round: int = 0  # the open one; all before it are committed
    fleet_joined: bool = False  # the wait for devices before the first round is over
    selected: tuple[int, ...] | None = None  # None until the open round is scheduled
    previous: tuple[int, ...] = ()
    strategy_state: StrategyState = field(default_factory=dict)
    mode_state: bytes = b""  # a packed record that only the mode reads
    counted: bytes = b""  # under closed-form: a byte for each device, which is 1 once its sums are in the model
    validation: tuple[float, ...] = ()  # the latest accuracies
    scored: tuple[str, ...] = ()  # the names of the scores so far, in the order in which they came
    validated: tuple[str, ...] = ()  # the same for `validate`
    scored_on: ScoredOn = ""
    final: FinalScores = field(default_factory=FinalScores)
    grams: float = 0.0  # in the ledger so far
    epsilon: float = 0.0  # the largest of any device's so far, if the run has noise
    sums_left_out: int = 0  # the latest secure sums that were outliers, in a row
    ended: str = ""  # why no further round opens
    released: bool = False  # the final model is stored, and devices are told to send their last ledger rows
    finished: bool = False
    aborted: Literal["", "cancelled", "failed"] = ""  # it ended for good before its time, and only closes its ledger
    waiting: str = ""  # for whom, once a wait has grown long
    failed_rounds: int = 0  # the latest, in a row, in which every training failed
    overruns: tuple[float, ...] = ()  # the latest trainings' grams over their estimates, if the run has a budget
    rest_counted: dict[str, tuple[float, float]] = field(default_factory=dict)  # seconds and joules; see RestCounter
    # These are of the open round.
    open_s: float = 0.0  # for how long it had run when that was last noted
    problems: tuple[DeviceProblem, ...] = ()  # that came to light outside the mode
    secure_sums: SecureSumState = field(default_factory=SecureSumState)
    server_attempts: dict[str, int] = field(default_factory=dict)  # by the row's device and detail

    assigned_round: int = field(init=False, default=-1)  # the latest whose tasks have been assigned
    failure: str = field(init=False, default="")  # stops the run once the open round is committed
    hurried: bool = field(init=False, default=False)  # others wait for its devices, so it waits little for their rows
    unsaved: bool = field(init=False, default=True)

    def add_problem(self, problem: DeviceProblem) -> bool:
        """False if the round has it already, or has as many under its flag as are named."""
        alike = [known.device for known in self.problems if known.flag == problem.flag]
        if added := problem.device not in alike and len(alike) < MAX_NAMED:
            self.problems, self.unsaved = (*self.problems, problem), True
        return added


@dataclass(frozen=True)
class RoundRecord:
    """One committed round: who was selected, and how good the model then was."""

    round: int
    devices: tuple[str, ...]
    merged: int  # updates that reached the model
    seconds: float
    grams_estimated: float  # of the selected devices' training
    grams_random: float  # the same for as many devices drawn at random, in expectation
    accuracy: float | None = None
    loss: float | None = None
    validation_accuracy: float | None = None
    validation_loss: float | None = None
    flags: tuple[str, ...] = ()  # flags.py has their meanings
    metrics: dict[str, float] = field(default_factory=dict)  # every score, validation_NAME, and the mode's own
    problems: tuple[DeviceProblem, ...] = ()  # the devices behind the flags, each with the cause
    not_numbers: tuple[str, ...] = ()  # the scores that were NaN or infinite, and so are not in `metrics`
    metric: str = ""  # the run's own; empty while it has none
    scored_on: ScoredOn = ""
    arrivals: tuple[Arrival, ...] = ()  # where tasks outlast rounds
    wasted: tuple[tuple[int, str], ...] = ()  # tasks that brought the model nothing, by their own round and device

    def __post_init__(self) -> None:
        """Earlier releases stored these four in their fields alone."""
        for name in ("accuracy", "loss", "validation_accuracy", "validation_loss"):
            if name not in self.metrics and (value := getattr(self, name)) is not None:
                object.__setattr__(self, "metrics", self.metrics | {name: value})


@dataclass(frozen=True)
class Changes:
    """What one event changed. It is stored together or not at all."""

    devices: list[DeviceRecord]
    entries: list[Entry]
    progress: Progress | None
    rounds: list[RoundRecord]
