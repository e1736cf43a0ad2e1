import subprocess
import sys

import pytest

from device_agent.meters import Measurement, NotPermitted, Place, Unsupported, measure, open_meter
from device_agent.meters.support.phone import BatteryState, parse_devices
from tests.support.stand_ins.meters import PHONE_JOULES, Clock, install_phone, manifest
from tests.support.testbeds.lan import eventually

ADB = "adb,shortest_s=0"
TWO = "List of devices attached\nwifi:1 device model:A065 transport_id:1\nmdns2 device model:A065 transport_id:2\n"


@pytest.fixture
def phone(tmp_path, monkeypatch):
    return install_phone(tmp_path, monkeypatch)


def test_a_phone_on_a_cable_is_unplugged_for_the_work_only(phone):
    during = []
    cost = measure(open_meter(ADB), lambda: during.append((phone / "faked").exists()))
    assert (cost.joules, cost.note) == (pytest.approx(PHONE_JOULES), "at 3.87 V")
    assert during == [True] and not (phone / "faked").exists()


def test_nothing_is_faked_on_a_phone_that_is_on_battery(phone, monkeypatch):
    (phone / "cable").unlink()
    monkeypatch.setattr("os.getuid", lambda: 10123)
    assert measure(open_meter(ADB, Place(android=True)), int).joules == pytest.approx(PHONE_JOULES)
    assert "unplug" not in (phone / "log").read_text()


@pytest.mark.parametrize("command", ["--reset", "--charged"])
def test_a_hung_adb_gives_unknown_and_the_unplug_is_undone(phone, command):
    meter = open_meter(f"{ADB},timeout_s=2")
    (phone / "hangs").write_text(command)
    cost = measure(meter, int)
    assert cost.joules is None and f"{command}` did not answer" in cost.note
    assert "unplug" in (phone / "log").read_text() and not (phone / "faked").exists()


def test_the_unplug_is_undone_when_the_agent_is_killed(phone):
    script = "from device_agent.meters import *; w = Measurement(open_meter('adb')); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        was_faked = (phone / "faked").exists()
        agent.kill()
    assert was_faked
    eventually(lambda: not (phone / "faked").exists())


def test_the_unplug_is_undone_at_the_next_start_after_a_power_cut(phone, tmp_path):
    meter = open_meter(ADB, Place(tmp_path / "home"))
    Measurement(meter)
    meter._unplug._guardian.kill()
    meter._unplug._guardian.communicate()
    assert (phone / "faked").exists()
    open_meter(ADB, Place(tmp_path / "home"))
    assert not (phone / "faked").exists()


def test_a_window_mostly_spent_on_the_charger_is_unknown(phone):
    clock = Clock()
    window = Measurement(open_meter(ADB, Place(clock=clock)))
    (phone / "replugged").touch()
    clock.now = 30
    assert window.close().note == "Android counted 1 s of 30 s: a cable came or went."


def test_an_app_without_a_row_is_unknown_and_no_other_app_is_named(phone):
    cost = measure(open_meter(f"{ADB},uid=u0_a99"), int)
    assert (cost.joules, cost.note) == (None, "The phone's battery statistics hold no charge for UID 10099.")


def test_two_phones_must_be_told_apart_but_one_listed_twice_need_not(phone):
    (phone / "devices").write_text(TWO)
    with pytest.raises(Unsupported, match=r"several phones.*serial=mdns2"):
        open_meter(ADB)
    open_meter(f"{ADB},transport=2")
    assert (phone / "log").read_text().splitlines()[-1].startswith("-t 2 shell")
    (phone / "one phone").touch()
    open_meter(ADB)


@pytest.mark.parametrize(
    ("row", "error", "cure"),
    [
        ("X\tunauthorized", NotPermitted, "Allow USB debugging"),
        ("X   no permissions (missing udev rules?) usb:1 transport_id:1", NotPermitted, "plugdev"),
        ("X\toffline", Unsupported, "USB debugging"),
    ],
)
def test_a_phone_that_is_not_ready_is_given_its_cure(phone, row, error, cure):
    (phone / "devices").write_text(f"* daemon started successfully\nList of devices attached\n{row}\n")
    with pytest.raises(error, match=cure):
        open_meter(ADB)


def test_real_device_lists_are_read():
    for path, expected in manifest("adb_devices"):
        for row, wanted in zip(parse_devices(path.read_text()), expected["devices"], strict=True):
            found = {"serial": row.serial, "state": row.state, "model": row.model, "transport_id": row.transport}
            assert {key: found[key] for key in wanted} == {key: str(value) for key, value in wanted.items()}, path


def test_real_battery_states_are_read():
    for path, expected in manifest("dumpsys_battery"):
        wanted = BatteryState(expected["plugged"], expected["voltage_mv"] / 1000 or None, expected["updates_stopped"])
        assert BatteryState.parse(path.read_text()) == wanted, path
