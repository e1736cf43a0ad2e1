"""One seed draws a mode, the network's faults, crashes and further troubles, runs them, and checks every promise."""

import contextlib
import copy
import functools
import math
import random
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowtide_coordinator.storage.store import Store
from lowtide_core.errors import Failed
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime import events
from lowtide_core.runtime.blob_store import MemoryBlobStore
from tests.support.simulation import CAP, DEVICES, ROUNDS, SCENARIOS, SECURE, Faults, World, fault_free_hash, model_hash

MAX_MESSAGES = 60_000  # a calm run has some hundreds


@dataclass(frozen=True)
class Troubles:
    deadline: str = "10m"
    interleaved: bool = False  # the run is stopped for another, and then resumed
    restored: int = 0  # agents whose folder is put back from a backup
    bad: tuple = ()  # see Marking
    budget: float | None = None  # as a share of what the whole run takes

    @classmethod
    def drawn(cls, rng, training_s):
        deadlines = [f"{share * seconds:.3f}s" for share in (0.5, 1.1) for seconds in training_s]
        choices = {
            "deadline": rng.choice(deadlines),
            "interleaved": True,
            "restored": rng.choice([1, 3]),
            "bad": (rng.randrange(DEVICES), rng.choice([255.0, 1e20, math.nan])),
            "budget": rng.uniform(0.02, 1.3),
        }
        return cls(**{name: choices[name] for name in rng.sample(sorted(choices), rng.choice([0, 1, 1, 1, 2, 3]))})


class TroubledWorld(World):
    """It counts each training as a device's processor begins it, whatever the device then records or says."""

    def __init__(self, folder, mode, strategy, faults, seed, troubles, budget):
        settings = {"timing.deadline": troubles.deadline} | ({"stop.grams": budget} if budget else {})
        super().__init__(folder, mode, strategy, faults, seed, settings)
        workload = replace(self.resolved.workload, bad=troubles.bad)
        self.resolved = replace(self.resolved, workload=workload)
        self.devices = {
            n: replace(d, simulated_learner=replace(d.simulated_learner, workload=workload))
            for n, d in self.devices.items()
        }
        self.began, self.restores, self.failure = [], {}, ""  # each training's run, device and time
        self.known_at_restore = Counter()
        self.completed = []  # likewise, of those that ran in one piece
        self.starts, self._server_s = Counter(), self.rng.choice([0.0, 0.01, 0.1])
        self.runs = {"5eed": (self.store, self.blobs)}
        if troubles.interleaved:
            Store.create(folder / "other.sqlite", self.store.description(), "07e4")
            self.runs["07e4"] = Store(folder / "other.sqlite", resumable=True), MemoryBlobStore()
            self.runs["07e4"][0].database.execute("PRAGMA synchronous = OFF")
        self._agenda = sorted(
            (self.rng.randrange(20, 300), self.rng.random(), functools.partial(self._back_up, name))
            for name in self.rng.sample(sorted(self.devices), troubles.restored)
        )

    def start(self, *names):
        names = [name for name in names or (COORDINATOR, *self.devices) if not self._is_up(name)]
        for name in names:
            super().start(name)
            self.starts[name] += 1
            (self._slow_down if name == COORDINATOR else self._watch)(self.nodes[name].machine)
        return self

    def serve(self, run, messages=math.inf):
        """Until it ends, or for that many messages. A run that fails is resumed, as its user would."""
        self.crash(COORDINATOR) if self._is_up(COORDINATOR) else None
        self.store, self.blobs = self.runs[run]
        end = len(self.published) + messages
        for _ in range(ROUNDS):
            try:
                self.start(COORDINATOR).run(lambda: self.nodes[COORDINATOR].stopped or len(self.published) > end)
                self.failure = ""
                return
            except Failed as error:
                self.failure = str(error)
                self.crash(COORDINATOR)
                self.bus.at(later := self.bus.now + self.faults.downtime_s + 1, lambda: None)
                self.run(lambda later=later: self.bus.now >= later)

    def _is_up(self, name):
        return name in self.nodes and self.nodes[name].alive

    def _slow_down(self, coordinator):
        """Devices then check in while it merges and saves."""
        scheduler, submit = coordinator.scheduler, coordinator.scheduler._submit

        def submit_slowly(work):
            work.seconds += self._server_s
            submit(work)

        scheduler._submit = submit_slowly

    def _watch(self, agent):
        handle = agent.handle

        def watching(event, now):
            if isinstance(event, events.Computed) and event.work.seconds and event.work.portable:
                self.completed.append((agent.snapshot().run.run, agent.port.name, len(self.published)))
            actions = handle(event, now)
            for action in actions:
                if isinstance(action, events.Compute) and action.seconds and self._opens_training(agent, action):
                    self.began.append((agent.snapshot().run.run, agent.port.name, len(self.published)))
            return actions

        agent.handle = watching

    def _opens_training(self, agent, work):
        """In split learning, that is the step which has no reply to finish."""
        return work.portable or getattr(work.call, "args", ()) == (b"",)

    def _back_up(self, name):
        disk = self.disks[name]
        restore = functools.partial(self._restore, name, disk.state, copy.deepcopy(disk.blobs))
        self._agenda = sorted(
            [*self._agenda, (len(self.published) + self.rng.randrange(200), self.rng.random(), restore)]
        )

    def known_trainings(self, name):
        ledger = self.runs["5eed"][0].ledger()
        return sum((e.device, e.activity) == (name, "training") and e.grams is not None for e in ledger)

    def _restore(self, name, state, blobs):
        self.known_at_restore[name] = self.known_trainings(name)
        self.crash(name, downtime_s=1)
        self.disks[name].state, self.disks[name].blobs, self.restores[name] = state, blobs, len(self.published)

    def _carry(self, publish, receiver):
        assert len(self.published) < MAX_MESSAGES + 50 * self.bus.now, "the run spins"
        while self._agenda and self._agenda[0][0] <= len(self.published):
            self.bus.at(self.bus.now, self._agenda.pop(0)[2])
        return super()._carry(publish, receiver)


@functools.cache
def calm_run(mode, strategy):
    """Its grams, those of its costliest round, and how long its trainings take."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing((world := World(Path(folder), mode, strategy)).store),
    ):
        store = world.start().run().store
        seconds = sorted({device.details.seconds for device in store.devices()})
        return store.total_grams(), max(totals.grams_total for totals in store.totals_by_round(0, ROUNDS)), seconds


def simulate(seed, scenario=None):
    """Asserts every promise, and returns whether the model had to be the fault-free one."""
    rng = random.Random(seed)
    mode, strategy = scenario or SCENARIOS[seed % len(SCENARIOS)]
    grams, round_grams, training_s = calm_run(mode, strategy)
    faults = rng.choice([Faults(delay_s=None), Faults(), Faults.drawn(rng), Faults.drawn(rng), Faults.drawn(rng)])
    steady, troubles = not (faults.loss or faults.crashes or faults.delay_s), Troubles.drawn(rng, training_s)
    budget = troubles.budget and troubles.budget * grams
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        world = TroubledWorld(Path(folder), mode, strategy, faults, seed, troubles, budget)
        for store, _ in world.runs.values():
            stack.enter_context(store)
        world.start(*world.devices)
        if troubles.interleaved:
            world.serve("5eed", rng.randrange(30, 300))
            world.serve("07e4", rng.choice([rng.randrange(30, 300), math.inf]))
        world.serve("5eed")
        if world.failure:
            assert troubles.deadline != "10m" or not steady, f"the run failed: {world.failure}"
            return False
        rounds = world.store.rounds()
        assert [record.round for record in rounds] == list(range(len(rounds) if budget else ROUNDS))
        _check_ledger(world, mode, steady and not troubles.interleaved)
        _check_fairness(world, mode, strategy)
        _check_model(world, mode, troubles)
        if budget and steady and not (troubles.interleaved or troubles.restored):
            assert not rounds or world.store.total_grams() <= budget, "the budget was overrun"
            assert len(rounds) == ROUNDS or world.store.total_grams() > budget - 3 * round_grams, "it stopped far short"
        if mode == "fedbuff":  # its model follows the order of arrival, which `_check_model` has read
            return False
        if compared := len(rounds) == ROUNDS and not troubles.bad and not any(record.flags for record in rounds):
            assert model_hash(world) == fault_free_hash(mode, strategy), "the model differs from the fault-free one"
        return compared


def _check_ledger(world, mode, steady):
    """Against the trainings that were really begun. Only a lost message, or a lost folder, may hide one."""
    ledger = list(world.store.ledger())
    keys = Counter(
        (e.device, e.round, e.activity, e.detail, e.attempt) for e in ledger if e.activity in ("training", "server")
    )
    assert max(keys.values(), default=1) == 1, f"an attempt was recorded twice: {keys.most_common(1)}"
    assert all(e.grams is None or e.grams >= 0 for e in ledger)
    for device in world.store.devices():
        rows = sum((e.device, e.activity) == (device.name, "training") for e in ledger)
        began = [when for run, name, when in world.began if (run, name) == ("5eed", device.name)]
        before_first_step = world.starts[device.name] - 1 if mode == "split" else 0  # it may be killed there
        assert rows <= len(began) + before_first_step, "the ledger has work that was never done"
        if device.participation == "finished":
            since = -1 if steady else world.restores.get(device.name, -1)
            assert rows >= sum(when > since for when in began), "work went unrecorded"
            known = world.known_trainings(device.name) - world.known_at_restore[device.name]
            since = world.restores.get(device.name, -1)
            completed = sum(
                (run, name) == ("5eed", device.name) and when > since for run, name, when in world.completed
            )
            assert known >= completed, "the cost of a training was lost"


def _check_fairness(world, mode, strategy):
    rounds, ledger = world.store.rounds(), list(world.store.ledger())
    for device in world.store.devices() if mode != "centralized" else ():
        asked = {record.round for record in rounds if device.name in record.devices}
        trained = {e.round for e in ledger if (e.device, e.activity) == (device.name, "training")}
        began = {round for round in trained if round in asked or mode == "cfa"}  # a table asks, too
        if device.participation == "finished" and device.name not in world.restores:
            assert device.trainings == len(began), "a fairness count is untrue"
        if strategy == "ca-fcs":
            assert len(began) <= CAP, "the cap was broken"
            assert not any(round + 1 in asked for round in asked), "a device was selected twice running"


def _check_model(world, mode, troubles):
    assert (abs(world.model) <= 1.001).all(), "a bad update reached the model"
    names = [device.name for device in world.store.devices()]
    for record in world.store.rounds() if mode in ("fa-d", "split", SECURE) else ():
        marks = world.model[record.round * DEVICES :][:DEVICES]
        counted = [names[device_index] for device_index in np.flatnonzero(marks)]
        assert len(counted) == record.merged and set(counted) <= set(record.devices)
        assert np.allclose(marks[marks != 0], 1 / max(1, record.merged)), "an update was counted twice"
    if mode == "fedbuff":
        expected = np.zeros_like(world.model)
        for record in world.store.rounds():
            merged = [arrival for arrival in record.arrivals if arrival.outcome == "merged"]
            assert len(merged) == record.merged
            for arrival in merged:
                weight = (1 + record.round - arrival.started_in) ** -0.5
                expected[arrival.started_in * DEVICES + arrival.device_index] = weight / len(merged)
        assert np.allclose(world.model, expected, atol=1e-6), "an update was lost, counted twice or weighted wrongly"
    outliers = {p.device for record in world.store.rounds() for p in record.problems if p.flag == "outlier"}
    assert outliers <= {names[index] for index in troubles.bad[:1]}, "a healthy device was left out"
