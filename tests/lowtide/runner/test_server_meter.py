"""`server.meter`, on a stand-in whose joules are known."""

import time
from collections import Counter

import pytest

import lowtide
from device_agent.meters import CountingMeter, Energy, Place, Unreadable
from lowtide.runner.server_meter import open_server_meter
from lowtide_coordinator.aggregation.global_model import GlobalModel
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.rounds.pace import BackToBackPace
from lowtide_coordinator.server import Coordinator
from lowtide_core.errors import Refused
from lowtide_core.runtime.policy import TESTBED
from tests.support import run_tiny, tiny
from tests.support.simulation import ROUNDS, World

IDLE_WATTS, AVERAGING_WATTS, AVERAGING_S = 40.0, 25.0, 4.0


class Server(CountingMeter):
    """Its time passes only when it is spent."""

    name, covers, period_s, shortest_s = "rack", "the server", 1e6, 1.0
    seconds = joules = 0.0
    broken = False

    def __init__(self, place):
        super().__init__(Place(clock=lambda: Server.seconds))

    def counters_joules(self):
        if Server.broken:
            raise Unreadable("The cable is out.")
        return [Server.joules]

    @staticmethod
    def spend(seconds, watts=0.0):
        Server.seconds += seconds
        Server.joules += seconds * (IDLE_WATTS + watts)


@pytest.fixture
def rack(tmp_path, monkeypatch):
    aggregate = GlobalModel.aggregate

    def costly(*arguments):
        Server.spend(AVERAGING_S, AVERAGING_WATTS)
        return aggregate(*arguments)

    monkeypatch.setattr(GlobalModel, "aggregate", costly)
    (tmp_path / "rack.py").write_text(f"from {__name__} import Server as METER")
    return str(tmp_path / "rack.py")


def metered_ledger(folder, words, monkeypatch, after_opening=lambda: None):
    """The server's rows of a testbed's run, as joules by activity and source, and what the meter counted."""
    monkeypatch.setattr(time, "sleep", Server.spend)
    monkeypatch.setattr("lowtide.runner.server_meter.CpuTime.stop", lambda *_: Energy(0.001))
    world, before = World(folder, settings={"server.pue": 1.2}), Server.joules
    with open_server_meter(prepare(tiny({"server.meter": words}), TESTBED)) as meter:
        after_opening()
        parts = world.resolved, world.store.progress(), [], list(world.devices), world.blobs, BackToBackPace()
        world.nodes["coordinator"] = world.bus.add(Coordinator(*parts, meter=meter), world.store.apply)
        world.start(*world.devices).run()
    rows = [
        row for row in world.store.ledger() if row.activity in ("server", "infrastructure") or row.detail == "server"
    ]
    return rows, Server.joules - before


def joules_by(rows, *keys):
    sums = Counter()
    for row in rows:
        sums[tuple(getattr(row, key) for key in keys)] += row.joules
    return sums


@pytest.mark.parametrize("scope", ["cpu", "wall"])
def test_the_servers_work_is_what_its_meter_read_above_idle(tmp_path, monkeypatch, rack, scope):
    rows, counted = metered_ledger(tmp_path, f"{rack},scope={scope}", monkeypatch)
    sums, true_joules = joules_by(rows, "detail", "source"), ROUNDS * AVERAGING_S * AVERAGING_WATTS
    assert sums["computing", "measured"] == pytest.approx(true_joules)
    assert sums["pue", "modelled"] == pytest.approx(0.2 * true_joules, rel=1e-3)
    assert not sums["averaging", "modelled"]
    router = next(row for row in rows if row.activity == "infrastructure")
    assert router.joules / router.seconds == pytest.approx(10 if scope == "wall" else 15)
    if scope == "wall":
        assert sum(row.joules for row in rows if row.detail in ("computing", "server")) == pytest.approx(counted)


@pytest.mark.parametrize("scope", ["cpu", "wall"])
def test_work_that_the_meter_fails_on_is_modelled_from_its_cpu_time(tmp_path, monkeypatch, rack, scope):
    words, break_it = f"{rack},scope={scope},shortest_s=0", lambda: monkeypatch.setattr(Server, "broken", True)
    rows, _ = metered_ledger(tmp_path, words, monkeypatch, break_it)
    work = [row for row in rows if row.detail == "computing"]
    assert [(row.source, "The cable is out." in row.note) for row in work] == [("modelled", True)] * ROUNDS


def test_a_live_run_reads_the_meter_and_a_replay_says_that_it_does_not(tmp_path, rack):
    settings = {"server.meter": f"{rack},scope=wall,idle_watts={IDLE_WATTS}", "rounds": 1, "fleet.devices": 2}
    run_tiny(tmp_path / "run", settings | {"selection.per_round": 1, "selection.min_selections": 0}, "run")
    rows = list(lowtide.read(tmp_path / "run").ledger())
    assert joules_by(rows, "activity", "source")["server", "measured"] == pytest.approx(AVERAGING_S * AVERAGING_WATTS)
    assert not [row for row in rows if row.detail == "server"]  # the agents are behind that meter too
    replay = run_tiny(tmp_path / "replay", {"server.meter": "rapl"}, "dry-run")
    assert set(replay.sources["server"]) == {"modelled"} and any("server.meter" in note for note in replay.notes)


def test_a_meter_that_does_not_work_is_refused_before_the_folder_is_made(tmp_path):
    with pytest.raises(Refused, match="Did you mean 'rapl'"):
        run_tiny(tmp_path / "run", {"server.meter": "rapll"}, "run")
    assert not (tmp_path / "run").exists()
