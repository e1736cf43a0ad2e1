"""Agents that report, a coordinator and a collector, on the virtual clock."""

import itertools

import pytest

from device_agent.health.agent import ReportingAgent
from device_agent.health.log import DeviceLog
from device_agent.health.reporter import Reporter
from device_agent.health.sensors import Sensors
from device_agent.meters import Place
from device_agent.runtime.agent import Agent
from device_agent.runtime.state_dir import StateDir
from lowtide.monitoring import ledgers
from lowtide.monitoring.collector import Collector
from lowtide.monitoring.store import open_store
from lowtide_core.learning.backends.software import Software
from lowtide_core.protocol import topics, wire
from lowtide_core.protocol.health import Health
from lowtide_core.protocol.messages import CheckIn
from lowtide_core.runtime import events
from lowtide_core.runtime.machine import Machine
from tests.support import read_csv
from tests.support.simulation import World, fault_free_hash, model_hash
from tests.support.stand_ins.meters import write_tree
from tests.support.testbeds.lan import make_testbed

NAME = "device-0"


class Listener(Machine):
    """Puts a collector on the bus."""

    def __init__(self, collector):
        super().__init__("_status", 1, lambda *_: None)
        self.collector = collector
        self.port.emit(events.Connect((topics.health("+"),)))

    def handle(self, event, now):
        if not isinstance(event, events.Received):
            return super().handle(event, now)
        self.collector.receive(event.topic, bytes(wire.encode(event.message)), now)
        return [events.Publish(topics.down(name), wire.encode(ask)) for name, ask in self.collector.flush().items()]

    def on_connected(self):
        pass

    def answer(self, sender, request, body):
        raise NotImplementedError


class Lab:
    """One device of a World reports. `actions` has all that it did, as a list for each event."""

    def __init__(self, folder, store, testbed):
        self.world, self.store, self.testbed = World(folder, settings={"fleet.share_details": True}), store, testbed
        self.home, self.actions = StateDir(folder / "home"), []
        self.place = Place(sysfs=write_tree(folder, {"class/thermal/thermal_zone0/temp": 47000}), android=False)
        self.world.start(topics.COORDINATOR, *list(self.world.devices)[1:])

    def start_agent(self, shares=("health", "logs", "ledger")):
        world, state = self.world, self.home.load()
        log = DeviceLog(self.home.folder, clock=lambda: world.bus.now)
        self.reporter = Reporter(shares, log, Sensors(self.place), self.home.ledger, Software("armv7l"))
        parts = world.devices[NAME], state, world.disks[NAME].blobs, world.rng.randrange(1, 1 << 31)
        agent = ReportingAgent(self.reporter, *parts) if shares else Agent(*parts)
        handle = agent.handle
        agent.handle = lambda event, now: self.actions.append((now, done := handle(event, now))) or done
        world.nodes[NAME] = world.bus.add(agent, self.home.save)

    def start_collector(self):
        return self.world.bus.add(Listener(Collector(self.testbed, self.store)))

    def idle(self, seconds):
        end = self.world.bus.now + seconds
        self.world.bus.at(end, lambda: None)
        self.world.run(lambda: self.world.bus.now >= end)

    def collected(self):
        ledgers.export(self.store, self.testbed.path / ledgers.FILE)
        return read_csv(self.testbed.path / ledgers.FILE)


def sent(actions, kind):
    return [a for a in actions if isinstance(a, events.Publish) and isinstance(a.packet.message, kind)]


@pytest.fixture
def lab(tmp_path):
    testbed = make_testbed(tmp_path, NAME)
    with open_store(testbed) as store:
        lab = Lab(tmp_path, store, testbed)
        yield lab
        lab.world.store.close()


def test_reports_add_no_connection_and_no_wake_and_are_in_the_runs_ledger(lab, tmp_path):
    (tmp_path / "plain").mkdir()
    plain = Lab(tmp_path / "plain", None, None)
    plain.start_agent(shares=())
    lab.start_agent(("health", "logs"))
    times, uploaded = [], []
    for each in (plain, lab):
        each.world.run()
        closed = next(
            i for i, (_, done) in enumerate(each.actions) if any(a.packet.message.closed for a in sent(done, CheckIn))
        )
        in_run = [(now, done) for now, done in each.actions[:closed] if done]
        times.append([(now, type(a)) for now, done in in_run for a in done if a not in sent(done, Health)])
        uploaded.append(sum(row.bytes for row in each.world.store.ledger() if row.device == NAME))
    reports = [(a, done) for _, done in in_run for a in sent(done, Health)]
    plain.world.store.close()

    kinds = (events.Connect, events.Disconnect, events.Publish)
    assert [t for t in times[0] if t[1] in kinds] == [t for t in times[1] if t[1] in kinds]
    assert len(reports) > 1 and all(sent(done, CheckIn) for _, done in reports)
    after_joining = sum(wire.link_bytes(a.topic, len(a.packet)) for a, _ in reports[1:])
    assert uploaded[1] - uploaded[0] == pytest.approx(after_joining, abs=8)  # a larger count may take a byte more
    assert model_hash(lab.world) == fault_free_hash("fa-d", "ca-fcs")


def test_an_idle_device_reports_once_a_minute_and_little(lab):
    lab.start_agent(("health", "logs"))
    lab.world.run()
    lab.idle(5)
    lab.actions.clear()
    lab.idle(600)
    reports = [(now, a) for now, done in lab.actions for a in sent(done, Health)]
    assert {round(later[0] - earlier[0]) for earlier, later in itertools.pairwise(reports)} == {60}
    assert len(reports) == 10 and max(len(a.packet) for _, a in reports) < 220


def test_a_flood_of_errors_is_sent_at_most_every_two_seconds(lab):
    lab.start_agent()
    lab.start_collector()
    lab.world.run()
    lab.idle(5)
    lab.actions.clear()
    for number in range(100):
        lab.reporter.say(f"Round {number}: it broke")
        lab.world.bus._feed(lab.world.nodes[NAME], events.Tick())
        lab.idle(0.1)
    lab.idle(2)
    assert sum(len(sent(done, Health)) for _, done in lab.actions) <= 7
    assert sum(line.error for line in lab.store.log(NAME)) == 100
    assert lab.store.device(NAME).error == "Round 99: it broke"


def test_a_collector_that_was_down_catches_up_on_the_log_the_ledger_and_the_versions(lab):
    lab.start_agent()
    lab.world.run(lambda: lab.world.round >= 3)
    lab.world.crash(NAME)
    lab.start_agent()
    lab.world.run()
    lab.idle(5)
    for _ in range(2):  # the second is a restart, which must add nothing
        collector = lab.start_collector()
        lab.idle(61)
        lab.world.bus.kill(collector)
        own = read_csv(lab.home.ledger)
        assert len(own) > 5 and lab.collected() == [row | {"device": NAME} for row in own]
        assert [line.text for line in lab.store.log(NAME)] == ["Joining run 5eed.", "Run 5eed has finished."]
    assert all(row["run"] == "5eed" and row["start"] and row["end"] and row["recorded"] for row in own)
    health = lab.store.device(NAME)
    assert (health.software.architecture, health.readings["temperature_celsius"].value) == ("armv7l", 47)


def test_the_ledger_is_collected_as_soon_as_the_run_ends(lab):
    lab.start_agent()
    lab.start_collector()
    lab.world.run()
    lab.idle(1)
    assert len(lab.collected()) == len(read_csv(lab.home.ledger))


def test_only_a_device_that_shares_its_details_says_how_long_it_sleeps(lab):
    said = {}
    for shares in (("health",), ("health", "details")):
        lab.start_agent(shares)
        lab.world.run(lambda: lab.world.nodes[NAME].machine._awake and lab.world.nodes[NAME].machine._in_run)
        agent = lab.world.nodes[NAME].machine
        agent.port.emit(events.Disconnect(28_800.0))
        said[shares] = [a.packet.message.sleep_s for a in sent(agent.handle(events.Tick(), agent.port.now), Health)]
        lab.world.crash(NAME)
    assert list(said.values()) == [[], [28_800.0]]


def test_a_device_that_keeps_its_details_private_still_says_whose_code_it_runs(tmp_path):
    reporter = Reporter(("logs",), DeviceLog(tmp_path), Sensors(Place(tmp_path)), tmp_path / "ledger.csv", Software())
    reporter.say(line := "Running this device's own code, and not the testbed's, for: workload.")
    assert [sent.text for sent in reporter.report(1).log] == [line]
