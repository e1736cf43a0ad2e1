"""An agent that also reports its health, on the connection that it has anyway."""

import math
from dataclasses import replace
from typing import Any

from device_agent.health.reporter import Reporter
from device_agent.runtime.agent import Agent
from lowtide_core.protocol import topics, wire
from lowtide_core.protocol.health import REPORT_EVERY_S, HealthRequest
from lowtide_core.protocol.messages import CheckIn, Discover, Message
from lowtide_core.runtime import events

_SOONEST_S = 2.0  # after a report, for one that has news
_LEDGER_EVERY_S = 3600.0  # in a run, whose traffic it adds to. Otherwise every report offers it


class ReportingAgent(Agent):
    """It sends nothing while it sleeps. In a run, a report leaves with a check-in, so it does not wake the radio.

    Its bytes are control traffic in the run's ledger. The other arguments are those of Agent.
    """

    def __init__(self, reporter: Reporter, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._reporter = reporter
        self._awake = self._in_run = False
        self._reported_at = self._ledger_offered_at = -math.inf
        self._request: HealthRequest | None = None

    @property
    def wake_at(self) -> float:
        timed = self._awake and self.port.online and (not self._in_run or self._reporter.has_new_error)
        return min(super().wake_at, self._due_at() if timed else math.inf)

    def on_message(self, sender: str, message: Message) -> None:
        if sender == topics.COORDINATOR and isinstance(message, HealthRequest):
            self._request = message
            return
        if sender == topics.COORDINATOR and message == Discover(""):  # from `lowtide status`
            self._request = HealthRequest()
        super().on_message(sender, message)

    def handle(self, event: events.Event, now: float) -> list[events.Action]:
        actions: list[events.Action] = []
        check_in_at = None
        for action in super().handle(event, now):
            match action:
                case events.Notice(text):  # logged here, so that it can leave with this very check-in
                    self._reporter.say(text)
                    continue
                case events.Connect(keepalive=keepalive):
                    self._awake = keepalive  # without pings, it only listens while it sleeps
                    self._refresh_sensors()
                case events.Publish(packet=wire.Packet(message=CheckIn() as check_in)):
                    check_in_at, in_run = len(actions), bool(check_in.run) and not check_in.closed
                    if self._in_run and not in_run:  # its ledger is whole, and can be collected
                        self._reported_at = min(self._reported_at, now - REPORT_EVERY_S)
                    self._in_run = in_run
                case events.Disconnect(sleep_s) if self._awake:
                    self._awake, self._request = False, None
                    tells_sleep = "details" in self._reporter.shares and sleep_s >= REPORT_EVERY_S
                    if tells_sleep or self._reporter.has_new_error:
                        actions.append(self._report(sleep_s))
            actions.append(action)
        if self._awake and self.port.online:
            may_send = check_in_at is not None or not self._in_run or self._reporter.has_new_error
            if self._request is not None or (may_send and now >= self._due_at()):
                # Ahead of the check-in, whose answer may end the connection, the run or a discovery.
                actions.insert(len(actions) if check_in_at is None else check_in_at, self._report())
        return actions

    def _due_at(self) -> float:
        news = self._reporter.has_new_error or self._reporter.has_new_lines
        return self._reported_at + (_SOONEST_S if news else REPORT_EVERY_S)

    def _report(self, sleep_s: float | None = None) -> events.Publish:
        report, now = self._reporter.report(self._incarnation, self._request, sleep_s), self.port.now
        if self._in_run and self._request is None and now < self._ledger_offered_at + _LEDGER_EVERY_S:
            report = replace(report, ledger_bytes=0)
        elif sleep_s is None:
            self._ledger_offered_at = now
        publish = events.Publish(topics.health(self.port.name), wire.encode(report))
        self._request, self._reported_at = None, now
        self.port.count_bytes(topics.COORDINATOR, "control", self.port.link_bytes(publish))
        if sleep_s is None:
            self._refresh_sensors()
        return publish

    def _refresh_sensors(self) -> None:
        if self._awake and "health" in self._reporter.shares:
            self._reporter.sensors.refresh(busy=self.busy)
