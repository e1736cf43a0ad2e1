import asyncio
import time
import types

import pytest

import lowtide
from lowtide.runner import live
from lowtide.runner.handle import Observer, open_run
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.rounds.pace import FixedPace
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.policy import TESTBED
from tests.support import tiny
from tests.support.simulation import World

HOURLY = {"clock.start": "wall", "clock.round": "1h", "fleet.window_hours": 24}
HALF_DAY_S = 12 * 3600


class Enough(Exception):
    pass


@pytest.mark.parametrize(("set_by_s", "slept_s"), [(HALF_DAY_S, 0), (-HALF_DAY_S, 0), (0, HALF_DAY_S)])
def test_the_rounds_move_with_a_clock_that_is_corrected_and_not_with_a_machine_that_slept(
    tmp_path, monkeypatch, set_by_s, slept_s
):
    starts, late_by = [], []
    clock = types.SimpleNamespace(time=time.time, clock_gettime=lambda _: time.monotonic(), CLOCK_MONOTONIC=0)

    class Driver:
        def __init__(self, machine, *_, **__):
            starts.append(machine._resolved.config.clock.start)
            late_by.append(time.monotonic() - machine._pace.opens_at(0))

        async def run(self):
            if len(starts) == 2:
                raise Enough
            clock.time = lambda: time.time() + set_by_s + slept_s
            clock.clock_gettime = lambda _: time.monotonic() + slept_s
            await asyncio.Event().wait()

    for name, value in {"time": clock, "LiveDriver": Driver, "_LOOK_S": 0.01}.items():
        monkeypatch.setattr(live, name, value)
    with pytest.raises(Enough):
        resolved = prepare(tiny(HOURLY), TESTBED)
        open_run(resolved, tmp_path, Observer(), lambda handle: asyncio.run(live.coordinate(handle, None, [])))
    assert (starts[1] - starts[0], late_by[1] - late_by[0]) == pytest.approx((set_by_s, slept_s), abs=20)
    assert any("12 h" in note for note in lowtide.read(tmp_path).summary.notes) == bool(set_by_s)


def test_devices_follow_a_clock_that_was_corrected(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.simulation.BackToBackPace", lambda: FixedPace(0, 3600, 120))
    world = World(tmp_path, settings=HOURLY).start()
    world.run(until=lambda: world.round == 3)
    start = world.resolved.config.clock.start
    world.resolved = world.resolved.started_at(start + HALF_DAY_S)
    world.crash(COORDINATOR, downtime_s=1)
    hours = {e.round: (e.start - start) // 3600 for e in world.run().store.ledger() if e.activity == "training"}
    assert hours == {round: round + 12 * (round >= 3) for round in range(8)}
    assert not any(record.flags for record in world.store.rounds())


def test_a_fleet_that_joins_after_the_first_round_is_over_still_trains_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.simulation.BackToBackPace", lambda: FixedPace(0, 20, 2))
    world = World(tmp_path, settings=HOURLY | {"clock.round": "20s"}).start(COORDINATOR)
    world.bus.at(38, lambda: world.start(*world.devices))
    assert [(record.merged, record.flags) for record in world.run().store.rounds()] == [(2, ())] * 8
