"""What an agent must remember across a kill or a cold boot."""

from dataclasses import dataclass, field

from device_agent.energy.estimator import Measured
from device_agent.energy.tally import Tally
from lowtide_core.accounting.ledger import Entry
from lowtide_core.protocol.messages import RunConfig, TaskResult

FORMAT = 2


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
    unrecorded_bytes: dict[str, int] = field(default_factory=dict)  # by "activity detail"
    idle_s: float = 0.0
    finished: bool = False
    upgrading: bool = False  # format 1 stored it, so its config must be sent again and its blobs converted
    tally: Tally | None = None  # where a meter is read through the whole run


@dataclass(slots=True)
class AgentState:
    """The contents of an agent's state file."""

    format: int
    run: RunState | None = None
    measured: Measured | None = None


@dataclass(slots=True)
class Changes:
    """What one event changed, to be stored before anything is sent."""

    state: AgentState
    entries: list[Entry]  # for the device's own ledger, with nothing held back
