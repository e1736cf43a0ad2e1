"""The agent's state machine: it wakes, checks in, does what is asked, and sleeps. It outlives a run."""

import itertools
import math
from dataclasses import replace

from device_agent.config.device_config import DeviceConfig
from device_agent.runtime.client import RunClient
from device_agent.runtime.interruption import Interrupter
from device_agent.runtime.state import AgentState, Changes, RunState, SentEstimates, Session
from lowtide_core import PROTOCOL_VERSION
from lowtide_core.protocol import topics, wire
from lowtide_core.protocol.messages import (
    CheckIn,
    Discover,
    Instructions,
    LastWill,
    Lease,
    Message,
    Request,
    Schedule,
    ScheduleTable,
)
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime import events
from lowtide_core.runtime.backoff import Backoff
from lowtide_core.runtime.blob_store import BlobStore
from lowtide_core.runtime.calls import Declined, NotReady
from lowtide_core.runtime.coroutines import Condition, Coroutine, wait
from lowtide_core.runtime.fetching import RETRY
from lowtide_core.runtime.machine import Machine
from lowtide_core.runtime.port import TrafficKind

_CHECK_IN_RETRY = Backoff(RETRY.first_s, 120.0)
_SILENCES = 2  # unanswered check-ins after which the coordinator counts as down
_MAX_PAUSED = 3  # unfinished runs whose state a device keeps while it is in another
_LONG_LEASE_S = 60.0
_LONG_REAL_LEASE_S = 30.0  # so that a cancelled run hears from every device within a minute
_RESTART_S = 1.0  # of a simulated device that has dropped out
_LOGIN_BYTES = 200  # CONNECT with its token and will, SUBSCRIBE, their answers, and DISCONNECT


class Agent(Machine):
    """One device. `incarnation` is a number below 2**31 that differs at each start. `one_run` stops it after a run.

    `restarted` says that it replaces an agent which crashed, so that the run which that one was in counts as its own.
    """

    def __init__(
        self,
        device: DeviceConfig,
        state: AgentState,
        blobs: BlobStore,
        incarnation: int,
        *,
        one_run: bool = False,
        restarted: bool = False,
    ) -> None:
        super().__init__(device.name, incarnation, self._count_bytes)
        self._device, self._state, self._blobs = device, state, blobs
        self._incarnation, self._one_run = incarnation, one_run
        self._ledger_ids = itertools.count(incarnation, 1 << 31)
        restored, state.session = state.session, None
        self._session = restored or Session()
        self._wake = Condition()
        self._lease: Lease | None = None
        self._changed, self._has_worked, self._abandoned = False, restarted, False
        self._connects_silently = restored is not None and restored.wakes_at is None
        self._outdated = ""  # why this release cannot read the coordinator's messages
        self._client: RunClient | None = None
        self._interrupter = Interrupter()
        if restored is not None:
            self.counters = restored.counters
        if state.run and not state.run.upgrading:
            self._start_client(self._session.sent)
        self.scheduler.start(self._wake_and_sleep())

    @property
    def busy(self) -> bool:
        return self._client is not None and self._client.busy

    def handle(self, event: events.Event, now: float) -> list[events.Action]:
        self.port.now = now
        self._count_awake_time()  # first, since work that ends now is taken off that time, and the rest recorded
        actions = super().handle(event, now)
        if self._device.policy.real_devices:
            self._interrupter.follow(actions, now, busy=self.busy)
        return actions

    def snapshot(self) -> AgentState:
        """All that it is between two rounds of a replay. An agent started from this carries on as if never stopped."""
        sent = self._client.estimates.sent if self._client and self._client.estimates else None
        return replace(self._packed_state(), session=replace(self._session, counters=self.counters, sent=sent))

    def lose_connection(self) -> None:
        """As when its process is killed: the coordinator gets its will, and nothing more until it connects again."""
        self.port.emit(self._will())
        self.port.online, self._lease = False, Lease(0, _RESTART_S)
        self._session.wakes_at = self.port.now + _RESTART_S
        self._wake.notify_all()

    def _will(self) -> events.Publish:
        return events.Publish(topics.up(self._device.name), wire.encode(LastWill(self._incarnation)))

    def _wake_and_sleep(self) -> Coroutine[None]:
        name, port, session = self._device.name, self.port, self._session
        connect = events.Connect((topics.down(name), topics.DISCOVER, topics.peer("+", name)), self._will())
        while True:
            if session.wakes_at is not None:
                yield from self._sleep(session.wakes_at, replace(connect, keepalive=False))
            port.emit(connect)
            if not self._connects_silently:
                session.awake_since, session.poll_at = port.now, None
            while self._lease is None:
                if not (yield from wait(self._wake, math.inf if session.poll_at is None else session.poll_at)):
                    self._poll()
            lease, self._lease = self._lease, None
            session.awake_since, session.wakes_at = None, port.now + lease.seconds
            port.online, self._changed = False, True  # it may wake by a cold boot
            port.emit(events.Disconnect(lease.seconds))

    def _sleep(self, until: float, listen: events.Connect) -> Coroutine[None]:
        """Through a long lease, a live device that does not suspend listens for a Discover, and sends nothing."""
        device, port, client = self._device, self.port, self._client
        assert client is not None
        long_s = _LONG_REAL_LEASE_S if device.policy.real_devices else _LONG_LEASE_S
        long = client.run.config.clock.wall or until - port.now > long_s
        if listens := long and device.policy.real_time and not (device.suspends and client.run.config.clock.wall):
            self._connects_silently = True
            self._count_connection()
            port.emit(listen)
        yield from wait(self._wake if listens else None, until)
        if listens:
            port.online = self._connects_silently = False
            port.emit(events.Disconnect())
        self._session.wakes_at = None
        client.on_waking()

    def _poll(self) -> None:
        """The broker retains both of these topics, so what it holds comes at once."""
        session = self._session
        session.unanswered += self.port.online and session.retries > 0
        if session.unanswered == _SILENCES and self._client is not None and self._client.can_run_offline:
            self.port.actions += map(events.Subscribe, self._retained(topics.TABLE))
        if session.unanswered >= _SILENCES:  # it shows a run that has finished, and a coordinator too old to answer
            self.port.actions += map(events.Subscribe, self._retained(topics.SCHEDULE))
        self._check_in()

    def _retained(self, topic: str) -> list[str]:
        """Where runs go side by side, each keeps a copy under its id."""
        return [topic] if self._client is None else [f"{topic}/{self._client.run.run}", topic]

    def on_connected(self) -> None:
        if self._connects_silently:
            self._connects_silently = False
        elif self._session.wakes_at is not None:  # it may have missed a Discover
            self._wake.notify_all()
        else:
            self._count_connection()
            self._session.retries = self._session.unanswered = 0
            self._check_in()

    def _count_connection(self) -> None:
        self._count_bytes(topics.COORDINATOR, "control", _LOGIN_BYTES)
        if self._client is not None and not self._client.run.finished:
            self._client.ledger.record_connection()

    def count_received(self, sender: str, event: events.Received) -> None:
        if self._client is not None and not self._client.run.finished:
            self._client.ledger.count_received(sender, "payload" if event.body else "control", event.link_bytes)

    def on_message(self, sender: str, message: Message) -> None:
        match message if sender == topics.COORDINATOR else None:
            case Discover() if self._session.wakes_at is not None:
                self._wake.notify_all()
            case Instructions() | Schedule() | ScheduleTable() if self._session.wakes_at is not None:
                pass  # it was sent before the lease began
            case Instructions() as instructions:
                self._outdated = ""
                self._on_instructions(instructions)
            case Discover():
                self._outdated, self._session.retries = "", 0
                self._check_in()
            case Schedule() as schedule:
                self.port.actions += map(events.Unsubscribe, self._retained(topics.SCHEDULE))
                if schedule.finished and self._client is not None and schedule.run == self._client.run.run:
                    self._abandoned = True
                    self._client.finish()
                    self._cut_work_short(self._client)
                    self._stop_if_done()
            case ScheduleTable() as table:
                self.port.actions += map(events.Unsubscribe, self._retained(topics.TABLE))
                session, heard_at = self._session, self._session.heard_at
                if self._client is not None and session.unanswered >= _SILENCES:
                    self._client.run_offline(table, lambda: session.heard_at == heard_at)
            case _:
                super().on_message(sender, message)

    def on_version_mismatch(self, sender: str, mismatch: wire.VersionMismatch) -> None:
        super().on_version_mismatch(sender, mismatch)
        if sender == topics.COORDINATOR and mismatch.version == PROTOCOL_VERSION:  # then it can read our check-ins
            self._outdated = mismatch.advice(sender, self.port.name)

    def answer(self, sender: str, request: Request, body: Coroutine[Blob]) -> Coroutine[Blob]:
        if self._client is None or self._client.runner is None:
            if sender == topics.COORDINATOR and self._client is not None and self._client.is_joining:
                raise NotReady
            raise Declined(f"{self._device.name} is not ready")
        return self._client.runner.mode.answer(sender, request, body)

    def unsaved(self) -> Changes | None:
        if self._client is None or not (self._changed or self._client.ledger.unsaved or self._client.ledger.changed):
            return None
        entries, self._client.ledger.unsaved, self._changed = self._client.ledger.unsaved, [], False
        self._client.ledger.changed = False
        return Changes(self._packed_state(), entries)

    def _packed_state(self) -> AgentState:
        if self._client is not None and self._client.runner is not None:
            self._client.run.mode_state = self._client.runner.mode.pack_state()
        return self._state

    def _on_instructions(self, instructions: Instructions) -> None:
        client, session = self._client, self._session
        if client is None or client.run.run != instructions.run:
            self._join(instructions)
            return
        if (instructions.incarnation, instructions.sequence) <= client.run.last_instructions:
            return
        config, restarted = client.run.config, instructions.incarnation > client.run.last_instructions[0]
        if restarted and instructions.round >= config.rounds and not instructions.finished:
            self._ask_for_config(client)
            return
        if config.clock.wall and instructions.clock_start != config.clock.start and not client.busy:
            client.leave()
            client.run.config = replace(config, clock=replace(config.clock, start=instructions.clock_start))
            client = self._start_client()
        client.run.last_instructions = instructions.incarnation, instructions.sequence
        session.heard_at, session.unanswered = self.port.now, 0
        answered = session.awaited <= instructions.answers <= session.sequence and instructions.config is None
        if answered:
            session.retries, session.poll_at = 0, self.port.now + config.heartbeat_s
        self._has_worked |= not instructions.finished
        self._lease = client.follow(instructions, answered=answered)
        if instructions.finished:
            self._cut_work_short(client)
        if session.awaited <= instructions.answers:
            self._stop_if_done()
        self._wake.notify_all()

    def _cut_work_short(self, client: RunClient) -> None:
        if client.runner is not None and client.busy and self._device.policy.real_devices:
            self._interrupter.interrupt(client.runner.context)
            self._changed = True

    def _ask_for_config(self, client: RunClient) -> None:
        """The run goes on past its last round, so it has been extended. A check-in with no run fetches the config."""
        if client.runner is not None and client.busy:
            client.runner.leave()  # it checks in once that work has ended and is recorded
        else:
            client.leave()
            self._client = None
            self._check_in()

    def _stop_if_done(self) -> None:
        """Where the coordinator has finished without this device's last rows, they stay in its own ledger."""
        if self._client is not None and (self._client.done or (self._abandoned and self._client.run.finished)):
            self._changed, self._session.poll_at = True, None  # the next coordinator sends a Discover
            self._wake.notify_all()
            if self._one_run and self._has_worked:
                self.port.emit(events.Stop())

    def _join(self, instructions: Instructions) -> None:
        state, config, round, client = self._state, instructions.config, instructions.round, self._client
        if config is None:
            self._check_in()
            return
        paused = next((run for run in state.paused if run.run == instructions.run), None)
        if state.run is not None and state.run.run == instructions.run:  # it is being upgraded, or extended
            state.run.config, state.run.last_instructions = config, (instructions.incarnation, instructions.sequence)
            state.run.finished &= instructions.finished
        elif instructions.finished and paused is None:
            return
        elif client is not None and client.runner is not None and client.busy:
            client.runner.leave()  # it checks in once that work has ended and is recorded
            return
        else:
            if client is not None:
                client.leave()
            left = [state.run] if state.run and not (client and (client.done or self._abandoned)) else []
            state.paused = [run for run in (*state.paused, *left) if run is not paused][-_MAX_PAUSED:]
            namespace = min(set(range(_MAX_PAUSED + 1)) - {run.namespace for run in state.paused})
            joined = instructions.run, config, instructions.device_index, 0, round, round
            state.run = paused or RunState(*joined, namespace=namespace)
        self._changed, self._abandoned, self._session.awake_since = True, False, self.port.now
        client = self._start_client()
        if state.run.finished:
            self._check_in()
        else:
            client.ledger.record_connection()
        self.notify(f"{'Returning to' if paused else 'Joining'} run {instructions.run}.")

    def _start_client(self, sent: SentEstimates | None = None) -> RunClient:
        def save_and_check_in(quiet: bool) -> None:  # mere heartbeats are not saved: that would wear out an SD card
            self._changed = True
            self._check_in(quiet)

        parts = self._device, self._state, self._blobs
        self._client = RunClient(self, *parts, save_and_check_in, next(self._ledger_ids), sent)
        return self._client

    def _check_in(self, quiet: bool = False) -> None:
        client, session = self._client, self._session
        if session.wakes_at is not None:
            return
        session.sequence, self._lease = session.sequence + 1, None
        if client is None or self._outdated:
            message = CheckIn(incarnation=self._incarnation, sequence=session.sequence, problem=self._outdated)
        else:
            message = client.check_in(self._incarnation, session.sequence, quiet=quiet)
        self.port.send(topics.COORDINATOR, message)
        if not quiet:
            heartbeat_s = client.run.config.heartbeat_s if client and not client.done else math.inf
            retry_s = min(_CHECK_IN_RETRY.delay_s(session.retries), heartbeat_s)
            session.poll_at = self.port.now + max(retry_s, self.port.least_timeout_s)
            session.awaited, session.retries = session.sequence, session.retries + 1
            self._wake.notify_all()

    def _count_awake_time(self) -> None:
        if (since := self._session.awake_since) is not None:
            if self._client is not None and not self._client.run.finished:
                self._client.run.idle_s += self.port.now - since
            self._session.awake_since = self.port.now

    def _count_bytes(self, receiver: str, kind: TrafficKind, size: int) -> None:
        if self._client is not None and not self._client.run.finished:
            self._client.ledger.count_bytes(receiver, kind, size)
