"""Listens to a testbed's devices, and stores what they say of themselves."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeAlias

from lowtide.monitoring import ledgers
from lowtide.monitoring.store import DeviceHealth, HealthStore, open_store
from lowtide.testbed.folder import Testbed
from lowtide_broker.access import STATUS
from lowtide_core import PROTOCOL_VERSION
from lowtide_core.errors import Refused
from lowtide_core.exits import say
from lowtide_core.limits import CHUNK_BYTES
from lowtide_core.mqtt import event_loop
from lowtide_core.mqtt.connection import Connection, Endpoint
from lowtide_core.protocol import topics, wire
from lowtide_core.protocol.health import LEDGER_PART_BYTES, Health, HealthRequest
from lowtide_core.protocol.messages import CheckIn, Discover, LastWill, Message
from lowtide_core.protocol.records import Malformed
from lowtide_core.runtime.events import Connect, Publish

MAX_MESSAGES = 32  # on one topic in one batch. More are dropped, like a model's chunks

_BATCH_S = 0.2
_CONNECT_S = 10.0

_Heard: TypeAlias = Message | Malformed


@dataclass
class Collector:
    """Turns batches of packets into stored records, and into requests for what it lacks. It does no networking."""

    testbed: Testbed
    store: HealthStore
    _pending: list[tuple[str, _Heard, float]] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)
    _enrolled: Collection[str] = ()
    _known: set[str] = field(default_factory=set)  # those that have sent a whole report, or been asked for one

    def receive(self, topic: str, payload: bytes, now: float) -> None:
        if len(payload) < CHUNK_BYTES and self._counts[topic] < MAX_MESSAGES:
            self._counts[topic] += 1
            try:
                message: _Heard = wire.decode(payload)[0]
            except Malformed as error:  # it still shows that the device is there
                message = error
            self._pending.append((topics.sender_of(topic), message, now))

    def flush(self) -> dict[str, HealthRequest]:
        """Stores the batch in one transaction. What a failure loses is asked for again after the next reports."""
        batch, self._pending, self._counts = self._pending, [], Counter()
        if any(name not in self._enrolled for name, _, _ in batch):
            self._enrolled = set(self.testbed.devices())
        requests = {}
        with self.store.writing():
            devices = {name: self.store.device(name) for name in {name for name, _, _ in batch} & set(self._enrolled)}
            for name, message, now in batch:
                if name in devices and (request := self._take_in(name, devices[name], message, now)):
                    requests[name] = request
            for name, device in devices.items():
                self.store.put(name, device)
        return {name: request for name, request in requests.items() if devices[name].next_wake is None}

    def _take_in(self, name: str, device: DeviceHealth, message: _Heard, now: float) -> HealthRequest | None:
        if isinstance(message, LastWill):
            device.lost |= device.incarnation in (0, message.incarnation)
            return None
        device.on_seen(now)
        if isinstance(message, wire.VersionMismatch) and message.version != PROTOCOL_VERSION:
            device.mismatch = message.advice(name, "the server")
        elif isinstance(message, CheckIn):
            device.on_check_in(message, now)
        return self._take_report(name, device, message, now) if isinstance(message, Health) else None

    def _take_report(self, name: str, device: DeviceHealth, report: Health, now: float) -> HealthRequest | None:
        device.on_report(report, now)
        log_from = ledger_from = None
        if "logs" in report.shares:
            self.store.put_log(name, report)
            if report.log_first > device.log_end:
                log_from = device.log_end
            else:
                device.log_end, device.log_at = report.log_end, now
        if "ledger" in report.shares:
            position, offset = device.ledger, report.ledger_offset
            moved = offset is not None and ledgers.add_rows(self.store, name, position, offset, report.ledger)
            goes_on = offset is None or (moved and len(report.ledger) == LEDGER_PART_BYTES)  # it may grow meanwhile
            if goes_on and report.ledger_bytes not in (0, position.offset) and position.rows < ledgers.MAX_ROWS:
                ledger_from = position.offset
        missed = name not in self._known and "health" in report.shares and report.software is None
        self._known.add(name)
        if log_from is None and ledger_from is None and not missed:
            return None
        return HealthRequest(log_from, ledger_from, b"" if ledger_from is None else device.ledger.before)


class _Session:
    """A collector on a connection of its own."""

    def __init__(self, collector: Collector, endpoint: Endpoint, notify: Callable[[str], None]) -> None:
        self._collector, self._notify, self._failure = collector, notify, ""
        self.problem = "The broker does not answer"
        self.heard: set[str] = set()
        self.asked: set[str] = set()  # for more, which has yet to come
        self.changed = asyncio.Event()
        self._batch: asyncio.TimerHandle | None = None
        self.connection = Connection(endpoint, Connect((topics.up("+"), topics.health("+"))), self)

    def on_up(self) -> None:
        self.problem = ""
        self.changed.set()

    def on_down(self) -> None:
        self.asked.clear()

    def on_trouble(self, text: str, *, shut_out: bool) -> None:
        self.problem = text
        self.changed.set()

    def on_payload(self, topic: str, payload: bytes) -> None:
        self._collector.receive(topic, payload, time.time())
        self.heard.add(name := topics.sender_of(topic))
        if topic == topics.health(name):
            self.asked.discard(name)
        self._batch = self._batch or asyncio.get_running_loop().call_later(_BATCH_S, self._flush)

    async def close(self) -> None:
        self.connection.close()
        with contextlib.suppress(asyncio.CancelledError):  # which is how it ends if it never connected
            await self.connection.finished
        if self._batch is not None:
            self._batch.cancel()
            self._flush()

    def _flush(self) -> None:
        self._batch, collector = None, self._collector
        try:
            for name, request in collector.flush().items():
                self.asked.add(name)
                self.connection.publish(Publish(topics.down(name), wire.encode(request)))
            ledgers.export(collector.store, collector.testbed.path / ledgers.FILE)
        except Exception as error:  # such as a full disk, or a file that a spreadsheet has locked
            if str(error) != self._failure:
                self._failure = str(error)
                self._notify(f"What the devices report cannot be stored: {error}")
        self.changed.set()


@contextlib.contextmanager
def collecting(testbed: Testbed, host: str | None, notify: Callable[[str], None]) -> Iterator[None]:
    """Collects on a thread until the block ends. It calls no device, and a failure of its own stops no run."""
    stop: Future[None] = Future()

    async def listen(endpoint: Endpoint) -> None:
        try:
            with open_store(testbed) as store:
                session = _Session(Collector(testbed, store), endpoint, notify)
                await asyncio.wrap_future(stop)
                await session.close()
        except Refused as error:
            notify(f"The devices' health is not collected. {error}")

    with testbed.spare_endpoint(STATUS, host) as endpoint:
        thread = threading.Thread(target=event_loop.run, args=(listen(endpoint),), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set_result(None)
            thread.join()


@dataclass(frozen=True)
class Discovery:
    """The devices that answered a request to check in, or why the broker could not be reached."""

    problem: str  # empty if the broker let us in
    heard: set[str]


def discover(testbed: Testbed, host: str | None, names: Collection[str], wait_s: float) -> Discovery:
    """Asks these devices to check in, and stores their reports. With no names, it only tries the broker."""

    async def ask(endpoint: Endpoint, store: HealthStore) -> Discovery:
        session = _Session(Collector(testbed, store), endpoint, say)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(session.changed.wait(), _CONNECT_S)
            for name in names:
                session.connection.publish(Publish(topics.down(name), wire.encode(Discover(""))))
            async with asyncio.timeout(wait_s):
                while names and not session.problem and (session.asked or not session.heard >= set(names)):
                    session.changed.clear()
                    await session.changed.wait()
        await session.close()
        return Discovery(session.problem, session.heard)

    with testbed.spare_endpoint(STATUS, host) as endpoint, open_store(testbed) as store:
        return event_loop.run(ask(endpoint, store))
