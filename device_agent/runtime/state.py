"""What an agent must remember across a kill or a cold boot."""

from dataclasses import dataclass, field

from device_agent.energy.blur import Blur
from device_agent.energy.estimator import Measured
from device_agent.energy.intervals import MeterTotals
from lowtide_core.accounting.ledger import Entry
from lowtide_core.protocol.messages import TRAIN, Details, Estimates, RunConfig, TaskResult

FORMAT = 2


@dataclass(slots=True)
class Batch:
    """Ledger rows that the coordinator has not confirmed, under an id that no later row will have."""

    ledger_id: int
    first_entry: int
    entries: list[Entry]


@dataclass(slots=True)
class RunState:
    """The device's part in one run."""

    run: str
    config: RunConfig
    device_index: int
    ledger_id: int
    round: int  # the latest that it has heard of
    accounted_until: int  # rounds before this are in its ledger, as work or as sleep
    until: int = 0  # the round for which it was last told to wake
    last_instructions: tuple[int, int] = (0, 0)  # their incarnation and sequence number
    has_partition: bool = False  # its data came from the coordinator, and is in the blob store
    began_in: int = -1  # the latest round in which it began a scheduled training
    trainings: int = 0
    worked: int = -1  # the latest round in which it began any work
    attempts: dict[str, int] = field(default_factory=dict)  # in that round, by activity
    running: Entry | None = None  # the row to write if the work under way never ends
    result: TaskResult | None = None  # until the coordinator has it
    saved_rounds: tuple[int, ...] = ()  # those whose LocalState is in the blob store
    mode_state: bytes = b""  # a packed record that only the mode reads
    first_entry: int = 0
    entries: list[Entry] = field(default_factory=list)  # ledger rows that the coordinator has not confirmed
    sealed: list[Batch] = field(default_factory=list)  # those from before the agent last started. They go first
    unrecorded_bytes: dict[str, int] = field(default_factory=dict)  # by "activity detail"
    idle_s: float = 0.0
    finished: bool = False
    upgrading: bool = False  # format 1 stored it, so its config must be sent again and its blobs converted
    task_kind: str = TRAIN  # of the latest task that it began
    crash: str = ""  # why the agent's process died as it joined; it stays out of the run until it is started anew
    tally: MeterTotals | None = None  # where a meter is read through the whole run
    namespace: int = 0  # of its blobs
    completed: int = -1  # the latest round for which it had a result, other than a probe's
    lost_state: bool = False  # its LocalState was not in the blob store; until it has said so
    weight: float = 0.0  # of its latest training, if the workload is a user's own
    code_offer: bytes = b""  # the coordinator's signed offer of the run's code, after this device's nonce
    drawn: tuple[int, float] = (0, 0.0)  # a simulated battery's latest charge, by number, and the joules taken from it
    blur: Blur | None = None  # if it blurs its grams
    has_base: bool = False  # the download of the frozen layers is in its ledger


@dataclass(slots=True)
class SentEstimates:
    """What the coordinator has been told of a device's estimates, and what it has yet to confirm."""

    estimates: Estimates | None = None
    details: Details | None = None
    valid_until: int = 0
    confirmed_until: int = 0  # the coordinator holds estimates up to here that still stand
    renewed_for: int = -1
    made_in: int = 0  # the grid's present forecast stands from this round
    forecast_until: int = 0  # to this one
    empty_until: int = 0  # the estimates before this round say that its battery is too low


@dataclass(slots=True)
class Session:
    """What an agent holds in memory alone. Only a replay's snapshot stores it, so that resuming is not a crash."""

    sequence: int = 0  # of its latest check-in
    awaited: int = 0  # of the latest that needs an answer
    retries: int = 0
    unanswered: int = 0
    heard_at: float | None = None
    poll_at: float | None = None
    awake_since: float | None = None
    wakes_at: float | None = None
    counters: tuple[int, int] = (0, 0)  # see Machine.counters
    sent: SentEstimates | None = None


@dataclass(slots=True)
class AgentState:
    """The contents of an agent's state file."""

    format: int
    run: RunState | None = None
    measured: Measured | None = None
    paused: list[RunState] = field(default_factory=list)  # runs that it left unfinished for another, oldest first
    session: Session | None = None
    # On disk only: the rows that go into the device's own ledger next, and that file's size before them.
    pending_rows: bytes = b""
    pending_at: int = 0


@dataclass(slots=True)
class Changes:
    """What one event changed, to be stored before anything is sent."""

    state: AgentState
    entries: list[Entry]  # for the device's own ledger, with nothing held back
