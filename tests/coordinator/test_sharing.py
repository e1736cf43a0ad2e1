"""Runs that share a broker, and runs that are aborted, on the virtual clock."""

from collections import Counter
from dataclasses import replace

import pytest

from lowtide_coordinator.rounds.pace import BackToBackPace, FixedPace
from lowtide_coordinator.server import Coordinator
from lowtide_coordinator.storage.progress import Changes
from lowtide_core.errors import Failed
from lowtide_core.protocol import topics
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.policy import TESTBED
from tests.support.simulation import DEVICES, World, fault_free_hash, model_hash

HOURLY = {"clock.start": "wall", "clock.round": "1h", "fleet.window_hours": 24}


class Run(World):
    """One of several on a bus, with real devices whose names begin with its id."""

    def __init__(self, folder, id, *arguments, beside=None, pace=None, suspends=False, **options):
        (folder / id).mkdir()
        super().__init__(folder / id, *arguments, **options)
        self.bus, self.pace = beside.bus if beside else self.bus, pace
        real = (replace(d, name=f"{id}-{d.name}", policy=TESTBED, suspends=suspends) for d in self.devices.values())
        self.devices = {device.name: device for device in real}
        self.disks = dict(zip(self.devices, self.disks.values(), strict=True))
        self.store.apply(Changes([], [], replace(self.store.progress(), run=id), []))
        self.coordinate().start(*self.devices)

    def coordinate(self):
        progress = self.store.progress()
        progress.hurried = bool(progress.aborted)
        parts = (
            self.resolved,
            progress,
            self.store.devices(),
            list(self.devices),
            self.blobs,
            self.pace or BackToBackPace(),
        )
        self.nodes[COORDINATOR] = self.bus.add(Coordinator(*parts, has_neighbours=True), self.store.apply)
        return self

    def cancel(self):
        """Returns the seconds that it takes to close the ledger."""
        began = self.bus.now
        self.crash(COORDINATOR)
        if changes := self.nodes[COORDINATOR].machine.last_changes(began):
            self.store.apply(changes)
        aborted = replace(self.store.progress(), aborted="cancelled", ended="it was cancelled", released=True)
        self.store.apply(Changes([], [], aborted, []))
        return self.coordinate().run().bus.now - began

    def has_the_devices_own_rows(self):
        def key(name, row):
            return name, row.round, row.activity, row.attempt, row.bytes, row.grams

        own = Counter(key(name, row) for name, disk in self.disks.items() for row in disk.ledger)
        kept = (row for row in self.store.ledger() if row.activity not in ("network", "supply", "server"))
        return own == Counter(key(row.device, row) for row in kept if row.device)


@pytest.mark.parametrize("mode", ["fa-d", "cfa"])
def test_two_runs_of_one_experiment_side_by_side_neither_hear_nor_pay_for_each_other(tmp_path, mode):
    def downloaded(run):
        return sum(row.bytes for row in run.store.ledger() if (row.activity, row.detail) == ("download", "payload"))

    alone = Run(tmp_path, "c", mode, "round-robin").run()
    one = Run(tmp_path, "a", mode, "round-robin")
    other = Run(tmp_path, "b", mode, "round-robin", beside=one).run()
    assert model_hash(one.run()) == model_hash(other) and downloaded(one) == downloaded(other) == downloaded(alone)
    assert mode == "cfa" or model_hash(one) == fault_free_hash(mode, "round-robin")
    assert not [text for text in one.notices if "Dropped" in text]
    assert not [topic for topic, _ in one.published if topic == topics.DISCOVER or "payload" in topic]


@pytest.mark.parametrize("mode", ["fa-d", "fa", "cfa", "split"])
def test_a_cancelled_run_has_every_row_of_its_devices_with_the_trainings_under_way(tmp_path, mode):
    run = Run(tmp_path, "a", mode)
    run.run(until=lambda: run.round == 3 and any(device.began_in == 3 for device in run.store.devices()))
    assert run.cancel() < 60 and run.store.status() == ("cancelled", "it was cancelled") and not run.store.can_resume()
    assert any(row.round == 3 and row.activity == "training" and row.grams for row in run.store.ledger())
    assert any(row.round == 3 and row.activity == "infrastructure" and row.joules for row in run.store.ledger())
    assert run.has_the_devices_own_rows() and {d.participation for d in run.store.devices()} == {"finished"}


def test_a_training_that_has_to_be_killed_still_has_a_figure(tmp_path):
    run = Run(tmp_path, "a", "fa")
    run.run(until=lambda: run.round == 1 and run.store.devices()[0].at_work)
    run.bus.at(run.bus.now + 0.1, lambda: run.crash("a-device-0", downtime_s=1))
    run.cancel()
    (row,) = (e for e in run.store.ledger() if (e.round, e.device, e.activity) == (1, "a-device-0", "training"))
    assert "restarted to stop it" in row.note and row.grams > 0


@pytest.mark.parametrize("suspends", [False, True])
def test_a_sleeper_is_freed_at_once_unless_it_is_suspended_and_then_when_it_wakes(tmp_path, suspends):
    def freed():
        return sum(text == "Run a has finished." for text in run.notices)

    run = Run(tmp_path, "a", settings=HOURLY, pace=FixedPace(10, 3600, 120), suspends=suspends)
    run.bus.at(5400, lambda: None)
    run.run(until=lambda: run.bus.now >= 5400)
    assert run.cancel() < 60 and freed() == (0 if suspends else DEVICES)
    Run(tmp_path, "b", beside=run).run()  # its schedule replaces the other's on the common topic
    run.run(until=lambda: freed() == DEVICES)


def test_nobody_waits_for_a_revoked_device_and_a_run_without_enough_left_fails(tmp_path):
    run = Run(tmp_path, "a", "fa", "round-robin", settings={"timing.deadline": "7d"})
    run.run(until=lambda: run.round == 1)
    run.crash("a-device-0")
    run.nodes[COORDINATOR].machine.note_revoked(["a-device-0"])
    assert run.run(until=lambda: run.round == 4).bus.now < 86_400
    for name in run.devices:
        run.crash(name)
    run.nodes[COORDINATOR].machine.note_revoked(run.devices)
    with pytest.raises(Failed, match="revoked"):
        run.run()
