"""A run on the in-memory bus in which messages can be lost, repeated and delayed, and any party can crash."""

import functools
import hashlib
import math
import random
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from device_agent.runtime.agent import Agent
from device_agent.runtime.state import FORMAT, AgentState
from lowtide.config.experiment_file import load_experiment
from lowtide.simulation.bus import Bus
from lowtide.simulation.fleet import build_fleet
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.rounds.pace import BackToBackPace
from lowtide_coordinator.server import Coordinator
from lowtide_coordinator.storage.description import describe
from lowtide_coordinator.storage.store import Store
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.split.cut import Cut, Splittable
from lowtide_core.learning.tensors import ModelSpec, TensorSpec
from lowtide_core.learning.workloads.base import PoolsData, ResolvedWorkload
from lowtide_core.learning.workloads.interface import Update
from lowtide_core.protocol import records
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.blob_store import MemoryBlobStore
from lowtide_core.runtime.policy import REPLAY, TESTBED
from tests.support.secure_sums import SumWatcher

DEVICES, ROUNDS, CAP = 6, 8, 4
PARAMETERS = 140_000  # three chunks
LONGEST_S = 200_000
SECURE = "fa-d, secure"  # stands for a mode
_SECURE = {"mode": "fa-d", "privacy.secure_aggregation": True, "privacy.min_devices": 2, "selection.per_round": 3}
SCENARIOS = [
    *[("fa-d", "ca-fcs"), ("fa-d", "random"), ("fa", "ca-fcs"), ("cfa", "round-robin"), ("cfa", "ca-fcs")],
    *[("split", "ca-fcs"), ("centralized", "ca-fcs"), ("fedbuff", "ca-fcs"), ("fedbuff", "round-robin")],
    *[(SECURE, "ca-fcs"), (SECURE, "random")],
]


@dataclass(frozen=True)
class Marking(ResolvedWorkload, Splittable, PoolsData):
    """Each training adds 1 at an index of its own, so the final model shows how often each update was counted."""

    config: TaskConfig
    spec: ModelSpec
    bad: tuple = ()  # a device, and what it adds instead

    def initial(self, context):
        return {"marks": np.zeros(PARAMETERS, "f4")}

    def train(self, model, context):
        marks = model["marks"].copy()
        marks[context.round * DEVICES + context.device] += self._mark(context)
        return Update({"marks": marks}, 10)

    def _mark(self, context):
        return self.bad[1] if self.bad[:1] == (context.device,) else 1

    def cuts(self):
        return Cut(1, 0.5, 1, 0, (8,)), Cut(2, 1.0, 1, 0, last=True)

    def open_head(self, cut, head, context):
        return Half(iter([bytes(cut.up_bytes(2))] * 2), lambda: self.train(head, context).tensors)

    def open_tail(self, cut, tail, context):
        return Half(iter(()), dict)

    def uploads_data_in(self, round):
        return round % 4 == 0

    def export_data(self, context):
        return np.array([context.device, self._mark(context)], "<f4").tobytes()

    def data_bytes(self, round, device_index):
        return 8

    def check_data(self, upload):
        if not np.isfinite(np.frombuffer(upload, "<f4")).all():
            raise records.Malformed("its data is not finite")

    def data_scale(self, upload):
        return float(np.frombuffer(upload, "<f4")[1])

    def train_pooled(self, model, uploads, context):
        marks = model["marks"].copy()
        for device, mark in (np.frombuffer(upload, "<f4") for upload in uploads):
            marks[context.round * DEVICES + int(device)] += mark
        return Update({"marks": marks}, 10)


@dataclass(frozen=True)
class Half:
    batches: object
    tensors: object

    def advance(self, reply):
        return next(self.batches, None)

    def step(self, batch, samples):
        return bytes(4 * 8 * samples)

    def metrics(self, samples):
        return {}


@functools.cache
def marking_experiment(mode, strategy, extra=()):
    settings = {
        "mode": mode,
        "rounds": ROUNDS,
        "fleet.devices": DEVICES,
        "selection.per_round": 2,
        "selection.max_selections": CAP,
        "selection.strategy": strategy,
        "timing.deadline": "10m",
        "timing.horizon": 3,
    } | {"split": {"split.cut": 1}, "fedbuff": {"selection.per_round": 3, "fedbuff.buffer": 2}}.get(mode, {})
    settings |= _SECURE if mode == SECURE else {}
    resolved = prepare(load_experiment(None, settings | dict(extra)), TESTBED)
    model_spec = replace(resolved.config.model_spec, parameters=(TensorSpec("marks", (PARAMETERS,)),))
    resolved = replace(
        resolved,
        workload=Marking(resolved.workload.config, model_spec),
        config=replace(resolved.config, model_spec=model_spec),
        codec=UpdateCodec(model_spec, resolved.config.compression, 0, resolved.algorithm.extras_bytes),
    )
    resolved = replace(resolved, config=replace(resolved.config, mode_settings=resolved.mode.settings(resolved)))
    devices = build_fleet(replace(resolved, policy=REPLAY))
    if mode == SECURE:  # real devices store their updates, and so take part again after a crash
        devices = [replace(device, policy=replace(REPLAY, real_devices=True)) for device in devices]
    return resolved, describe(resolved), devices


@dataclass
class Faults:
    loss: float = 0.0
    duplication: float = 0.0
    delay_s: float | None = 0.0  # mean; delays reorder messages. 0 is a steady millisecond, and None no time at all
    crashes: int = 0
    downtime_s: float = 0.0  # at most

    @classmethod
    def drawn(cls, rng):
        return cls(
            rng.choice([0, 0.02, 0.1, 0.3]),
            rng.choice([0, 0.05, 0.3]),
            rng.choice([None, 0.001, 0.3, 3]),
            rng.choice([0, 2, 6, 12]),
            rng.choice([1, 30, 2000]),
        )


@dataclass
class Disk:
    state: bytes = field(default_factory=lambda: records.pack(AgentState(FORMAT)))
    blobs: MemoryBlobStore = field(default_factory=MemoryBlobStore)
    ledger: list = field(default_factory=list)

    def save(self, changes):
        self.state = records.pack(changes.state)
        self.ledger += changes.entries


class World:
    """Parties keep nothing across a crash but what they saved."""

    app = None  # a Flower app's ServerApp

    def __init__(self, folder, mode="fa-d", strategy="ca-fcs", faults=None, seed=0, settings=None):
        self.open(folder, *marking_experiment(mode, strategy, tuple((settings or {}).items())), faults, seed)

    def open(self, folder, resolved, description, devices, faults=None, seed=0):
        self.resolved, self.devices = resolved, {device.name: device for device in devices}
        self.faults, self.rng = faults or Faults(), random.Random(seed)
        self.notices, self.published, self.nodes = [], [], {}
        self.sums = SumWatcher()
        self.blocked = lambda publish, receiver: False
        self.bus = Bus(lambda name, text: self.notices.append(text), network=self._carry)
        Store.create(folder / "run.sqlite", description, "5eed")
        self.store, self.blobs = Store(folder / "run.sqlite", resumable=True), MemoryBlobStore()
        self.store.database.execute("PRAGMA synchronous = OFF")
        self.disks = {name: Disk() for name in self.devices}

    def start(self, *names):
        for name in names or (COORDINATOR, *self.devices):
            if name == COORDINATOR:
                progress, devices = self.store.progress(), self.store.devices()
                progress.grams = self.store.total_grams()
                parts = self.resolved, progress, devices, list(self.devices), self.blobs, BackToBackPace()
                machine = Coordinator(*parts, app=self.app)
                self.nodes[name] = self.bus.add(machine, self.store.apply)
            else:
                disk = self.disks[name]
                state, incarnation = records.unpack(disk.state, AgentState), self.rng.randrange(1, 1 << 31)
                self.nodes[name] = self.bus.add(Agent(self.devices[name], state, disk.blobs, incarnation), disk.save)
        return self

    def crash(self, name, downtime_s=math.inf):
        if self.nodes[name].alive:
            self.bus.kill(self.nodes[name])
            if downtime_s < math.inf:
                self.bus.at(self.bus.now + downtime_s, lambda: self.start(name))

    def run(self, until=None):
        def done():
            assert self.bus.now < LONGEST_S, "the run hangs"
            return until() if until else self.nodes[COORDINATOR].stopped

        self.bus.run(done)
        return self

    @property
    def round(self):
        return self.nodes[COORDINATOR].machine.progress.round

    @property
    def model(self):
        return np.concatenate([tensor.ravel() for tensor in self.nodes[COORDINATOR].machine.model.output.values()])

    def _carry(self, publish, receiver):
        faults, rng = self.faults, self.rng
        if self.resolved.config.privacy.secure_aggregation:
            self.sums.see(id(self.store), publish)
        self.published.append((publish.topic, publish.packet.message))
        if faults.crashes and rng.random() < faults.crashes / 400:  # a run has about that many messages
            victim, downtime_s = (
                rng.choice([COORDINATOR, COORDINATOR, *self.devices]),
                rng.uniform(0, faults.downtime_s),
            )
            self.bus.at(self.bus.now + rng.choice([0, rng.random()]), lambda: self.crash(victim, downtime_s))
            faults.crashes -= 1
        if self.blocked(publish, receiver) or rng.random() < faults.loss:
            return []
        copies = 2 if rng.random() < faults.duplication else 1
        if faults.delay_s is None:
            return [0] * copies
        return [rng.expovariate(1 / faults.delay_s) if faults.delay_s else 0.001 for _ in range(copies)]


def model_hash(world):
    return hashlib.sha256(world.model.tobytes()).hexdigest()


@functools.cache
def fault_free_hash(mode, strategy):
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder), mode, strategy).start().run()
        world.store.close()
        return model_hash(world)
