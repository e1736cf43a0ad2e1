"""The dispatcher, through a mode that does not wait for everyone."""

from dataclasses import replace

import pytest

from lowtide_coordinator.modes.fa_d import DeepSleepAveraging
from lowtide_coordinator.rounds.budget import Budget
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_core.protocol import topics
from tests.support.simulation import World


def run_one_round(folder, collect, silent_until_s):
    """Devices 0 and 1 are assigned a task, and nothing that device 0 sends arrives for a while."""

    class Impatient(DeepSleepAveraging):
        def step(self):
            dispatcher, began = self.context.dispatcher, self.context.machine.port.now
            round = yield from self.context.selector.open_round(Budget(self))
            world.blocked = lambda publish, _: publish.topic == topics.up("device-0") and world.bus.now < silent_until_s
            yield from dispatcher.assign((yield from self.tasks(round)))
            yield from collect(dispatcher, began, world)
            return RoundRecord(round.number, ("device-0", "device-1"), 0, 0.0, 0.0, 0.0)

    world = World(folder, strategy="round-robin", settings={"rounds": 1})
    world.resolved = replace(world.resolved, mode=Impatient)
    return world.start().run()


def test_results_come_one_by_one_in_the_order_of_their_arrival(tmp_path):
    arrivals = []

    def collect(dispatcher, began, world):
        while len(arrivals) < 2:
            index, result = yield from dispatcher.next_result(began + 10_000)
            arrivals.append((index, result.samples, world.bus.now > 1000))

    run_one_round(tmp_path, collect, silent_until_s=1000)
    assert arrivals == [(1, 10, False), (0, 10, True)]


def test_a_deadline_gives_nothing_and_a_cancelled_device_is_late(tmp_path):
    seen = []

    def collect(dispatcher, began, world):
        seen.append((yield from dispatcher.next_result(began + 500))[0])
        seen.extend([(yield from dispatcher.next_result(began + 500)), world.bus.now - began])
        dispatcher.cancel(0)
        seen.append(world.nodes[topics.COORDINATOR].machine.registry.devices[0].participation)

    run_one_round(tmp_path, collect, silent_until_s=1000)
    assert seen == [1, None, pytest.approx(500), "late"]
