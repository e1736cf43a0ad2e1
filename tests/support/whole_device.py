"""Stand-in hardware with known idle, training and radio power, a meter that sees all of it, and a world of both."""

import uuid
from collections import Counter
from dataclasses import replace
from unittest import mock

from device_agent.energy.metered import LocalMeterReader, MeterEstimator, ShelfEstimator
from device_agent.meters import CountingMeter, Place, SampledMeter
from lowtide.simulation.fleet import build_fleet
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.storage.description import describe
from lowtide_core.protocol import wire
from lowtide_core.runtime import events
from lowtide_core.runtime.policy import REPLAY, TESTBED
from tests.support import simulation, tiny

IDLE_WATTS, TRAINING_WATTS = 2.7, 3.9  # the second above the first
UP, DOWN, CONNECTION = 0.8, 0.3, 0.6  # J/MB, J/MB and J
COEFFICIENTS = {"coefficients.wifi_up": UP, "coefficients.wifi_down": DOWN, "coefficients.wifi_connection": CONNECTION}
EPOCH = 1.7e9


class Hardware:
    """Draws power for what its agent is seen to do, and knows nothing of ledgers."""

    def __init__(self, clock, stays_connected=False):
        self._stays_connected, self._radio_asleep = stays_connected, False  # it winds down during a training
        self.clock, self.radio, self.busy = clock, Counter(), []
        self.readings = []  # the instant and the joules of each

    def truth(self):
        training_s = sum(min(end, self.clock()) - start for start, end in self.busy)
        return self.radio + Counter(training=TRAINING_WATTS * training_s, idle=IDLE_WATTS * self.clock())

    def watch(self, agent):
        handle = agent.handle

        def watched(event, now):
            if isinstance(event, events.Received):
                self.radio["download"] += DOWN * event.link_bytes / 1e6
            actions = handle(event, now)
            for action in actions:
                if isinstance(action, events.Publish):
                    if self._radio_asleep and now >= self.busy[-1][1]:
                        self.radio["wake"], self._radio_asleep = self.radio["wake"] + CONNECTION, False
                    self.radio["upload"] += UP * wire.link_bytes(action.topic, len(action.packet)) / 1e6
                elif isinstance(action, events.Connect):
                    self.radio["wake"], self._radio_asleep = self.radio["wake"] + CONNECTION, False
                elif isinstance(action, events.Compute) and action.seconds:
                    self.busy.append((now, now + action.seconds))
                    self._radio_asleep = self._stays_connected
            return actions

        agent.handle = watched

    def halt(self):
        self.busy = [(start, min(end, self.clock())) for start, end in self.busy]


class Socket(CountingMeter):
    """Counts all that some hardware has ever drawn."""

    name, covers, scope, period_s, shortest_s = "socket", "the wall socket", "wall", 1e6, 0.0

    def __init__(self, place, *behind):
        super().__init__(place)
        self._behind = behind

    def counters_joules(self):
        joules = sum(sum(hardware.truth().values()) for hardware in self._behind)
        self._behind[0].readings.append((self._behind[0].clock(), joules))
        return [123_456 + joules]

    def watts(self):
        return IDLE_WATTS


class Shunt(SampledMeter):
    """Tells the idle power, and has no counter."""

    name, covers, scope, period_s, shortest_s = "shunt", "the board", "board", 1e6, 0.0

    def __init__(self, place, *behind):
        super().__init__(place)

    def watts(self):
        return IDLE_WATTS


class MeteredWorld(simulation.World):
    """Each device has a meter of its own, or else one for the `shelf`. A restarted agent opens its meter afresh."""

    def __init__(self, folder, settings, meter=Socket, shelf=False, **attributes):
        link = {} if "accounting" in settings else COEFFICIENTS
        resolved = prepare(tiny(link | {"timing.deadline": "3h", "fleet.devices": 3} | settings), TESTBED)
        parts = resolved, describe(resolved), build_fleet(replace(resolved, policy=REPLAY))
        with mock.patch.object(simulation, "marking_experiment", lambda *_: parts):
            super().__init__(folder)
        self.hardware = {name: Hardware(lambda: self.bus.now, not resolved.config.sleeps) for name in self.devices}
        self._meter, self._shelf, self._attributes = meter, shelf, attributes

    def start(self, *names):
        devices = [name for name in names or self.devices if name in self.devices]
        for name in devices:
            self.devices[name] = replace(self.devices[name], estimator=self._estimator(name))
        super().start(*names)
        for name in devices:
            self.hardware[name].watch(self.nodes[name].machine)
        return self

    def crash(self, name, downtime_s):
        if name in self.hardware:
            self.hardware[name].halt()
        super().crash(name, downtime_s)

    def rows(self, *names):
        return [e for e in self.store.ledger() if e.device in (names or self.devices) and e.activity != "server"]

    def counted(self, name):
        """The seconds and the joules between the meter's first reading and its last."""
        (began, first), *_, (ended, last) = self.hardware[name].readings
        return ended - began, last - first

    def _estimator(self, name):
        booted = self.bus.now  # a monotonic clock starts again
        place = Place(clock=lambda: self.bus.now - booted, wall_clock=lambda: EPOCH + self.bus.now)
        others = [hardware for other, hardware in self.hardware.items() if self._shelf and other != name]
        meter, profile = self._meter(place, self.hardware[name], *others), self.devices[name].estimator.profile
        vars(meter).update({"shared_as": uuid.uuid4().hex} | self._attributes)
        if self._shelf == "machines":
            meter.shelf = "lead" if name == "device-0" else "member"
            return ShelfEstimator(meter, profile)
        return MeterEstimator(LocalMeterReader(meter), profile)
