"""Runs that are stopped for another, devices that lose their files or their leases, and waits that grow long."""

import copy
import math
from dataclasses import replace

import pytest

from device_agent.energy.estimator import EnergyEstimator
from lowtide_coordinator.rounds.pace import FixedPace
from lowtide_core.accounting.ledger import Entry
from lowtide_core.errors import Failed
from lowtide_core.protocol import topics
from lowtide_core.protocol.messages import CheckIn
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime import events
from lowtide_core.runtime.policy import TESTBED
from tests.support.fault_simulation import TroubledWorld, Troubles
from tests.support.simulation import DEVICES, ROUNDS, Faults, Marking, World, fault_free_hash, model_hash

HOURLY = {"clock.start": "wall", "clock.round": "1h", "fleet.window_hours": 24}


def trainings(world, name=None):
    return [e for e in world.store.ledger() if e.activity == "training" and name in (None, e.device)]


def problems(world, flag):
    return [(record.round, p.device) for record in world.store.rounds() for p in record.problems if p.flag == flag]


def with_real_devices(world):
    world.devices = {name: replace(device, policy=TESTBED) for name, device in world.devices.items()}
    return world


@pytest.mark.parametrize("mode", ["fa-d", "fa", "cfa"])
def test_a_run_that_is_stopped_for_another_keeps_every_row_and_its_model(tmp_path, mode):
    world = TroubledWorld(tmp_path, mode, "ca-fcs", Faults(), 0, Troubles(interleaved=True), None).start()
    world.run(until=lambda: world.round == ROUNDS // 2)
    world.serve("07e4")
    world.serve("5eed")
    began = sum(run == "5eed" for run, *_ in world.began)
    assert len(trainings(world)) == began >= ROUNDS * (DEVICES if mode == "fa" else 2)
    assert all(row.grams for row in trainings(world)) and model_hash(world) == fault_free_hash(mode, "ca-fcs")


def test_a_device_restored_from_a_backup_is_named_and_each_training_is_recorded_once(tmp_path):
    world = World(tmp_path, "fa").start()
    world.run(until=lambda: world.round == 2)
    backup = copy.deepcopy(world.disks["device-1"])
    world.run(until=lambda: world.round == 5)
    world.crash("device-1")
    world.disks["device-1"] = backup
    world.start("device-1").run()
    assert sorted(row.round for row in trainings(world, "device-1") if row.grams) == list(range(ROUNDS))
    assert problems(world, "state-lost") == [(5, "device-1")]


def test_a_device_whose_saved_tensors_were_deleted_goes_on_and_is_named(tmp_path):
    world = World(tmp_path, "cfa", "round-robin").start()
    world.run(until=lambda: world.round == 3)
    world.disks["device-0"].blobs.keep_only(())
    rounds = world.run().store.rounds()
    assert [record.merged for record in rounds] == [2] * ROUNDS and problems(world, "state-lost") == [(3, "device-0")]


def test_the_unscheduled_training_of_a_device_that_dies_is_unknown(tmp_path):
    world = World(tmp_path, "fa", "round-robin").start()
    world.run(until=lambda: world.nodes[COORDINATOR].machine.registry.devices[5].ledger.owed)
    world.crash("device-5")
    assert [(row.round, row.source) for row in trainings(world.run(), "device-5")] == [(0, "unknown")]


def test_a_stopped_run_counts_unreported_work_as_unknown_until_it_is_resumed(tmp_path):
    world = World(tmp_path).start()
    world.run(until=lambda: sum(d.trainings for d in world.nodes[COORDINATOR].machine.registry.devices) == 2)
    world.crash(COORDINATOR)
    world.store.suspend()
    assert [row.source for row in trainings(world)] == ["unknown"] * 2
    world.store.resume()
    assert [row.source for row in trainings(world.start(COORDINATOR).run())] == ["modelled"] * 2 * ROUNDS


@pytest.mark.parametrize(
    "row",
    [
        Entry(2, "training", grams=-30.0),
        Entry(2, "training", joules=20.0, grams=-0.01),
        Entry(2, "unattributed", joules=-1e9, grams=-30.0, boundary="extra"),
    ],
)
def test_negative_grams_are_counted_as_unknown(tmp_path, row):
    world = World(tmp_path).start()
    world.run(until=lambda: world.round == 2)
    lie = CheckIn("5eed", 7, 1, round=2, ledger_id=7, entries=(row,))
    world.bus._feed(world.nodes[COORDINATOR], events.Received(topics.up("device-5"), lie))
    ledger = list(world.run().store.ledger())
    assert min(e.grams or 0 for e in ledger) == 0 and sum(e.source == "unknown" for e in ledger) == 1
    assert problems(world, "impossible-energy") == [(2, "device-5")]


def test_a_grid_that_dips_below_zero_gives_negative_grams(tmp_path):
    days = "".join(f"2024-01-{day:02}T00:00Z,{-10 if day < 20 else 10}\n" for day in range(1, 31))
    (tmp_path / "north.csv").write_text("time,gCO2/kWh\n" + days)
    world = World(tmp_path, settings={"fleet.grids": (f"{tmp_path / 'north.csv'}#forecast=actual",)}).start().run()
    assert [row.grams_per_kwh for row in trainings(world)] == pytest.approx([-10] * 2 * ROUNDS)


def test_a_merge_that_is_done_again_is_the_servers_second_attempt(tmp_path):
    world = World(tmp_path).start()
    world.run(until=lambda: any(e.activity == "server" for e in world.store.ledger()))
    world.crash(COORDINATOR, downtime_s=1)
    assert [e.attempt for e in world.run().store.ledger() if (e.round, e.activity) == (0, "server")] == [0, 1]


def test_the_time_before_a_restart_counts_in_its_round(tmp_path):
    world = World(tmp_path, strategy="round-robin").start()
    world.run(until=lambda: world.round == 1)
    world.crash("device-2", downtime_s=200)
    world.bus.at(world.bus.now + 102, lambda: world.crash(COORDINATOR, downtime_s=8))
    assert world.run().store.rounds()[1].seconds == pytest.approx(200 - 8, abs=5)


def test_when_one_of_three_devices_dies_no_round_goes_empty_beside_a_sleeper(tmp_path):
    three = {"fleet.devices": 3, "selection.per_round": 1, "selection.max_selections": 20, "rounds": 20}
    for name in ("device-0", "device-1", "device-2"):
        (tmp_path / name).mkdir()
        world = World(tmp_path / name, settings=three | {"timing.horizon": 32}).start()
        world.run(until=lambda world=world: world.round == 6)
        world.crash(name)
        assert [len(record.devices) for record in world.run().store.rounds()] == [1] * 20


def test_agents_that_do_not_suspend_leave_an_hour_long_lease_for_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.simulation.BackToBackPace", lambda: FixedPace(world.bus.now, 3600, 120))
    world = with_real_devices(World(tmp_path, settings=HOURLY))
    world.start().run(until=lambda: world.round == 1 and world.bus.now > 60)
    assert {device.connection for device in world.store.devices()} == {"asleep"}
    world.crash(COORDINATOR)
    (tmp_path / "next").mkdir()
    world.store, stopped_at = World(tmp_path / "next", settings=HOURLY).store, world.bus.now
    world.store.set_value("progress", world.store.value("progress").replace(b"5eed", b"07e4"))
    world.start(COORDINATOR).run(until=lambda: world.round == 1)
    assert world.store.rounds()[0].flags == () and world.bus.now < stopped_at + 30


def test_an_agent_that_wakes_after_the_run_has_finished_learns_that_from_the_broker(tmp_path):
    world = World(tmp_path).start()
    world.nodes["device-0"].machine._one_run = True
    world.run(until=lambda: world.round == ROUNDS - 1)
    world.blocked = lambda publish, receiver: receiver == "device-0"
    world.run().blocked = lambda publish, receiver: False
    world.run(until=lambda: world.nodes["device-0"].stopped)
    assert world.notices[-1] == "Run 5eed has finished."


def test_a_long_wait_names_its_device_and_a_sleeper_that_never_wakes_shows_as_offline(tmp_path):
    world = World(tmp_path, strategy="round-robin").start()
    world.run(until=lambda: world.bus.now > 1 and not world.nodes["device-4"].machine.port.online)
    world.crash("device-4")
    died_at = world.bus.now
    world.run(until=lambda: world.store.devices()[4].status(world.round) == "offline")
    assert world.bus.now < died_at + 20
    world.run(until=lambda: world.bus.now > died_at + 300)
    assert world.store.status() == ("unfinished", "device-4 (it did not come back when it was due)")
    assert [notice.split(" s,")[0] for notice in world.notices if "still waiting for device-4" in notice] == [
        f"After {seconds}" for seconds in (30, 60, 120, 240)
    ]


@pytest.mark.parametrize("broken", [DEVICES, DEVICES - 1])
def test_a_testbed_fails_once_every_device_fails_and_not_while_one_is_healthy(tmp_path, monkeypatch, broken):
    train = Marking.train
    monkeypatch.setattr(
        Marking, "train", lambda self, model, at: train(self, model, at) if at.device >= broken else 1 / 0
    )
    world = World(tmp_path, strategy="round-robin").start()
    if broken < DEVICES:
        assert math.fsum(record.merged for record in world.run().store.rounds()) == 2
    else:
        with pytest.raises(Failed, match=r"Every training has failed for 3 rounds\. device-4: ZeroDivisionError"):
            world.run()


def test_no_deadline_passes_while_the_broker_is_down_and_the_wait_names_it(tmp_path):
    world = World(tmp_path, settings={"timing.deadline": "20s"}).start()
    world.run(until=lambda: world.nodes[COORDINATOR].machine.registry.devices[0].at_work)
    world.blocked = lambda publish, receiver: True
    world.bus._feed(world.nodes[COORDINATOR], events.Disconnected())
    world.run(until=lambda: world.bus.now > 100)
    assert world.store.status() == ("unfinished", "the broker, which cannot be used")
    world.blocked = lambda publish, receiver: False
    world.bus._feed(world.nodes[COORDINATOR], events.Connected())
    assert not any(record.flags for record in world.run().store.rounds())


class SlowEstimator(EnergyEstimator):
    def expected(self, size, measured):
        return replace(super().expected(size, measured), seconds=30.0)


def test_a_device_that_is_still_at_work_does_not_hold_up_the_others_download(tmp_path):
    fleet = {"fleet.devices": 3, "selection.per_round": 3, "fleet.profiles": ("pixel-8a",), "timing.deadline": "1.9s"}
    world = World(tmp_path, "fa", "round-robin", settings=fleet | {"training.epochs": 1, "data.samples_per_device": 20})
    slow = world.devices["device-2"]
    world.devices["device-2"] = replace(slow, estimator=SlowEstimator("slow", slow.estimator.profile))
    assert [record.merged for record in world.start().run().store.rounds()] == [2] * ROUNDS


def test_a_failure_shows_while_its_round_is_still_open_and_a_private_devices_unknown_row_says_why(
    tmp_path, monkeypatch
):
    train = Marking.train
    monkeypatch.setattr(Marking, "train", lambda self, model, at: train(self, model, at) if at.device else 1 / 0)
    world = World(tmp_path, settings={"fleet.share_details": False}).start()
    world.run(until=lambda: world.nodes[COORDINATOR].machine.registry.devices[1].at_work)
    world.crash("device-1", downtime_s=100)
    world.run(until=lambda: world.bus.now > 50)
    assert (world.round, world.store.devices()[0].status(0)) == (0, "failing")
    assert trainings(world.run(), "device-1")[0].note == "the agent was stopped"
