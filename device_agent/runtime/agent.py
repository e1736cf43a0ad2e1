"""The agent's state machine: it wakes, checks in, does what is asked, and sleeps. It outlives a run."""

import math

from device_agent.config.device_config import DeviceConfig
from device_agent.runtime.client import RunClient
from device_agent.runtime.state import AgentState, Changes, RunState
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
from lowtide_core.runtime.calls import Declined
from lowtide_core.runtime.coroutines import Condition, Coroutine, wait
from lowtide_core.runtime.fetching import RETRY
from lowtide_core.runtime.machine import Machine
from lowtide_core.runtime.port import TrafficKind

_CHECK_IN_RETRY = Backoff(RETRY.first_s, 120.0)
_SILENCES = 2  # unanswered check-ins after which the coordinator counts as down
_LOGIN_BYTES = 200  # CONNECT with its token and will, SUBSCRIBE, their answers, and DISCONNECT


class Agent(Machine):
    """One device. `incarnation` is a number below 2**31 that differs at each start. `one_run` stops it after a run."""

    def __init__(
        self, device: DeviceConfig, state: AgentState, blobs: BlobStore, incarnation: int, *, one_run: bool = False
    ) -> None:
        super().__init__(device.name, incarnation, self._count_bytes)
        self._device, self._state, self._blobs = device, state, blobs
        self._incarnation, self._one_run = incarnation, one_run
        self._wake = Condition()
        self._sequence = self._awaited = 0  # of its latest check-in, and of the latest that needs an answer
        self._retries = self._unanswered = 0
        self._heard_at, self._poll_at = -math.inf, math.inf
        self._lease: Lease | None = None
        self._awake_since: float | None = None
        self._changed = self._has_worked = False
        self._outdated = ""  # why this release cannot read the coordinator's messages
        self._client = self._start_client() if state.run and not state.run.upgrading else None
        self.scheduler.start(self._wake_and_sleep())

    def _wake_and_sleep(self) -> Coroutine[None]:
        name, port = self._device.name, self.port
        will = events.Publish(topics.up(name), wire.encode(LastWill(self._incarnation)))
        connect = events.Connect((topics.down(name), topics.DISCOVER, topics.peer("+", name)), will)
        while True:
            port.emit(connect)
            self._awake_since, self._poll_at = port.now, math.inf
            while self._lease is None:
                if not (yield from wait(self._wake, self._poll_at)):
                    self._poll()
            lease, self._lease = self._lease, None
            self._count_awake_time()
            port.online, self._awake_since, self._changed = False, None, True  # it may wake by a cold boot
            port.emit(events.Disconnect(lease.seconds))
            yield from wait(None, port.now + lease.seconds)
            if self._client is not None:
                self._client.on_waking()

    def _poll(self) -> None:
        """The broker retains both of these topics, so what it holds comes at once."""
        self._unanswered += self.port.online and self._retries > 0
        if self._unanswered == _SILENCES and self._client is not None and self._client.can_run_offline:
            self.port.emit(events.Subscribe(topics.TABLE))
        elif self._unanswered == _SILENCES and self._heard_at == -math.inf:
            self.port.emit(events.Subscribe(topics.SCHEDULE))  # an older coordinator does not answer, but shows there
        self._check_in()

    def on_connected(self) -> None:
        self._count_bytes(topics.COORDINATOR, "control", _LOGIN_BYTES)
        if self._client is not None and not self._client.run.finished:
            self._client.ledger.record_connection()
        self._retries = self._unanswered = 0
        self._check_in()

    def count_received(self, sender: str, event: events.Received) -> None:
        if self._client is not None and not self._client.run.finished:
            self._client.ledger.count_received(sender, "payload" if event.body else "control", event.link_bytes)

    def on_message(self, sender: str, message: Message) -> None:
        match message if sender == topics.COORDINATOR else None:
            case Instructions() as instructions:
                self._outdated = ""
                self._on_instructions(instructions)
            case Discover():
                self._outdated, self._retries = "", 0
                self._check_in()
            case Schedule():
                self.port.emit(events.Unsubscribe(topics.SCHEDULE))
            case ScheduleTable() as table:
                self.port.emit(events.Unsubscribe(topics.TABLE))
                since = self.port.now
                if self._client is not None and self._unanswered >= _SILENCES:
                    self._client.run_offline(table, lambda: self._heard_at < since)
            case _:
                super().on_message(sender, message)

    def on_version_mismatch(self, sender: str, mismatch: wire.VersionMismatch) -> None:
        super().on_version_mismatch(sender, mismatch)
        if sender == topics.COORDINATOR and mismatch.version == PROTOCOL_VERSION:  # then it can read our check-ins
            self._outdated = mismatch.advice(sender, self.port.name)

    def answer(self, sender: str, request: Request, body: Coroutine[Blob]) -> Coroutine[Blob]:
        if self._client is None or self._client.runner is None:
            raise Declined(f"{self._device.name} is not ready")
        return self._client.runner.mode.answer(sender, request, body)

    def unsaved(self) -> Changes | None:
        if self._client is None or not (self._changed or self._client.ledger.unsaved or self._client.ledger.changed):
            return None
        if self._client.runner is not None:
            self._client.run.mode_state = self._client.runner.mode.pack_state()
        entries, self._client.ledger.unsaved, self._changed = self._client.ledger.unsaved, [], False
        self._client.ledger.changed = False
        return Changes(self._state, entries)

    def _on_instructions(self, instructions: Instructions) -> None:
        client = self._client
        if client is None or client.run.run != instructions.run:
            self._join(instructions)
            return
        if (instructions.incarnation, instructions.sequence) <= client.run.last_instructions:
            return
        client.run.last_instructions = instructions.incarnation, instructions.sequence
        self._count_awake_time()
        self._heard_at, self._unanswered = self.port.now, 0
        answered = self._awaited <= instructions.answers <= self._sequence and instructions.config is None
        if answered:
            self._retries, self._poll_at = 0, self.port.now + client.run.config.heartbeat_s
        self._has_worked |= not instructions.finished
        self._lease = client.follow(instructions, answered=answered)
        if client.done and self._awaited <= instructions.answers:
            self._changed, self._poll_at = True, math.inf  # the next coordinator sends a Discover
            if self._one_run and self._has_worked:
                self.port.emit(events.Stop())
        self._wake.notify_all()

    def _join(self, instructions: Instructions) -> None:
        state, config, round = self._state, instructions.config, instructions.round
        if config is None:
            self._check_in()
            return
        if state.run is not None and state.run.run == instructions.run:  # it is being upgraded
            state.run.config = config
        elif instructions.finished:
            return
        else:
            state.run = RunState(instructions.run, config, instructions.device_index, self._incarnation, round, round)
        if self._client is not None:
            self._client.leave()
        self._changed, self._awake_since, self._client = True, self.port.now, self._start_client()
        self._client.ledger.record_connection()
        self.notify(f"Joining run {instructions.run}.")

    def _start_client(self) -> RunClient:
        def save_and_check_in(quiet: bool) -> None:  # mere heartbeats are not saved: that would wear out an SD card
            self._changed = True
            self._check_in(quiet)

        return RunClient(self, self._device, self._state, self._blobs, save_and_check_in)

    def _check_in(self, quiet: bool = False) -> None:
        client = self._client
        self._sequence, self._lease = self._sequence + 1, None
        self._count_awake_time()
        if client is None or self._outdated:
            message = CheckIn(incarnation=self._incarnation, sequence=self._sequence, problem=self._outdated)
        else:
            message = client.check_in(self._incarnation, self._sequence, quiet=quiet)
        self.port.send(topics.COORDINATOR, message)
        if not quiet:
            heartbeat_s = client.run.config.heartbeat_s if client and not client.done else math.inf
            self._poll_at = self.port.now + min(_CHECK_IN_RETRY.delay_s(self._retries), heartbeat_s)
            self._awaited, self._retries = self._sequence, self._retries + 1
            self._wake.notify_all()

    def _count_awake_time(self) -> None:
        if self._awake_since is not None:
            if self._client is not None and not self._client.run.finished:
                self._client.run.idle_s += self.port.now - self._awake_since
            self._awake_since = self.port.now

    def _count_bytes(self, receiver: str, kind: TrafficKind, size: int) -> None:
        if self._client is not None and not self._client.run.finished:
            self._client.ledger.count_bytes(receiver, kind, size)
