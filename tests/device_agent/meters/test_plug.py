import json
from types import SimpleNamespace

import pytest

from device_agent.meters import Measurement, NotPermitted, Place, Unreadable, open_meter, plug
from device_agent.meters.plug import plug_joules
from device_agent.meters.support.plug_reports import PlugReport, parse_report
from lowtide_core.errors import Refused
from tests.support.stand_ins.meters import Clock, manifest, tasmota_plug


def tasmota(watts, amperes, factor):
    return json.dumps({"ENERGY": {"Power": watts, "Voltage": 230, "Current": amperes, "Factor": factor}})


@pytest.mark.parametrize(
    ("topic", "payload", "channel", "report"),
    [
        ("tele/a/SENSOR", '{"ENERGY": {"Power": [3, 4], "Total": 2}}', 1, PlugReport(4, None)),
        ("tele/a/SENSOR", '{"ENERGY": {"Power": [3, 4], "Total": [1, 2]}}', 1, PlugReport(4, 7.2e6)),
        (
            "a/status",
            '{"switch:0": {"apower": 1}, "switch:1": {"apower": 2, "aenergy": {"total": 1}}}',
            1,
            PlugReport(2, 3600),
        ),
        ("a/events/rpc", '{"params": {"pm1:0": {"aenergy": {"total": 2}}}}', 0, PlugReport(None, 7200)),
        ("shellies/a/relay/0/power", "4.5", 0, PlugReport(4.5)),
        ("shellies/a/relay/0/energy", "10", 0, PlugReport(None, 600)),
        ("tele/a/SENSOR", '{"ENERGY": {"Power": NaN}}', 0, PlugReport()),
        ("zigbee2mqtt/a", '{"power": null}', 0, PlugReport()),
        ("tele/a/SENSOR", tasmota(3, 0.03, 0.5), 0, PlugReport(pytest.approx(3.45))),
        ("tele/a/SENSOR", tasmota(3, 0.031, 0.5), 0, PlugReport(3.5)),
        ("tele/a/SENSOR", tasmota(3.0, 0.03, 0.5), 0, PlugReport(3)),
        ("tele/a/SENSOR", tasmota(3, 0.3, 0.5), 0, PlugReport(3)),
        ("tele/a/SENSOR", tasmota(228, 1, 0.99), 0, PlugReport(228)),
        ("a/status", "Offline", 0, PlugReport()),
    ],
)
def test_each_firmwares_units_are_known(topic, payload, channel, report):
    assert parse_report(topic, payload.encode(), channel) == report


def test_real_payloads_give_their_power_and_energy():
    for path, expected in manifest("smart_plug"):
        report, total_wh = parse_report(expected["topic"] or "", path.read_bytes()), expected["energy_total_wh"]
        assert report.watts == expected["power_w"], path
        assert report.total_joules == (None if total_wh is None else pytest.approx(3600 * total_wh)), path


@pytest.mark.parametrize(
    ("totals", "step_joules", "joules"),
    [([0, 3000, 7200], 3.6, 7200), ([0, 3600, 7200], 3600, 5000), ([9000, 0, 16_200], 3.6, 5000)],
    ids=["many steps", "few steps", "reset"],
)
def test_the_counter_is_believed_only_after_many_steps(totals, step_joules, joules):
    times = (0, 500, 1000)
    powers = [(at, 5) for at in times]
    assert plug_joules(powers, list(zip(times, totals, strict=True)), step_joules, 0, 1000).joules == joules


def test_a_plug_is_asked_and_each_fault_has_its_own_message(monkeypatch):
    with tasmota_plug(monkeypatch, 7.5) as words:
        assert open_meter(words).watts() == 7.5
        with pytest.raises(Unreadable, match="no power on tele/shelf/SENSOR"):
            open_meter(f"{words},topic=shelf,timeout_s=0.2")
        monkeypatch.setenv("LOWTIDE_PLUG_PASSWORD", "wrong")
        with pytest.raises(NotPermitted, match="LOWTIDE_PLUG_PASSWORD"):
            open_meter(words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plug", "needs its topic and its broker"),
        ("plug,topic=#,broker=127.0.0.1", "names one plug"),
        ("plug,topic=a,broker=http://127.0.0.1", "mqtt:// or mqtts://"),
        ("plug,topic=a,broker=lab:hunter2@127.0.0.1", "^[^2]*Put the password in LOWTIDE_PLUG_PASSWORD"),
        ("plug,topic=a,broker=127.0.0.1,kind=shely", "Did you mean 'shelly'"),
    ],
)
def test_wrong_words_are_refused_before_any_connection(words, message):
    with pytest.raises(Refused, match=message):
        open_meter(words)


class ZigbeePlug:
    """Stands in for the MQTT client and all behind it. It draws 4 W, and a wait for it moves the clock."""

    def __init__(self, monkeypatch, *, answers):
        self.clock, self.answers, self.requests, self.heard = Clock(), answers, 0, False
        self.connect = self.disconnect = self.loop_stop = self.subscribe = lambda *_: None
        monkeypatch.setattr(plug.mqtt, "Client", lambda _: self)
        monkeypatch.setattr(plug, "threading", SimpleNamespace(Event=lambda: self))
        monkeypatch.setattr(plug, "Poller", lambda ask, _: setattr(self, "ask", ask) or SimpleNamespace(stop=int))

    def loop_start(self):
        self.heard = False
        self.on_subscribe()

    def publish(self, *_):
        self.requests += 1
        if self.answers:
            self.report()

    def report(self):
        self.on_message(0, 0, SimpleNamespace(topic="zigbee2mqtt/a", payload=b'{"power": 4}', retain=False))

    def set(self):
        self.heard = True

    def wait(self, seconds, *, in_full=False):
        until = self.clock.now + seconds
        while self.clock.now < until and (in_full or not self.heard):
            self.clock.now += 2
            self.ask()
            if self.clock.now % 60 == 0:
                self.report()
        return self.heard


@pytest.mark.parametrize(("answers", "requests"), [(False, range(1, 6)), (True, range(90, 99))])
def test_a_zigbee_plug_that_cannot_be_asked_is_measured_by_its_own_reports(monkeypatch, answers, requests):
    zigbee = ZigbeePlug(monkeypatch, answers=answers)
    meter = open_meter("plug,kind=zigbee2mqtt,topic=a,broker=127.0.0.1", Place(clock=zigbee.clock))
    window = Measurement(meter)
    zigbee.wait(meter.shortest_s, in_full=True)
    cost = window.close()
    assert cost.joules == 4 * cost.seconds > 0 and zigbee.requests in requests
