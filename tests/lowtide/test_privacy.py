"""An eavesdropper on every topic of a real broker."""

import asyncio
import math
from dataclasses import replace

import msgpack
import paho.mqtt.client as mqtt
import pytest

from device_agent.runtime.service import drive_agent
from device_agent.runtime.state_dir import StateDir
from lowtide.runner.handle import Observer, open_run
from lowtide.runner.live import coordinate
from lowtide.simulation.fleet import build_fleet
from lowtide_broker.access import Rights, Tokens, rights_of
from lowtide_broker.embedded import embedded_broker
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.errors import Failed
from lowtide_core.mqtt.connection import Endpoint
from lowtide_core.mqtt.driver import ComputeThread
from lowtide_core.runtime.policy import RUN
from tests.support import read_csv, tiny

INTENSITY = 437.25
SETTINGS = {
    "fleet.grids": [INTENSITY],
    "server.grid": 100,
    "fleet.timezone": "Australia/Hobart",
    "selection.strategy": "round-robin",
    "model.name": "lenet",
}


def overhear(folder, settings, allows=None):
    resolved = prepare(tiny(SETTINGS | settings), RUN)
    devices = [device if allows is None else replace(device, allows=allows) for device in build_fleet(resolved, folder)]
    tokens, heard = Tokens.issue(["coordinator", "ear", *resolved.device_names]), []

    def rights(username):
        return Rights((), ("#",)) if username == "ear" else rights_of(username)

    async def drive(handle, port):
        worker = ComputeThread()
        endpoints = {name: Endpoint("127.0.0.1", port, name, token) for name, token in tokens.tokens.items()}
        agents = [
            asyncio.create_task(
                drive_agent(device, StateDir(folder / device.name), endpoints[device.name], worker, print)
            )
            for device in devices
        ]
        await coordinate(handle, endpoints["coordinator"], resolved.device_names)
        for agent in agents:
            agent.cancel()

    with embedded_broker(tokens, rights=rights) as broker:
        ear = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        ear.username_pw_set("ear", tokens.tokens["ear"])
        ear.on_message = lambda *given: heard.append((given[2].topic, msgpack.unpackb(given[2].payload)))
        ear.connect("127.0.0.1", broker.port)
        ear.subscribe("#", qos=1)
        ear.loop_start()
        try:
            summary = open_run(
                resolved, folder / "run", Observer(), lambda handle: asyncio.run(drive(handle, broker.port))
            )
        finally:
            ear.disconnect()
            ear.loop_stop()
    return summary, heard


def leaves(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


@pytest.mark.parametrize("shared", [False, True])
def test_joules_intensity_zone_and_hours_leave_only_a_device_that_shares_them(tmp_path, shared):
    summary, heard = overhear(tmp_path, {"fleet.share_details": shared})
    said = [leaf for topic, packet in heard if "/up/" in topic for leaf in leaves(packet)]
    own = read_csv(tmp_path / "device-0" / "ledger.csv")
    secrets = [float(row["joules"]) for row in own] + [float(r["grams"]) for r in own if r["activity"] != "training"]
    numbers, text = [x for x in said if isinstance(x, float)], " ".join(x for x in said if isinstance(x, str))
    assert any(math.isclose(x, secret, rel_tol=1e-9) for x in numbers for secret in secrets) == shared
    assert INTENSITY not in numbers
    assert {word in text for word in ("joules", "Hobart", "hours", "pixel", "437.25", "battery")} == {shared}

    sleep = [row for row in read_csv(tmp_path / "run" / "ledger.csv") if row["activity"] == "sleep"]
    asleep_joules = 6 * summary.wall.seconds * 0.17 * 0.75
    grams = sum(float(row["grams"]) for row in sleep)
    assert grams == pytest.approx(asleep_joules / 3.6e6 * (INTENSITY if shared else 100))
    assert all(("coordinator's grid" in row["note"]) != shared for row in sleep)


def test_the_table_is_published_whole_and_every_schedule_follows_it(tmp_path):
    _, heard = overhear(tmp_path, {})
    table = [packet[2] for topic, packet in heard if topic == "lowtide/all/table"][-1]
    schedules = {p[2]["round"]: p[2]["devices"] for topic, p in heard if topic == "lowtide/all/schedule"}
    assert table["rows"] == [[0, 1], [2, 3], [4, 5]]
    assert [schedules[round] for round in (0, 3)] == [["device-0", "device-1"]] * 2


def test_raw_data_does_not_leave_a_device_that_forbids_it(tmp_path):
    with pytest.raises(Failed, match="share_data"):
        overhear(tmp_path, {"mode": "centralized"}, allows=frozenset())
