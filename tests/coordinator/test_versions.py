"""A coordinator and an agent of different protocol versions."""

import msgpack
import pytest

from lowtide_core import PROTOCOL_VERSION, __version__
from lowtide_core.protocol import topics, wire
from lowtide_core.protocol.messages import Discover
from lowtide_core.runtime import events
from tests.support import lowtide
from tests.support.simulation import World


def deliver(world, receiver, topic, version, kind):
    with pytest.raises(wire.VersionMismatch) as raised:
        wire.decode(msgpack.packb([version, kind, {"serial": 1}, b""]))
    world.bus._feed(world.nodes[receiver], events.Undecodable(topic, raised.value))


@pytest.mark.parametrize(("version", "outdated"), [(1, "device-0"), (PROTOCOL_VERSION + 1, "coordinator")])
def test_the_coordinator_says_what_to_upgrade_and_answers_so_that_the_device_can_too(tmp_path, version, outdated):
    world = World(tmp_path)
    world.blocked = lambda publish, _: publish.topic == topics.up("device-0")
    world.start().run(until=lambda: world.bus.now > 0)
    deliver(world, topics.COORDINATOR, topics.up("device-0"), version, "CheckIn")
    assert f"device-0 speaks protocol version {version}" in world.notices[-1]
    assert world.notices[-1].endswith(f"Upgrade Lowtide on {outdated}.")
    assert (topics.down("device-0"), Discover("5eed")) in world.published
    assert all("device-0" not in record.devices for record in world.run().store.rounds())


@pytest.mark.parametrize(("version", "outdated"), [(1, "coordinator"), (PROTOCOL_VERSION + 1, "device-0")])
def test_an_agent_says_what_to_upgrade(tmp_path, version, outdated):
    world = World(tmp_path).start("device-0")
    world.run(until=lambda: world.bus.now > 0)
    deliver(world, "device-0", topics.DISCOVER, version, "Discovery")
    assert f"coordinator speaks protocol version {version}" in world.notices[-1]
    assert world.notices[-1].endswith(f"Upgrade Lowtide on {outdated}.")


def test_a_retained_schedule_of_an_older_version_is_not_blamed_on_the_coordinator(tmp_path):
    world = World(tmp_path).start("device-0")
    for seconds in (0, 60):
        world.run(until=lambda seconds=seconds: world.bus.now > seconds)
        deliver(world, "device-0", topics.SCHEDULE, 1, "Schedule")
    (notice,) = world.notices
    assert "last schedule is from another release (protocol version 1)" in notice and "speaks" not in notice


def test_the_command_line_prints_both_versions():
    assert lowtide("--version").stdout == f"lowtide {__version__} (protocol version {PROTOCOL_VERSION})\n"
