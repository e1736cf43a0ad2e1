import json

import psutil
import pytest

from device_agent.meters import Measurement, Unreadable, Unsupported, open_meter
from device_agent.meters.power_supply import is_on_charger
from device_agent.meters.support.battery import Gauge
from device_agent.meters.termux import BatteryStatus
from tests.support.stand_ins.meters import install_printer, install_program, manifest, place_of, write_tree
from tests.support.testbeds.lan import eventually

DRAINING = {"plugged": "UNPLUGGED", "current": -500_000, "voltage": 4000}


def supplies(tmp_path, **folders):
    for name, files in folders.items():
        write_tree(tmp_path / "class/power_supply" / name, files)
    return place_of(tmp_path)


def battery(**files):
    return {"type": "Battery", "status": "Discharging"} | files


def test_batteries_are_added_and_a_mouse_is_not(tmp_path):
    place = supplies(
        tmp_path,
        BAT0=battery(power_now=5_000_000),
        BAT1=battery(voltage_now=12_000_000, current_now=-250_000),
        BAT2=battery(status="Not charging", power_now=0),
        mouse=battery(scope="Device", power_now=1_000_000),
    )
    assert open_meter("power-supply", place).watts() == 8


def test_a_battery_that_drains_on_a_weak_charger_is_not_the_load(tmp_path):
    place = supplies(tmp_path, BAT0=battery(power_now=5_000_000), AC={"type": "Mains", "online": 1})
    with pytest.raises(Unreadable, match="on a charger"):
        open_meter("power-supply", place).watts()


def test_a_charger_attached_during_the_work_makes_it_unknown(tmp_path):
    meter = open_meter("power-supply,shortest_s=0", supplies(tmp_path, BAT0=battery(power_now=5_000_000)))
    meter.period_s = 0.001
    window = Measurement(meter)
    eventually(lambda: len(meter._samples) > 2)
    supplies(tmp_path, AC={"type": "Mains", "online": 1})
    eventually(lambda: not meter._poller._thread.is_alive())
    cost = window.close()
    assert cost.joules is None and "on a charger" in cost.note


def test_real_power_supplies_give_their_power(tmp_path):
    for path, expected in manifest("power_supply"):
        rows = (row.removeprefix("POWER_SUPPLY_").split("=", 1) for row in path.read_text().splitlines())
        kind = "Battery" if "status" in expected else "Mains"
        place = supplies(tmp_path / path.stem, it={key.lower(): value for key, value in rows} | {"type": kind})
        if expected["power_w"] is None:
            with pytest.raises(Unreadable if kind == "Battery" else Unsupported):
                open_meter("power-supply", place).watts()
        else:
            assert open_meter("power-supply", place).watts() == pytest.approx(expected["power_w"]), path
            assert not is_on_charger(place)


@pytest.mark.parametrize(
    ("current", "watts"), [(-500_000, 2), (500_000, 2), (-820_000, 3.28), (-1500, 6), (-15_000, 0.06)]
)
def test_termux_current_is_read_whatever_its_sign_and_unit(tmp_path, monkeypatch, current, watts):
    install_printer(tmp_path, monkeypatch, "termux-battery-status", json.dumps(DRAINING | {"current": current}))
    assert open_meter("termux").watts() == pytest.approx(watts)


@pytest.mark.parametrize(
    ("figures", "milliamps"),
    [
        ([-704_687, -12_812, -3125, -1562], [704.687, 12.812, 3.125, 1.562]),
        ([-820_000, -1432, -19_000, -3000], [820, 1432, 19, 3]),
        ([-394, -2000, -13], [394, 2000, 13]),
    ],
    ids=["microamperes", "milliamperes, which Termux:API multiplies below 1000", "milliamperes as they are"],
)
def test_a_phone_at_rest_is_not_read_a_thousand_times_too_high(figures, milliamps):
    gauge = Gauge()
    assert [1000 * gauge.amperes(figure) for figure in figures] == pytest.approx(milliamps)


@pytest.mark.parametrize(("microvolts", "watts"), [(4_000_000, 0.026), (12_000_000, 78)])
def test_a_current_that_only_a_laptop_can_draw_is_microamperes_in_a_phone(tmp_path, microvolts, watts):
    place = supplies(tmp_path, battery=battery(voltage_now=microvolts, current_now=6500))
    assert open_meter("power-supply", place).watts() == pytest.approx(watts)


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (json.dumps(DRAINING | {"plugged": "PLUGGED_USB"}), "on a charger"),
        (json.dumps(DRAINING | {"voltage": None}), "termux,volts=3.85"),
        (json.dumps(DRAINING | {"current": 0}), "no current"),
        ("[1]", "Termux:API app"),
        ("", "Termux:API app"),
    ],
)
def test_termux_says_why_it_has_no_figure(tmp_path, monkeypatch, output, reason):
    install_printer(tmp_path, monkeypatch, "termux-battery-status", output)
    with pytest.raises(Unreadable, match=reason):
        open_meter("termux").watts()


def test_a_hung_command_is_ended_with_its_children(tmp_path, monkeypatch):
    script = f"#!/bin/sh\nsleep 600 &\necho $! > '{tmp_path}/child'\nwait\n"
    install_program(tmp_path, monkeypatch, "termux-battery-status", script)
    with pytest.raises(Unreadable, match=r"did not answer within 1 s.*Termux:API app"):
        open_meter("termux,timeout_s=1").watts()
    child = int((tmp_path / "child").read_text())
    eventually(lambda: all(p.pid != child or p.info["status"] == "zombie" for p in psutil.process_iter(["status"])))


def test_real_termux_outputs_give_their_power(tmp_path, monkeypatch):
    for path, expected in manifest("termux_battery_status"):
        status = BatteryStatus.parse(path.read_bytes())
        assert (status.plugged, status.current) == (expected["plugged"], expected["current_raw"] or 0)
        if unit := {"mA": 1e-3, "uA": 1e-6}.get(expected["current_unit_inferred"]):
            assert Gauge().amperes(status.current) == pytest.approx(abs(expected["current_raw"]) * unit)
        install_printer(tmp_path, monkeypatch, "termux-battery-status", path.read_text())
        if expected["discharge_power_w"] is None:
            with pytest.raises(Unreadable):
                open_meter("termux").watts()
        else:
            assert open_meter("termux").watts() == pytest.approx(expected["discharge_power_w"]), path
