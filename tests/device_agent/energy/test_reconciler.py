"""Whole runs on the in-memory bus, on stand-in hardware whose true joules are known."""

import random
from dataclasses import replace

import pytest

from device_agent.config.from_join_file import open_device
from device_agent.config.join_file import read_join_file
from device_agent.energy.metered import open_estimator
from device_agent.runtime.state import AgentState
from lowtide.cli.run_profiles import profiles_of_run
from lowtide_coordinator.rounds.pace import FixedPace
from lowtide_core.errors import Refused
from lowtide_core.protocol import records
from lowtide_profiles.library import load_profile
from tests.support.simulation import Faults
from tests.support.stand_ins.meters import tasmota_plug
from tests.support.stand_ins.whole_device import (
    IDLE_WATTS,
    MODES,
    TRAINING_WATTS,
    MeteredWorld,
    Shunt,
    joules_by_activity,
    kill_in_mid_training,
    rough_run,
)
from tests.support.testbeds.lan import make_testbed

FA_D = MODES["fa-d"]


@pytest.mark.parametrize(("link", "killed"), [("wifi", True), ("lte", False)], ids=["wifi killed", "lte calm"])
@pytest.mark.parametrize("mode", MODES)
def test_the_rows_add_up_to_the_counter_and_each_activity_is_near_the_truth(tmp_path, mode, link, killed):
    world = rough_run(tmp_path, mode, link, killed)
    for name in world.devices:
        rows, (seconds, counted), errors = world.rows(name), world.counted(name), world.errors(name)
        assert sum(row.joules for row in rows) == pytest.approx(counted, rel=1e-3)
        assert sum(row.seconds for row in rows if row.activity == "idle") == pytest.approx(seconds, abs=1e-3)
        assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=0.05)
    assert ("evaluation" in errors) == (mode in ("fa-d", "cfa"))
    assert {(row.activity, row.boundary) for row in world.rows() if row.boundary == "wall"} == {
        ("idle", "wall"),
        ("unattributed", "wall"),
    }
    assert sum("was stopped" in row.note for row in world.rows()) == killed
    modelled = [row for row in world.store.ledger() if row.activity in ("idle", "sleep", "supply") and not row.device]
    assert all("the run's span" in row.note for row in modelled)


@pytest.mark.parametrize("seed", range(8))
def test_loss_and_crashes_leave_no_joule_or_second_out_and_count_none_twice(tmp_path, seed):
    world = MeteredWorld(tmp_path, list(MODES.values())[seed % 4] | {"data.samples_per_device": 20})
    world.rng, world.faults = random.Random(seed), Faults(0.05, 0.1, 0.3, crashes=6, downtime_s=200)
    world.start().run()
    closed = [device.name for device in world.store.devices() if device.participation == "finished"]
    assert closed
    for name in closed:
        rows, (seconds, counted) = world.rows(name), world.counted(name)
        assert sum(row.joules or 0 for row in rows) == pytest.approx(counted, rel=1e-6)
        assert sum(row.seconds for row in rows if row.activity in ("idle", "sleep")) == pytest.approx(seconds, abs=1e-3)


def test_on_the_wall_clock_rest_is_recorded_hourly_with_its_times(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.simulation.BackToBackPace", lambda: FixedPace(0, 3 * 3600, 60))
    world = MeteredWorld(
        tmp_path, FA_D | {"clock.start": "wall", "clock.round": "3h", "rounds": 3, "fleet.window_hours": 24}
    )
    rows = [row for row in world.start().run().rows("device-0") if row.activity == "idle" and row.start]
    assert len(rows) >= 3 and max(row.seconds for row in rows) < 3700
    assert [row.start for row in rows[1:]] == pytest.approx([row.end for row in rows[:-1]], abs=1)


def test_another_programs_energy_is_unattributed_and_the_owner_is_told(tmp_path):
    world = MeteredWorld(tmp_path, FA_D).start()
    hardware = world.hardware["device-2"]
    world.run(until=lambda: world.hardware["device-0"].busy)
    hardware.spent["another program"] += 50
    world.run()
    assert joules_by_activity(world.rows("device-2"))["unattributed"] == pytest.approx(50, rel=0.05)
    assert sum("are unattributed" in notice for notice in world.notices) == 1


def test_without_a_counter_the_time_of_a_killed_agent_is_modelled_and_says_so(tmp_path):
    world = kill_in_mid_training(MeteredWorld(tmp_path, FA_D, Shunt), "device-0", 40)
    [gap] = [row for row in world.rows("device-0") if row.activity == "idle" and row.source == "modelled"]
    assert 40 <= gap.seconds < 45 and gap.joules == pytest.approx(IDLE_WATTS * gap.seconds, rel=0.01)
    assert "has no counter" in gap.note
    assert [row.activity for row in world.rows("device-0") if row.source == "unknown"] == ["training"]
    assert any(row.activity == "supply" for row in world.rows("device-0"))  # a board is behind its supply


def test_a_private_device_keeps_its_rest_in_its_own_ledger_and_the_coordinator_models_it(tmp_path):
    world = MeteredWorld(tmp_path, FA_D | {"fleet.share_details": False}).start().run()
    sent = [entry for _, message in world.published for entry in getattr(message, "entries", ())]
    assert sent and not [entry for entry in sent if entry.joules or entry.seconds or entry.boundary == "wall"]
    assert any(row.activity in ("idle", "sleep") and not row.device for row in world.store.ledger())
    assert "supply" not in {row.activity for row in world.store.ledger()}  # a meter at the wall has seen that loss
    own = world.disks["device-0"].ledger
    assert sum(entry.joules for entry in own) == pytest.approx(world.counted("device-0")[1], rel=1e-6)


def test_work_too_short_for_the_meter_is_measured_over_longer_windows(tmp_path):
    world = MeteredWorld(tmp_path, FA_D | {"rounds": 30, "data.samples_per_device": 40}, shortest_s=0.3).start().run()
    rows = [row for row in world.rows("device-0") if row.activity == "training"]
    assert {row.source for row in rows} == {"modelled"}
    assert [row.joules / row.seconds for row in rows] == pytest.approx([TRAINING_WATTS] * len(rows), rel=0.05)
    assert sum(row.joules for row in world.rows("device-0")) == pytest.approx(world.counted("device-0")[1], rel=1e-6)


@pytest.mark.parametrize("shelf", ["agents", "machines"])
def test_devices_behind_one_meter_add_up_to_it_once(tmp_path, shelf):
    shared = {"shared_as": str(tmp_path)} if shelf == "agents" else {}
    world = MeteredWorld(tmp_path, FA_D, shelf=shelf, **shared).start().run()
    assert sum(row.joules for row in world.rows()) == pytest.approx(world.counted("device-0")[1], rel=1e-3)
    assert {row.device for row in world.rows() if row.activity == "idle"} == {"device-0"}
    assert sum("behind the same meter" in notice for notice in world.notices) == 3 * (shelf == "agents")
    assert {row.device for row in world.rows() if row.activity == "training"} == set(world.devices)


@pytest.mark.parametrize("shelf", ["agents", "machines"])
def test_a_private_device_behind_a_shared_meter_is_in_the_wall_total_once(tmp_path, shelf):
    shared = {"shared_as": str(tmp_path)} if shelf == "agents" else {}
    world = MeteredWorld(tmp_path, FA_D | {"fleet.grids": [360]}, shelf=shelf, **shared)
    world.devices["device-1"] = replace(world.devices["device-1"], allows=frozenset())
    world.start("coordinator", "device-1", "device-0", "device-2").run()  # it joins before there is a lead
    rows = [row for row in world.store.ledger() if row.activity not in ("network", "server", "infrastructure")]
    counted = world.counted("device-0")[1]
    assert sum(row.grams for row in rows) == pytest.approx(counted / 3.6e6 * 360, rel=1e-3)


def test_a_wake_lock_is_the_extra_part_of_the_idle_power(tmp_path):
    world = MeteredWorld(tmp_path, FA_D)
    world.devices["device-0"] = replace(world.devices["device-0"], wake_lock=True)
    rows, (seconds, counted) = world.start().run().rows("device-0"), world.counted("device-0")
    locked = [row for row in rows if "wake lock" in row.note]
    assert {row.boundary for row in locked} == {"extra"}
    assert sum(row.joules for row in locked) == pytest.approx(0.09 / 0.75 * seconds, rel=1e-3)
    assert sum(row.joules for row in rows) == pytest.approx(counted, rel=1e-6)


def test_the_papers_accounting_keeps_whole_windows(tmp_path):
    world = (
        MeteredWorld(tmp_path, FA_D | {"accounting": "savazzi"}, link="ethernet", idle_watts=IDLE_WATTS).start().run()
    )
    assert "unattributed" not in joules_by_activity(world.rows())
    for row in world.rows():
        if row.activity == "training":
            assert row.joules == pytest.approx((IDLE_WATTS + TRAINING_WATTS) * row.seconds, rel=0.01)


@pytest.mark.parametrize("scope", ["wall", "cpu", "gpu"])
def test_a_meter_that_is_read_only_for_work_gives_windows_above_idle(tmp_path, scope):
    world = MeteredWorld(tmp_path, FA_D, link="ethernet", cheap=False, scope=scope).start().run()
    rows = [row for row in world.rows() if row.activity == "training"]
    assert {row.source for row in rows} == {"measured", "replayed"}
    assert [row.joules / row.seconds for row in rows] == pytest.approx([TRAINING_WATTS] * len(rows), rel=0.01)
    assert "idle" not in joules_by_activity(world.rows())


@pytest.mark.parametrize(("settings", "source"), [({}, "modelled"), ({"accounting": "savazzi"}, "unknown")])
def test_work_too_short_for_a_window_is_recorded_as_expected(tmp_path, settings, source):
    world = MeteredWorld(tmp_path, FA_D | settings, scope="cpu", shortest_s=60, idle_watts=0).start().run()
    rows = [row for row in world.rows() if row.activity == "training"]
    assert {(row.source, "too short" in row.note, bool(row.grams)) for row in rows} == {(source, True, not settings)}


@pytest.mark.parametrize("accounting", ["physical", "savazzi"])
@pytest.mark.parametrize("scope", ["wall", "cpu"])
def test_a_profile_from_a_run_has_the_idle_power_that_the_meter_read(tmp_path, scope, accounting):
    world = MeteredWorld(tmp_path, FA_D | {"accounting": accounting}, link="ethernet", scope=scope).start().run()
    world.store.close()
    for profile in profiles_of_run(tmp_path).values():
        assert (profile.scope, profile.covers, profile.assumed) == (scope, "the wall socket", ("sleep_watts",))
        assert (profile.idle_watts, profile.active_watts) == pytest.approx((2.7, 2.7 + 3.9), rel=0.01)
        cost = profile.cost(profile.workloads[0].work_size).as_recorded("physical")
        assert cost.joules / cost.seconds == pytest.approx(3.9, rel=0.01)


def test_a_shelf_needs_a_whole_device_meter_a_profile_and_a_lead_that_shares(tmp_path, monkeypatch):
    with pytest.raises(Refused, match="does not see whole devices"):
        open_estimator("cpu-time,shelf=lead", None, "pi", tmp_path)
    with tasmota_plug(monkeypatch, 7.5) as words:
        assert open_estimator(f"{words},shelf=member", load_profile("pixel-5"), "pi", tmp_path).whole_meter
        with pytest.raises(Refused, match="Name a profile"):
            open_estimator(f"{words},shelf=lead", None, "pi", tmp_path)
        with pytest.raises(Refused, match="must share its details"):
            make_testbed(tmp_path / "private", "pi", meter=f"{words},shelf=lead", profile="pixel-5")
        make_testbed(tmp_path, "pi", meter=f"{words},shelf=lead", profile="pixel-5", share_details=True)
        join = read_join_file(tmp_path / "pi.join")
        assert open_device(join, tmp_path).estimator.description.startswith("plug (shelf lead), with its work from")
        with pytest.raises(Refused, match="must share its details"):
            open_device(replace(join, share_details=False), tmp_path)


def test_a_state_that_was_stored_without_a_tally_carries_on(tmp_path):
    world = MeteredWorld(tmp_path, FA_D).start()
    world.run(until=lambda: world.round == 1).crash("device-0", 1)
    stored = records.parse(world.disks["device-0"].state)
    del stored["run"]["tally"]
    world.disks["device-0"].state = records.pack(records.structure(stored, AgentState))
    assert records.unpack(world.run().disks["device-0"].state, AgentState).run.finished
