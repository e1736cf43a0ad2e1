import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion

from device_agent.meters import ContinuousMeter, Energy, NotPermitted, Place, Readout, Unreadable
from device_agent.meters.support.plug_reports import dialect_of, parse_report
from device_agent.meters.support.polling import Poller, Sample, integrate
from lowtide_core.errors import Refused, require

PASSWORD = "LOWTIDE_PLUG_PASSWORD"

_EXAMPLE = "plug,kind=tasmota,topic=tasmota_1A2B3C,broker=mqtt://USER@HOST:1883"
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_COUNTER_STEPS = 200  # with fewer, or in less time, the counter is coarser than the power
_COUNTER_S = 600.0
_TIMEOUT_S = 35.0
_ANSWER_S = 10.0
_MAX_UNANSWERED = 3


def plug_joules(powers: list[Sample], totals: list[Sample], step_joules: float, began: float, ended: float) -> Energy:
    """From the counter if it moved by many steps and was not reset; otherwise from the power."""
    inside = [(at, joules) for at, joules in totals if began <= at <= ended]
    counts = [joules for _, joules in inside]
    if inside and counts == sorted(counts):
        counted, span_s = counts[-1] - counts[0], inside[-1][0] - inside[0][0]
        if counted >= _COUNTER_STEPS * step_joules and span_s >= max(_COUNTER_S, 0.9 * (ended - began)):
            return Energy(counted * (ended - began) / span_s, "from the plug's counter")
    return Energy(integrate(powers, began, ended))


class _Requests:
    """Where some plugs cannot be asked, each request to one is logged as an error, so it is soon left to report."""

    def __init__(self, clock: Callable[[], float], unasked_s: float) -> None:
        self._clock, self._unasked_s = clock, unasked_s
        self._open_since: float | None = None
        self._unanswered = 0

    def may_send(self) -> bool:
        if not self._unasked_s:
            return True
        now = self._clock()
        lost = self._open_since is None or now - self._open_since > self._unasked_s
        if due := lost and self._unanswered < _MAX_UNANSWERED:
            self._open_since = now
        return due

    def on_subscribed(self) -> None:
        """The answer to an earlier request may have come while nobody listened."""
        self._open_since = None

    def on_report(self) -> None:
        if (since := self._open_since) is not None:
            self._open_since, self._unanswered = None, self._unanswered + 1 if self._clock() - since > _ANSWER_S else 0

    def on_silence(self) -> None:
        """It may be one that answers after all, and was out of reach."""
        self._unanswered = 0


class Plug(ContinuousMeter):
    """A smart plug that reports over MQTT: Tasmota, Shelly or Zigbee2MQTT. It is asked, and never switched."""

    covers = "the wall socket"
    scope = "wall"
    shortest_s = 60.0

    def __init__(
        self,
        place: Place,
        kind: str = "tasmota",
        topic: str = "",
        broker: str = "",
        channel: int = 0,
        ca: str = "",
        period_s: float = 2.0,
        timeout_s: float | None = None,
    ) -> None:
        """`ca` is the certificate file for an mqtts:// broker that the system does not trust."""
        super().__init__(place)
        require(topic and broker, f"A plug needs its topic and its broker, as in {_EXAMPLE}.")
        require(not set(topic) & set("+#"), f"A plug's topic names one plug, so '{topic}' cannot hold + or #.")
        require(period_s > 0, "A plug's period_s must be above 0.")
        try:
            self._url = url = urlsplit(broker if "://" in broker else f"mqtt://{broker}")
            self._host, self._port = url.hostname or "", url.port or _PORTS[url.scheme]
        except (ValueError, KeyError):
            raise Refused(f"A plug's broker is an mqtt:// or mqtts:// address, as in {_EXAMPLE}.") from None
        require(url.password is None, f"A meter's words are stored with a run. Put the password in {PASSWORD}.")
        dialect = dialect_of(kind)
        self._listens = [text.format(topic=topic, channel=channel) for text in dialect.listens]
        self._asks = [(to.format(topic=topic), payload.format()) for to, payload in dialect.asks]
        self._channel, self._ca, self.step_joules = channel, ca, dialect.step_joules
        self.period_s = period_s
        self._timeout_s = max(_TIMEOUT_S, 2.5 * dialect.unasked_s) if timeout_s is None else timeout_s
        self.shortest_s = max(self.shortest_s, 3 * dialect.unasked_s)
        self._requests = _Requests(place.clock, dialect.unasked_s)
        self.shared_as = f"plug {self._host}:{self._port} {topic} {channel}"
        self._powers: list[Sample] = []
        self._totals: list[Sample] = []
        self._line = contextlib.ExitStack()
        self.watts()

    def start(self) -> None:
        self._line.enter_context(self._listening())

    def stop(self, began: float, ended: float) -> Energy:
        self._line.close()
        return plug_joules(self._powers, self._totals, self.step_joules, began, ended)

    def watts(self) -> float:
        with self._listening():
            return self._powers[-1][1]

    @contextlib.contextmanager
    def readouts(self) -> Iterator[Callable[[], Readout]]:
        def latest() -> Readout:
            del self._powers[:-1], self._totals[:-1]
            heard_at, watts = self._powers[-1]
            if self.place.clock() - heard_at > self._timeout_s:
                self._requests.on_silence()
                raise Unreadable(f"The plug has reported no power for over {self._timeout_s:g} s.")
            return Readout(watts, tuple(joules for _, joules in self._totals[-1:]))

        with self._listening():
            yield latest

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        """Entered once the plug has reported."""
        self._powers, self._totals = [], []
        answered, refusals = threading.Event(), list[str]()
        client = mqtt.Client(CallbackAPIVersion.VERSION2)

        def ask(*_: Any) -> None:
            for topic, payload in self._asks if self._requests.may_send() else ():
                client.publish(topic, payload)

        def on_connect(_: Any, __: Any, ___: Any, reason: Any, ____: Any) -> None:
            if reason.is_failure:
                refusals.append(str(reason))
                answered.set()
            else:
                client.subscribe([(topic, 0) for topic in self._listens])

        def on_message(_: Any, __: Any, message: mqtt.MQTTMessage) -> None:
            if not message.retain:  # which could be of any age
                self._hear(message.topic, bytes(message.payload))
            if self._powers:
                answered.set()

        def on_subscribe(*_: Any) -> None:
            self._requests.on_subscribed()
            ask()

        client.on_connect, client.on_subscribe, client.on_message = on_connect, on_subscribe, on_message
        self._connect(client)
        client.loop_start()
        asking = Poller(ask, self.period_s)
        try:
            if not answered.wait(self._timeout_s):
                self._requests.on_silence()
                raise Unreadable(
                    f"The plug reported no power on {self._listens[0]} within {self._timeout_s:g} s. "
                    "Check its kind and topic, and that its MQTT is turned on."
                )
            if refusals:
                raise NotPermitted(f"The plug's broker answered '{refusals[0]}'. Give USER@HOST, and set {PASSWORD}.")
            yield
        finally:
            asking.stop()
            client.disconnect()
            client.loop_stop()

    def _connect(self, client: mqtt.Client) -> None:
        if self._url.username:
            client.username_pw_set(self._url.username, os.environ.get(PASSWORD))
        try:
            if self._url.scheme == "mqtts":
                client.tls_set(self._ca or None)
            client.connect(self._host, self._port)
        except (OSError, ValueError) as error:
            raise Unreadable(f"The plug's broker at {self._host}:{self._port} cannot be reached: {error}.") from error

    def _hear(self, topic: str, payload: bytes) -> None:
        report, now = parse_report(topic, payload, self._channel), self.place.clock()
        if report.total_joules is not None:
            self._totals.append((now, report.total_joules))
        if report.watts is not None:
            self._requests.on_report()
            self._powers.append((now, report.watts))


METER = Plug
