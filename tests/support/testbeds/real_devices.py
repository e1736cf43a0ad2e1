"""A testbed on the in-memory bus, whose devices really train, each from its own files and with its own back end."""

import functools
from dataclasses import replace

import numpy as np

from lowtide.simulation.fleet import build_fleet
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.storage.description import describe
from lowtide_core.learning.backends.choice import Backends
from lowtide_core.learning.backends.memory import FreeMemory
from lowtide_core.learning.backends.probe import Checked
from lowtide_core.learning.settings import LocalFiles
from lowtide_core.protocol.messages import Request
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.policy import REPLAY, TESTBED
from lowtide_profiles.grids import open_signals
from tests.support import simulation, tiny


def device(backend="auto", *, broken="", free=FreeMemory(), shares_versions=True, **own):  # noqa: B008
    def check(name):
        return Checked("", f"{name} dies here") if name == broken else Checked("1", "")

    return {"backends": Backends(backend, shares_versions, check, lambda: free), "own": LocalFiles(**own)}


@functools.cache
def _trace_once():
    """The first trace in a process takes seconds, which every forked tracing process would repeat."""
    prepare(tiny({"fleet.backend": "numpy"}), REPLAY)


class RealDevices(simulation.World):
    def __init__(self, folder, experiment, *devices):
        _trace_once()
        resolved = prepare(replace(experiment, fleet=replace(experiment.fleet, devices=len(devices))), TESTBED)
        simulated = replace(resolved, policy=REPLAY, signals=open_signals(experiment.fleet.grids, None))
        fleet = zip(build_fleet(simulated), devices, strict=True)
        real = [replace(each, policy=TESTBED, simulated_learner=None, **settings) for each, settings in fleet]
        self.open(folder, resolved, describe(resolved), real)

    def joined(self):
        """Runs until every device has said whether it can take part."""
        return self.start().run(until=lambda: all(each.problem or each.active for each in self.records))

    @property
    def records(self):
        return self.nodes[COORDINATOR].machine.registry.devices

    def graph_calls(self, name):
        sent = (message for topic, message in self.published if topic.endswith(name))
        return {each.call for each in sent if isinstance(each, Request) and each.subject == "graph"}


MODELS = """
import os
import torch
from torch import nn


def normed(shape, classes):
    first = nn.Sequential(nn.Flatten(), nn.Linear(int(torch.tensor(shape).prod()), 8), nn.BatchNorm1d(8))
    return nn.Sequential(first, nn.Sequential(nn.Tanh(), nn.Linear(8, 8)), nn.Linear(8, classes))


def partly_frozen(shape, classes):
    model = normed(shape, classes)
    model[0][1].requires_grad_(False)
    return model


def dropping(shape, classes):
    head, tail = nn.Sequential(normed(shape, 8), nn.Dropout()), nn.Sequential(nn.Dropout(), nn.Linear(8, classes))
    return nn.Sequential(head, tail)


def language(shape, classes):
    return nn.Sequential(nn.Embedding(classes, 8), nn.Linear(8, classes))


def linear(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))


class Squeeze(nn.Module):
    def forward(self, x):
        return x.squeeze()


def squeezing(shape, classes):
    return linear(shape, classes).append(Squeeze())


class Tabular(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.category, self.scores = nn.Embedding(4, 2), nn.Linear(shape[0] + 1, classes)

    def forward(self, x):
        return self.scores(torch.cat([self.category(x[:, 0].long()), x[:, 1:]], 1))


class Padded(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.scores = nn.Embedding(4, classes)

    def forward(self, x):
        return (self.scores(x) * (x > 0)[..., None]).sum(1) / (x > 0).sum(1, keepdim=True)


class FromOne(Padded):
    def forward(self, x):
        return self.scores(x - 1).sum(1)


class Gate(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x


def branching(shape, classes):
    return nn.Sequential(normed(shape, 8), Gate(), nn.Linear(8, classes))


class Dies(nn.Module):
    def forward(self, x):
        return os.kill(os.getpid(), 9) if type(x).__name__ == "FakeTensor" else x


def crashing(shape, classes):
    return nn.Sequential(normed(shape, classes), Dies())


def huber(outputs, targets):
    return nn.functional.smooth_l1_loss(outputs, targets)


def worst(outputs, targets):
    return (outputs - targets).abs().max()
"""


def own_files(folder):
    """A file of users' models, a text, and a table for each of two devices."""
    (folder / "own.py").write_text(MODELS)
    (folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 100)
    (folder / "tables").mkdir()
    for index, rows in enumerate((43, 58)):
        x = np.random.default_rng(index).normal(size=(rows, 2))
        table = np.c_[x, 500 + 100 * x @ [1, -2]]
        np.savetxt(folder / "tables" / f"{index}.csv", table, delimiter=",", header="a,b,y", comments="")
    return folder


def furthest(one, other):
    assert one.keys() == other.keys()
    return max(float(np.abs(one[name] - other[name]).max()) for name in one)


def trained(world):
    """The final model, and each round's metrics."""
    world.start().run()
    troubles = [notice for notice in world.notices if "cannot" in notice.lower() or ", device-" in notice[:20]]
    assert not troubles, troubles
    return world.nodes[COORDINATOR].machine.model.output, [each.metrics for each in world.store.rounds()]
