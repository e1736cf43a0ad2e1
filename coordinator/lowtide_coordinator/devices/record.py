"""What the coordinator knows of one device. Only the methods here change it."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np

from lowtide_coordinator.accounting.cursor import LedgerCursor
from lowtide_coordinator.devices.states import CONNECTION, PARTICIPATION, Connection, DeviceEvent, Participation
from lowtide_core.accounting.coefficients import Coefficients
from lowtide_core.accounting.cost import Hardware
from lowtide_core.accounting.ledger import Entry
from lowtide_core.accounting.power import DevicePower
from lowtide_core.bundles.parts import REPLACEABLE
from lowtide_core.errors import require
from lowtide_core.learning.backends.software import Software
from lowtide_core.protocol.messages import (
    EVALUATE,
    PROBE,
    SEND_MODEL,
    CheckIn,
    Details,
    Estimates,
    Lease,
    Task,
    TaskResult,
)

DeviceStatus: TypeAlias = Literal["failing", "offline", "late", "training", "waiting", "asleep"]

_ABSURD_GRAMS = 1e15


@dataclass(slots=True, eq=False)
class DeviceRecord:
    """One device of the fleet. The fields that `__init__` takes are stored, and outlast a restart."""

    device_index: int
    name: str = ""  # empty until a device takes this index
    connection: Connection = "offline"
    participation: Participation = "joining"
    problem: str = ""  # why it cannot take part
    samples: int = 0
    details: Details | None = None
    hardware: Hardware | None = None
    wake_lock: bool = False
    at_wall: bool = False
    on_shelf: bool = False
    estimates: Estimates | None = None
    until: int = 0  # its lease: it is not needed before this round
    lease_s: float = 0.0
    selected_in: int = -1  # the latest round for which it was selected
    began_in: int = -1  # the latest of those in which it began to train
    trainings: int = 0
    result: TaskResult | None = None  # accepted, and not yet committed
    probe: TaskResult | None = None  # likewise
    latest: TaskResult | None = None  # of its latest committed training
    ledger: LedgerCursor = field(default_factory=LedgerCursor)
    failures: int = 0  # of its latest tasks, in a row
    last_error: str = ""  # of the latest that failed
    lost: str = ""  # why it is thought to be offline
    at_work: bool = False  # as of its latest check-in
    missed_latest: bool = False  # whether its latest task's result came too late
    forgot: int = -1  # the latest round whose work it was found to have forgotten
    due: float = 0.0  # when its lease ends
    incarnation: int = 0  # of its latest check-in
    sequence: int = 0
    software: Software | None = None  # of a real device
    own_code: tuple[str, ...] = ()  # the parts of the run's code for which it has run a copy of its own
    releases: int = 0  # the noisy sums that its update has been in
    epsilon: float = 0.0  # that they come to
    stands_for: int = 1  # devices, itself among them; see DeviceRegistry
    left_cohort_of: int = 0  # devices, itself among them. The cohort's rows for fewer are not its own
    cohort_joules: float = 0.0  # its share of the cohort's rows
    reported_in: int = -1  # the latest round of a training after which it has reported all, its waiting included

    has_config: bool = field(init=False, default=True)
    valid_until: int = field(init=False, default=0)  # of its estimates
    _typical_power: DevicePower | None = field(init=False, default=None)
    _first: int = field(init=False, default=0)
    _grams: Sequence[float] = field(init=False, default=())

    def __post_init__(self) -> None:
        self._index_estimates()

    @property
    def active(self) -> bool:
        return self.participation == "active"

    @property
    def awake(self) -> bool:
        return self.connection == "awake"

    @property
    def uncommitted(self) -> bool:
        return self.result is not None or self.probe is not None

    @property
    def latest_training(self) -> TaskResult | None:
        """Unlike `latest`, this counts the open round."""
        result = self.result
        return result if result is not None and result.samples and not result.problem else self.latest

    def status(self, round: int) -> DeviceStatus:
        """Both states in one word, for `lowtide status` and the dashboard."""
        if self.lost:
            return "offline"
        if self.problem or self.failures:
            return "failing"
        if self.participation == "late":
            return "late" if self.began_in == self.selected_in >= 0 else "offline"
        if self.connection == "awake":
            return "training" if self.at_work or (self.began_in == round and self.result is None) else "waiting"
        return self.connection

    @property
    def trouble(self) -> str:
        """What is wrong with it now, in words. Empty if nothing is."""
        failing = f"its last {self.failures} task(s) failed: {self.last_error}" if self.failures else ""
        late = "it missed the deadline of its latest task" if self.missed_latest else ""
        late = "it missed a deadline, and has not reported since" if self.participation == "late" else late
        return "; ".join(filter(None, (self.lost, self.problem, failing))) or late

    def unreported_rows(self) -> list[Entry]:
        return [row.with_device(self.name) for row in self.ledger.unreported(self.began_in)]

    def estimate(self, round: int) -> float:
        index = round - self._first
        return self._grams[index] if 0 <= index < len(self._grams) else math.nan

    def apply(self, event: DeviceEvent) -> None:
        self.connection = CONNECTION[self.connection].get(event, self.connection)
        self.participation = PARTICIPATION[self.participation].get(event, self.participation)

    def on_check_in(self, message: CheckIn, run: str) -> None:
        self.apply("checks in")
        self.incarnation, self.sequence, self.has_config = message.incarnation, message.sequence, message.run == run
        self.until, self.lease_s, self.lost, self.at_work = 0, 0.0, "", message.at_work is not None

    def on_lost(self, cause: str) -> None:
        self.apply("loses its connection")
        self.lost = cause

    def on_outcome(self, error: str) -> None:
        """Of a task that it took on. An empty error is a success."""
        self.failures, self.last_error = self.failures + 1 if error else 0, error or self.last_error

    def on_late_result(self, result: TaskResult) -> bool:
        """Whether it tells of a new failure. A training that is timed out fails after its round has closed."""
        error = "" if result in (self.result, self.probe) or result.unavailable else result.problem
        if news := bool(error) and not (self.failures and error == self.last_error):
            self.on_outcome(error)
        return news

    def power(self, assumed: Callable[[], DevicePower], table: Coefficients) -> DevicePower:
        """As it told, or else what is typical of its hardware. `assumed` is for a device that has told neither."""
        if self.details is not None and self.details.power is not None:
            return self.details.power
        if self.hardware is None:
            return assumed()
        if self._typical_power is None:
            power = DevicePower.typical(self.hardware, table).under_wake_lock(self.wake_lock)
            power = power.with_efficiency(1.0) if self.at_wall else power
            self._typical_power = replace(power, metered=self.on_shelf, on_shelf=self.on_shelf)
        return self._typical_power

    def on_progress(self, message: CheckIn) -> None:
        """Takes in what a check-in says of this run."""
        self.samples, self.details = message.samples or self.samples, message.details or self.details
        self.software = message.software or self.software
        if message.own_code:
            self.own_code = tuple(part for part in REPLACEABLE if part in (*self.own_code, *message.own_code))
        told = message.hardware, message.wake_lock, message.at_wall, message.on_shelf or self.on_shelf
        if message.hardware is not None and told != (self.hardware, self.wake_lock, self.at_wall, self.on_shelf):
            (self.hardware, self.wake_lock, self.at_wall, self.on_shelf), self._typical_power = told, None
        if message.began_in == self.selected_in:
            self._count_training()
        if not (message.quiet or message.result or message.at_work):
            self.reported_in = message.began_in
        if message.round > self.selected_in:
            self.apply("catches up")

    def has_lost_state(self, message: CheckIn) -> bool:
        """True once for each loss: its files were deleted, or restored from a backup."""
        accepted = self.latest_training.round if self.latest_training else -1
        lost = message.lost_state or (message.completed is not None and message.completed < accepted)
        trained = max(accepted, self.ledger.last_training)
        if news := lost and trained > self.forgot:
            self.forgot = trained
        return news

    def on_problem(self, problem: str) -> None:
        """An empty one clears the last."""
        self.problem = problem
        if problem or self.estimates is not None:
            self.apply("reports a problem" if problem else "is ready")

    def on_closed(self, trainings: int) -> None:
        """`trainings` includes those that it began while the coordinator was down."""
        self.apply("sends its last ledger rows")
        self.trainings = max(self.trainings, trainings)

    def on_restart(self, now: float) -> None:
        """The lease is assumed to begin now. A problem is forgotten, since it may have been mended."""
        self.apply("loses its connection")
        self.due, self.problem, self.incarnation, self.sequence = now + self.lease_s, "", 0, 0

    def grant(self, lease: Lease, now: float) -> None:
        self.apply("is given a lease")
        self.until, self.lease_s, self.due = lease.until, lease.seconds, now + lease.seconds

    def select(self, round: int) -> None:
        self.selected_in = round

    def on_release(self, epsilon: float) -> None:
        self.releases, self.epsilon = self.releases + 1, epsilon

    def result_of(self, task: Task) -> TaskResult | None:
        result = self.probe if task.kind == PROBE else self.result
        return result if result is not None and result.key == task.key else None

    def accept(self, result: TaskResult) -> None:
        if result.problem and not result.unavailable:
            self.on_outcome(result.problem)
        if result.kind == PROBE:
            self.probe = result
            return
        self.result = result
        if result.samples and self.selected_in == result.round and not result.kind.startswith((SEND_MODEL, EVALUATE)):
            self._count_training()

    def discard_result(self) -> None:
        self.result = None

    def commit(self) -> None:
        if (latest := self.latest_training) is not None:
            self.latest = replace(latest, payload=None)
        self.result = self.probe = None

    def update_estimates(self, new: Estimates, round: int) -> None:
        """Lays new estimates over the old, and forgets those before `round`. Ignores them after a gap."""
        grams = np.frombuffer(new.grams, "<f8")
        require(not (np.isfinite(grams) & (abs(grams) > _ABSURD_GRAMS)).any(), "an estimate is out of range")
        old, kept = self.estimates, b""
        if old is None:  # it owes nothing for the rounds before it joined
            self.ledger.accounted_until = round
        if new.first > round:
            if old is None or not old.first <= round <= new.first <= old.first + len(self._grams):
                return
            kept = old.grams[8 * (round - old.first) : 8 * (new.first - old.first)]
        self.estimates = replace(new, first=round, grams=kept + new.grams[8 * max(0, round - new.first) :])
        self._index_estimates()

    def _count_training(self) -> None:
        """Once for each round in which it was selected."""
        if self.selected_in > self.began_in:
            self.began_in, self.trainings = self.selected_in, self.trainings + 1

    def _index_estimates(self) -> None:
        if self.estimates is not None:
            self._first, self.valid_until = self.estimates.first, self.estimates.valid_until
            self._grams = array("d", np.frombuffer(self.estimates.grams, "<f8").astype(float).tobytes())
