"""Every message on the wire.

A check-in holds a device's whole relevant state, and instructions hold all that is wanted of it. So either
may be lost or repeated, and after any restart one exchange brings both sides up to date.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from lowtide_core.accounting.coefficients import Accounting
from lowtide_core.accounting.cost import Hardware, Scope
from lowtide_core.accounting.ledger import Activity, Entry
from lowtide_core.accounting.link import Link
from lowtide_core.accounting.power import DevicePower
from lowtide_core.compression.codecs import Compression
from lowtide_core.errors import require
from lowtide_core.grid.clock import GridClock
from lowtide_core.learning.algorithms.support import ResolvedAlgorithm
from lowtide_core.learning.backends.software import Software
from lowtide_core.learning.settings import RANDOM_FEATURES, TaskConfig
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.limits import MAX_ENTRIES, MAX_ESTIMATES, MAX_PAYLOAD_BYTES
from lowtide_core.privacy.settings import Privacy
from lowtide_core.protocol.health import Health, HealthRequest

# The kinds of task.
TRAIN = "train"
PROBE = "probe"  # evaluate the global model on the device's own data
EVALUATE = "evaluate"  # begins the kind of a Flower app's message that is no training
SEND_DATA = "send-data"
SEND_MODEL = "send-model"

# A device's answer to a task that it may not take. Only one that shares its details adds the reason.
UNAVAILABLE = "it is unavailable"
DROPPED_OUT = f"{UNAVAILABLE}: it dropped out, or its window ended"

PARTITION = "partition"  # the subject of the call by which a device asks for its data

MAX_EXTRA_BYTES = 1024  # that a mode may add to a task's result

Work: TypeAlias = tuple[int, Activity, int]  # the round, activity and attempt of its ledger row


@dataclass(frozen=True, slots=True)
class PayloadRef:
    """Names a payload that its sender is ready to send in chunks."""

    digest: bytes
    size: int
    shared: bool = False  # the chunks come on a topic that other receivers listen to as well

    def __post_init__(self) -> None:
        require(len(self.digest) == 32, "a digest has 32 bytes")
        require(0 <= self.size <= MAX_PAYLOAD_BYTES, "the payload is over the size limit")


@dataclass(frozen=True, slots=True)
class ChunkRequest:
    """Asks for chunks of a payload. With none listed, it asks for a marker behind all that was asked before."""

    digest: bytes
    sequence: int
    chunks: tuple[int, ...] = ()
    shared: bool = False


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a payload, whose bytes are the packet's body. An index of -1 is the marker."""

    digest: bytes
    index: int
    sequence: int = 0  # of the request that it answers


@dataclass(frozen=True, slots=True)
class Request:
    """A remote call. A body of more than one chunk goes as a payload."""

    call: int
    subject: str
    round: int
    step: int = 0
    payload: PayloadRef | None = None
    retry: bool = False  # it was sent before, so its body is left out
    weight: float | None = None  # of a neighbour's model in `cfa`, where that is not the whole number in `step`


@dataclass(frozen=True, slots=True)
class Response:
    """The answer to a Request."""

    call: int
    payload: PayloadRef | None = None
    declined: str = ""
    resend: bool = False  # only a retry of the request arrived, so its body is needed again


@dataclass(frozen=True)
class RunConfig:
    """What a device is told once, when it joins a run."""

    rounds: int
    clock: GridClock
    mode: str
    task_config: TaskConfig
    model_spec: ModelSpec
    compression: Compression
    pue: float
    sleeps: bool  # whether a device that is not needed disconnects
    horizon: int  # the longest lease, in rounds
    lookahead: int  # how many rounds past the present one the strategy reads
    heartbeat_s: float
    cleanest_hour: bool = False
    needs: tuple[str, ...] = ()  # what a device's owner must allow: "details", "data", "activations"
    marginal: bool | None = None  # the kind of intensity that the run counts; None if it has only constants
    counts_sleep: bool = True  # whether devices report each round without work as sleep, after Savazzi et al.
    accounting: Accounting = "savazzi"
    coefficients: dict[str, float] = field(default_factory=dict)  # those that the experiment overrides
    mode_settings: bytes = b""  # a packed record that only the mode reads
    timeout_s: float = 600.0  # in real time, for users' code to make progress
    algorithm: ResolvedAlgorithm = field(default_factory=ResolvedAlgorithm)
    has_budget: bool = False  # whether `stop.grams` is set
    privacy: Privacy = field(default_factory=Privacy)

    @property
    def base_bytes(self) -> int:
        """Of the frozen layers, if each device is counted as downloading them. Random ones are drawn from the seed."""
        task = self.task_config
        return self.model_spec.frozen_bytes * (task.head_only and task.model.name != RANDOM_FEATURES)


@dataclass(frozen=True, slots=True)
class Estimates:
    """Grams that one training would emit in each round from `first` on, as little-endian doubles.

    Infinity means unavailable, and NaN not forecast yet. Rounds before `valid_until` may be planned on these.
    """

    first: int
    valid_until: int
    grams: bytes
    awaits_forecast: bool = False  # they cannot be renewed before round `valid_until` opens
    made_in: int = 0  # the round whose forecast they rest on, where a trace is forecast from its past

    def __post_init__(self) -> None:
        require(self.first >= 0, "rounds count from 0")
        require(len(self.grams) % 8 == 0 and len(self.grams) <= 8 * MAX_ESTIMATES, "malformed estimates")


@dataclass(frozen=True, slots=True)
class Details:
    """A device's energy, grid and hours. It sends them only if its owner has turned on `share_details`."""

    profile: str
    joules: float  # of one training
    seconds: float
    link: Link
    grid: str
    timezone: str
    hours: tuple[int, ...]
    battery_joules: float | None = None
    power: DevicePower | None = None  # under the physical accounting
    idle_watts: float = 0.0  # these two are of its meter's latest reading
    scope: Scope = "app"

    def __post_init__(self) -> None:
        require(min(self.joules, self.seconds, self.idle_watts, self.battery_joules or 0) >= 0, "a figure is negative")
        require(len(self.hours) <= 24 and all(0 <= hour < 24 for hour in self.hours), "hours are from 0 to 23")


@dataclass(frozen=True, slots=True)
class Task:
    """One piece of work for one device. Its round and its kind identify it."""

    round: int
    kind: str
    model: PayloadRef | None = None
    scheduled: bool = True  # whether the strategy selected the device for it, so that it counts toward fairness
    settings: bytes = b""  # a packed record that only the mode reads

    @property
    def key(self) -> tuple[int, str]:
        return self.round, self.kind


@dataclass(frozen=True, slots=True)
class LastMerge:
    """A task's settings in `fa` and `fa-d`. A device undoes any later change to its algorithm's state."""

    round: int  # the latest in which its update was merged, or -1


@dataclass(frozen=True, slots=True)
class TaskResult:
    """What came of a task, or in `problem` why nothing did."""

    round: int
    kind: str
    samples: int = 0
    loss: float | None = None
    utility: float | None = None  # Oort's: samples times the root mean square of their losses
    accuracy: float | None = None
    payload: PayloadRef | None = None
    metrics: tuple[tuple[str, float], ...] = ()  # any others
    extra: bytes = b""  # which only the mode reads
    problem: str = ""
    weight: float | None = None  # in the average, where that is not `samples`, which is then this rounded up

    def __post_init__(self) -> None:
        require(self.weight is None or 0 < self.weight <= self.samples, "the weight is out of range")
        require(0 <= self.samples <= 10**9, "the sample count is out of range")
        require(self.accuracy is None or 0 <= self.accuracy <= 1, "an accuracy is from 0 to 1")
        require(len(self.metrics) <= 1024 and len(self.extra) <= MAX_EXTRA_BYTES, "too many metrics")

    @property
    def all_metrics(self) -> dict[str, float]:
        standard = {"loss": self.loss, "utility": self.utility, "accuracy": self.accuracy}
        return {name: value for name, value in standard.items() if value is not None} | dict(self.metrics)

    @property
    def unavailable(self) -> bool:
        """Whether the device may not take the task now, which is no failure."""
        return self.problem.startswith(UNAVAILABLE)

    @property
    def key(self) -> tuple[int, str]:
        return self.round, self.kind


@dataclass(frozen=True, slots=True)
class CheckIn:
    """A device's state, as it reports it to the coordinator."""

    run: str = ""  # empty until the device has a RunConfig
    incarnation: int = 0  # differs after each start of the agent
    sequence: int = 0
    round: int = 0  # the latest that the device has heard of
    began_in: int = -1  # the latest round in which it began a scheduled training
    at_work: Work | None = None  # if that row never comes, the work is recorded as unknown
    samples: int = 0
    estimates: Estimates | None = None
    details: Details | None = None
    hardware: Hardware | None = None  # sent with the estimates, so that the coordinator can model idle power
    wake_lock: bool = False
    at_wall: bool = False  # whether its figures hold its supply's loss
    on_shelf: bool = False  # see DevicePower
    ledger_id: int = 0  # entries are numbered from 0 under each id
    first_entry: int = 0
    entries: tuple[Entry, ...] = ()  # ledger rows that the coordinator has not confirmed
    result: TaskResult | None = None
    problem: str = ""  # why it cannot take part in this run
    closed: bool = False  # these are its last entries
    trainings: int = 0  # with the last entries: all that it began, also while the coordinator was down
    completed: int | None = None  # with the estimates: the latest round whose task it remembers having completed
    lost_state: bool = False  # what it kept between rounds is gone from its disk
    quiet: bool = False  # no answer is needed
    software: Software | None = None  # from a real device, with its estimates or its problem
    own_code: tuple[str, ...] = ()  # with the estimates: the parts of the run's code that it has its own copy of

    def __post_init__(self) -> None:
        require(len(self.entries) <= MAX_ENTRIES, "too many ledger entries")
        require(len(self.own_code) <= 8, "too many parts of code")
        require(0 <= self.first_entry <= 10**15 and 0 <= self.samples <= 10**9, "a count is out of range")


@dataclass(frozen=True, slots=True)
class Lease:
    """Permission to sleep: the device is not needed before round `until`, and checks in again after `seconds`."""

    until: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Instructions:
    """All that the coordinator wants of one device."""

    run: str
    incarnation: int  # counts the coordinator's starts
    sequence: int
    round: int
    answers: int = 0  # the sequence number of the latest check-in received
    ledger_id: int = 0
    recorded: int = 0  # how many of the device's ledger entries under that id are safely stored
    valid_until: int = 0  # of the estimates that the coordinator holds
    config: RunConfig | None = None
    device_index: int = 0  # sent with the config
    task: Task | None = None
    lease: Lease | None = None
    clock_start: float = 0.0  # when round 0 began, on the wall clock only. It moves if that clock is corrected
    elapsed_s: float = 0.0  # since then
    again: bool = False  # check in once more, now that you know the round
    finished: bool = False


@dataclass(frozen=True, slots=True)
class LastWill:
    """A device's MQTT will: its connection broke. It is a hint only, since a broker may publish it late."""

    incarnation: int


@dataclass(frozen=True, slots=True)
class Discover:
    """Asks every device that hears it to check in."""

    run: str


@dataclass(frozen=True, slots=True)
class Schedule:
    """Who is selected in the open round. The broker retains it."""

    run: str
    round: int
    devices: tuple[str, ...]
    finished: bool = False  # the coordinator takes no more ledger rows


@dataclass(frozen=True, slots=True)
class ScheduleTable:
    """A schedule that is fixed from the start. Round t takes row t modulo their number. The broker retains it."""

    run: str
    rounds: int
    devices: tuple[str, ...]
    rows: tuple[tuple[int, ...], ...]  # indices into `devices`


Message: TypeAlias = (
    ChunkRequest
    | Chunk
    | Request
    | Response
    | CheckIn
    | Instructions
    | LastWill
    | Discover
    | Schedule
    | ScheduleTable
    | Health
    | HealthRequest
)
