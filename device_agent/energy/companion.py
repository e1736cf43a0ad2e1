"""A meter that is not on its device: `lowtide meter` serves it, and the device calls it over the peer topics."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from device_agent.meters import THIS_DEVICE, Measurement, Meter, MeterLock
from lowtide_core.accounting.cost import Cost
from lowtide_core.mqtt.connection import Endpoint
from lowtide_core.mqtt.driver import ComputeThread, LiveDriver, new_incarnation
from lowtide_core.protocol import records, topics
from lowtide_core.protocol.messages import Request
from lowtide_core.protocol.records import Blob
from lowtide_core.protocol.topics import METER_SUFFIX
from lowtide_core.runtime import events
from lowtide_core.runtime.calls import Declined
from lowtide_core.runtime.coroutines import Cancelled, Condition, Coroutine, CoroutineHandle, compute, wait, wait_until
from lowtide_core.runtime.machine import Machine

COMPANION = "companion"  # what a device names as its meter

_START, _HOLD, _STOP = "meter-start", "meter-hold", "meter-stop"
_BUSY = b"busy"
_BUSY_RETRY_S = 1.0
_HOLD_S = 60.0  # a device at work says so this often
_SILENCE_S = 3 * _HOLD_S
_PRESENCE_S = 15.0  # for an answer that needs no meter
_ANSWER_S = 150.0  # for one that may take several slow commands


@dataclass(frozen=True)
class CompanionReading:
    """A companion's answer to a request to start or stop measuring."""

    cost: Cost
    cheap: bool
    idle_watts: float | None = None


class Companion:
    """A MeterReader that calls the device's companion."""

    name = COMPANION
    shared_as: str | None = THIS_DEVICE

    def __init__(self, device: str) -> None:
        self._party = device + METER_SUFFIX
        self.cheap = True  # until it says otherwise
        self.idle_watts: float | None = None
        self._holding: CoroutineHandle | None = None
        self._failure, self._began = "", 0.0

    def start(self, machine: Machine) -> Coroutine[None]:
        try:
            yield from self._call(machine, _HOLD, _PRESENCE_S)
            while (yield from self._call(machine, _START, _ANSWER_S)) == _BUSY:
                yield from wait(None, machine.port.now + _BUSY_RETRY_S)
            self._holding = machine.scheduler.start(self._hold(machine))
        except Declined as error:
            self._failure = f"{error}. Is `lowtide meter` running?"
        self._began = machine.port.now

    def stop(self, machine: Machine) -> Coroutine[Cost]:
        seconds, holding, self._holding = machine.port.now - self._began, self._holding, None
        if holding is not None:
            holding.cancel()
            try:
                answer = yield from _to_the_end(machine, self._call(machine, _STOP, _ANSWER_S))
                outcome = records.unpack(answer, CompanionReading)
                self.cheap, self.idle_watts = outcome.cheap, outcome.idle_watts
                return replace(outcome.cost, meter=f"{COMPANION}: {outcome.cost.meter[:100]}")
            except (Declined, records.Malformed) as error:
                self._failure = f"{error}."[:200]
        return Cost(None, seconds, "unknown", COMPANION, note=self._failure)

    def _hold(self, machine: Machine) -> Coroutine[None]:
        while True:
            yield from wait(None, machine.port.now + _HOLD_S)
            with contextlib.suppress(Declined):
                yield from self._call(machine, _HOLD, _HOLD_S)

    def _call(self, machine: Machine, subject: str, patience_s: float) -> Coroutine[Blob]:
        return machine.calls.call(self._party, subject, 0, deadline=machine.port.now + patience_s)


def _to_the_end(machine: Machine, call: Coroutine[Blob]) -> Coroutine[Blob]:
    """Late work is measured too. Its coroutine is cancelled, so it cannot wait, but it can still compute."""
    changed, ends = Condition(), list[Blob | Declined]()

    def apart() -> Coroutine[None]:
        try:
            ends.append((yield from call))
        except Declined as error:
            ends.append(error)
        changed.notify_all()

    machine.scheduler.start(apart())
    with contextlib.suppress(Cancelled):
        yield from wait_until(changed, lambda: ends)
    while not ends:
        yield from compute(lambda: time.sleep(0.02))
    if isinstance(ends[0], Declined):
        raise ends[0]
    return ends[0]


class MeterServer(Machine):
    """The companion's side. It serves its own device, and no other."""

    def __init__(self, name: str, meter: Meter, incarnation: int) -> None:
        super().__init__(name, incarnation, lambda *_: None)
        self._device, self._meter = name.removesuffix(METER_SUFFIX), meter
        self._lock = MeterLock(f"companion {meter.shared_as}")  # on one machine, its device holds the plain lock
        self._window: Measurement | None = None
        self._busy = False  # the meter is being started or stopped
        self._heard_at = 0.0
        self.port.emit(events.Connect((topics.peer(self._device, name),)))
        self.scheduler.start(self._watch())

    def on_connected(self) -> None:
        self.notify(f"Measuring {self._meter.covers} for {self._device}, with {self._meter.name}.")

    def answer(self, sender: str, request: Request, body: Coroutine[Blob]) -> Coroutine[Blob]:
        if sender != self._device or request.subject not in (_START, _HOLD, _STOP):
            raise Declined(f"{self.port.name} only measures {self._device}")
        self._heard_at = self.port.now
        if request.subject == _START:
            return (yield from self._start())
        if request.subject == _HOLD:
            return b""
        cost = yield from self._close()
        if cost is None:
            raise Declined(f"{self.port.name} was restarted, or lost touch, during the work")
        self.notify(f"Unknown. {cost.note}" if cost.joules is None else f"{cost.joules:.4g} J in {cost.seconds:.3g} s.")
        return records.pack(CompanionReading(cost, self._meter.cheap, self._meter.rest_watts))

    def _start(self) -> Coroutine[Blob]:
        yield from self._close()  # the device was restarted in the middle of a window
        if self._busy:
            return _BUSY
        self._busy = True
        if (yield from compute(self._lock.take)):
            self._window = yield from compute(lambda: Measurement(self._meter))
        self._busy = False
        return _BUSY if self._window is None else b""

    def _close(self) -> Coroutine[Cost | None]:
        window, self._window = self._window, None
        if window is None:
            return None
        self._busy = True
        cost = yield from compute(window.close)
        self._lock.release()
        self._busy = False
        return cost

    def _watch(self) -> Coroutine[None]:
        """A device that dies at work must not leave its phone faked as unplugged, or its meter taken."""
        while True:
            yield from wait(None, self.port.now + _HOLD_S)
            if self.port.now - self._heard_at >= _SILENCE_S and (yield from self._close()) is not None:
                self.notify(f"{self._device} fell silent, so its measurement was dropped.")


async def serve_meter(meter: Meter, endpoint: Endpoint, notify: Callable[[str], None]) -> None:
    """Until it is cancelled or revoked."""
    server = MeterServer(endpoint.username, meter, new_incarnation())
    await LiveDriver(server, endpoint, ComputeThread(), save=lambda _: None, notify=notify).run()
