"""Against stand-ins for Termux's commands: nothing here has run on a phone."""

import contextlib
import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from device_agent import doctor
from device_agent.availability import wake_lock
from device_agent.availability.wake_lock import manage_wake_lock
from device_agent.config.device_config import DeviceConfig
from device_agent.energy.lock_timer import LockTimer
from device_agent.runtime.agent import Agent
from lowtide_coordinator.rounds.pace import FixedPace
from lowtide_core.mqtt.suspender import Suspender
from lowtide_core.runtime import events
from tests.support import simulation
from tests.support.stand_ins.termux import Termux
from tests.support.testbeds.lan import agents, eventually, make_testbed, running_broker

MINUTE, HOUR = 60, 3600
DEVICE = DeviceConfig("phone", None, "UTC", "wifi", SimpleNamespace(whole_meter=None))


@pytest.fixture
def phone(tmp_path, monkeypatch):
    monkeypatch.setattr(wake_lock, "Poller", lambda *_: SimpleNamespace(stop=int))  # the tests look for themselves
    for variable in ("LOWTIDE_LAUNCHER", "LOWTIDE_WAKE_LOCK"):
        monkeypatch.delenv(variable, raising=False)
    return Termux(tmp_path, monkeypatch)


def start(phone, device=DEVICE, *, wall=True, runs=2):
    """An agent whose job has run that often, a quarter of an hour apart."""
    phone.said = []
    device, lock = manage_wake_lock(device, Suspender(), phone.place, lambda: wall, phone.said.append)
    for _ in range(runs):
        phone.wait(15 * MINUTE)
        phone.run_job()
    return device, lock


def test_the_job_recurs_as_often_as_android_allows_and_also_on_a_low_battery(phone):
    _, lock = start(phone, runs=0)
    assert phone.locked and phone.jobs[0].endswith("--period-ms 900000 --battery-not-low false")
    lock.close()
    assert not phone.locked and phone.jobs[1] == f"--cancel --job-id {phone.jobs[0].split()[1]}"


@pytest.mark.parametrize("lease_s", [2 * HOUR, 2 * HOUR + 10 * MINUTE, 2 * HOUR + 20 * MINUTE])
def test_the_job_alone_retakes_the_lock_before_the_turn_even_at_its_least_regular(phone, lease_s):
    _, lock = start(phone)
    lock.suspend(lease_s)
    turn = phone.now + lease_s
    for gap_s in (30 * MINUTE, 0) * 5:  # at the end of one period, and at the start of the next
        if not phone.locked:
            phone.wait(gap_s)
            phone.run_job()
    assert 15 * MINUTE <= turn - phone.now <= 50 * MINUTE


@pytest.mark.parametrize(("lease_s", "wall", "runs"), [(HOUR, True, 2), (9 * HOUR, False, 2), (9 * HOUR, True, 1)])
def test_the_lock_stays_in_a_short_lease_off_the_wall_clock_and_until_the_job_has_recurred(phone, lease_s, wall, runs):
    _, lock = start(phone, wall=wall, runs=runs)
    lock.suspend(lease_s)
    assert phone.locked
    phone.run_job()
    lock.look()
    assert phone.locked == (runs == 2)


def test_a_job_that_doze_has_delayed_is_not_relied_on_for_four_days(phone):
    _, lock = start(phone)
    lock.suspend(30 * 24 * HOUR)
    phone.wait(HOUR)
    assert not phone.locked
    lock.look()  # something else has woken the phone
    assert phone.locked
    for days, locked in ((3, True), (1, False)):
        with (phone.home / "job.log").open("a") as log:
            for _ in range(96 * days + 1):
                phone.wait(15 * MINUTE)
                print(phone.now, file=log)
        lock.look()
        assert phone.locked == locked


def test_a_phone_that_is_called_early_takes_the_lock_and_the_job_forgets_the_old_turn(phone):
    _, lock = start(phone)
    lock.suspend(2 * HOUR)
    lock.resume()
    assert phone.locked and not (phone.home / "job.due").exists()


@pytest.mark.parametrize(
    ("scheduler", "reason"),
    [(None, "pkg install termux-api"), ("echo Scheduling Job $2: - response 0", "response 0"), ("true", "answered ''")],
)
def test_without_a_job_the_lock_stays_and_counts_for_all_the_time(phone, scheduler, reason):
    (phone.folder / "bin/termux-job-scheduler").unlink()
    if scheduler:
        phone.install("termux-job-scheduler", scheduler)
    device, lock = start(phone, runs=0)
    lock.suspend(9 * HOUR)
    assert phone.locked and (device.wake_lock, device.lock_timer) == (True, None) and reason in phone.said[-1]


def test_a_lock_that_could_not_be_taken_is_not_counted_and_is_tried_again(phone):
    phone.install("termux-wake-lock", 'echo "Failed to acquire wake lock" >&2')
    device, lock = start(phone, runs=0)
    device.lock_timer.take_s("run")
    phone.install("termux-wake-lock", 'touch "$phone/locked"')
    phone.awake_s += 100
    lock.look()
    phone.wait(7)
    assert "Failed to acquire" in phone.said[0] and device.lock_timer.take_s("run") == 7


def test_a_lock_that_the_owner_holds_is_left_alone(phone):
    device, lock = start(phone, replace(DEVICE, wake_lock=True), runs=0)
    assert type(lock) is Suspender and device.lock_timer is None and not phone.locked


def test_in_pydroid_the_time_awake_is_counted(phone, monkeypatch):
    monkeypatch.setenv("PATH", str(phone.home))
    device, _ = start(phone, runs=0)
    device.lock_timer.take_s("run")
    phone.now, phone.awake_s = phone.now + HOUR, 40
    assert device.lock_timer.take_s("run") == 40 and not device.wake_lock and "Keep it awake" in phone.said[0]


@pytest.mark.parametrize("launched", [True, False])
def test_the_job_of_a_killed_agent_starts_its_launcher_or_else_cancels_itself(phone, monkeypatch, launched):
    phone.install("launcher", 'touch "$phone/launched"')
    monkeypatch.setenv("LOWTIDE_LAUNCHER", str(phone.folder / "bin/launcher") * launched)
    with subprocess.Popen(["true"]) as agent, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: agent.pid)
        start(phone, runs=0)
    (phone.folder / "locked").unlink()
    phone.run_job()
    assert (phone.locked, (phone.folder / "launched").exists(), len(phone.jobs) == 1) == (launched,) * 3


def test_the_time_held_outlasts_a_kill_and_belongs_to_one_run(tmp_path):
    clock = SimpleNamespace(now=0)
    timer = LockTimer(tmp_path / "timer", lambda: clock.now)
    for clock.now, call in [(0, "hold"), (500, "join"), (800, "release"), (5000, "hold"), (5100, "hold")]:
        timer.take_s("a") if call == "join" else timer.note(held=call == "hold")
    timer = LockTimer(tmp_path / "timer", lambda: clock.now)
    timer.note(held=True)
    assert timer.take_s("a", finished=True) == 400
    clock.now += 900
    assert timer.take_s("a") == 0


@pytest.mark.parametrize("private", [False, True])
def test_a_phone_sleeps_through_a_run_misses_no_turn_and_its_ledger_has_the_time_held(phone, monkeypatch, private):
    settings = {"clock.start": "wall", "clock.round": "2h", "fleet.grids": (360,), "fleet.profiles": ("pixel-5",)}
    world = simulation.World(phone.folder, "fa-d", "round-robin", settings=settings)
    clock = world.resolved.config.clock
    monkeypatch.setattr(simulation, "BackToBackPace", lambda: FixedPace(0, clock.round_s, clock.waking_s))
    world.devices = {name: replace(device, hours=DEVICE.hours) for name, device in world.devices.items()}
    began, allows = phone.now, frozenset() if private else frozenset({"details"})
    world.devices["device-0"], lock = start(phone, replace(world.devices["device-0"], allows=allows), runs=0)

    def android():
        phone.wait(began + world.bus.now - phone.now)
        phone.run_job()
        if phone.locked:  # only then does the agent's process get to run
            lock.look()
        world.bus.at(world.bus.now + 25 * MINUTE, android)

    class OnPhone(Agent):
        def handle(self, event, now):
            if self.port.name != "device-0":
                return super().handle(event, now)
            phone.wait(began + now - phone.now)
            for action in (actions := super().handle(event, now)):
                if isinstance(action, events.Disconnect) and action.sleep_s:
                    lock.suspend(action.sleep_s)
                elif isinstance(action, events.Connect) and action.keepalive:
                    assert phone.locked, "it would have slept on"
                    lock.resume()
            return actions

    monkeypatch.setattr(simulation, "Agent", OnPhone)
    world.bus.at(0, android)
    with contextlib.closing(world.start().run().store):
        rows = [row for row in world.store.ledger() if row.activity == "wake" and row.device == "device-0"]
    held = [row for row in rows if row.detail == "wake lock"]
    assert np.flatnonzero(world.model[:: simulation.DEVICES]).tolist() == [0, 3, 6]  # the rounds that it trained in
    assert HOUR < phone.awake_s < world.bus.now / 3
    assert sum(row.seconds for row in held) == pytest.approx(phone.awake_s, abs=1)
    assert sum(row.grams for row in held) == pytest.approx(phone.awake_s * 0.09 / 3.6e6 * 360, rel=1e-3)
    assert {row.detail for row in rows} == {"wake lock", "connection"}


def test_the_agent_in_termux_takes_the_lock_schedules_its_job_and_undoes_both_when_it_ends(phone, monkeypatch):
    monkeypatch.setenv("ANDROID_ROOT", "/system")
    phone.install("termux-wake-unlock", 'mv "$phone/locked" "$phone/released"')
    testbed = make_testbed(phone.folder, "phone")
    with running_broker(testbed), agents(testbed, "phone"):
        eventually(lambda: (phone.folder / "jobs").exists())
        assert phone.locked
    assert (phone.folder / "released").exists() and phone.jobs[1].startswith("--cancel")


def test_doctor_says_whether_the_lock_can_be_released_and_leaves_it_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "check_backend", lambda _: ("1.0", ""))
    phone, states = Termux(tmp_path, monkeypatch), []
    for removed in ("termux-job-scheduler", "termux-wake-lock", "termux-wake-unlock"):
        states += [each.state for each in doctor.diagnose(phone.place).device if each.subject == "wake lock"]
        (tmp_path / "bin" / removed).unlink()
    assert states == ["works", "failing", "absent"]
    assert phone.jobs == ["--pending"] and not phone.locked
