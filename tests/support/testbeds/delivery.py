"""A testbed's run on the in-memory bus, with real enrolments, bundles and confined processes."""

import contextlib
import itertools
import sys
from dataclasses import replace

import pytest

from device_agent.bundles.policy import CodePolicy
from device_agent.config.from_join_file import open_device, with_full_paths
from device_agent.config.join_file import read_join_file
from device_agent.runtime.agent import Agent
from device_agent.runtime.state_dir import StateDir
from lowtide.config.experiment_file import load_experiment
from lowtide.runner.handle import Observer, open_run
from lowtide.simulation.bus import Bus
from lowtide.testbed.code import with_code
from lowtide.testbed.enrolment import enroll
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.rounds.pace import BackToBackPace
from lowtide_core.errors import Failed
from lowtide_core.runtime import events
from lowtide_core.runtime.policy import TESTBED
from tests.support.testbeds.lan import make_testbed

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="delivered code runs only on Linux and Android")


class _Joined(Exception):
    pass


class Lab:
    """`alter` stands for a faulty broker: it is given each event on its way to a device, and may change it."""

    def __init__(self, folder, devices=("a", "b"), **options):
        folder.mkdir(exist_ok=True)
        self.folder, self.testbed = folder, make_testbed(folder, *devices, **({"accept_code": True} | options))
        self.edits = {name: {} for name in devices}  # that owners have made to their join files
        self.alter, self.received, self.notices, self._runs = lambda name, event: event, [], [], itertools.count()

    def enroll(self, name, **options):
        enroll(self.testbed, name, self.folder / f"{name}.join", options, again=True)

    def run(self, settings):
        """Its summary. Its folder is `out`."""
        return self._run(settings, lambda: False)

    def problems(self, settings):
        """Each device's reason not to take part, as the coordinator has it before anyone is selected."""

        def have_answered():
            return all(device.problem or device.active for device in self.coordinator.registry.devices)

        with contextlib.suppress(_Joined, Failed):
            self._run(settings, have_answered)
        return {device.name: device.problem for device in self.coordinator.registry.devices}

    def _run(self, settings, stop):
        self.out, self.received, self.notices = self.folder / f"run {next(self._runs)}", [], []
        resolved = prepare(load_experiment(None, settings), TESTBED)
        resolved = with_code(resolved, self.testbed, self.edits, self.notices.append)

        def drive(handle):
            bus = Bus(lambda name, text: self.notices.append(f"{name}: {text}"))
            self.coordinator = handle.start(list(self.edits), BackToBackPace())
            node, agents = bus.add(self.coordinator, handle.save), [self._add_agent(bus, name) for name in self.edits]
            try:
                bus.run(lambda: node.stopped or stop())
            finally:
                for agent in agents:
                    agent._client and agent._client.leave()
            if not node.stopped:
                raise _Joined

        return open_run(resolved, self.out, Observer(), drive)

    def _add_agent(self, bus, name):
        path, home = self.folder / f"{name}.join", self.folder / f"{name}.home"
        home.mkdir(exist_ok=True)
        (home / "state.msgpack").unlink(missing_ok=True)  # or it would first return to a run that a test has left
        join = with_full_paths(replace(read_join_file(path), **self.edits[name]), self.folder, home, {})
        device, state = replace(open_device(join, home), code=CodePolicy.of(join, path, home)), StateDir(home)
        agent = Agent(device, state.load(), state.blobs, 1000 + next(self._runs))
        handle = agent.handle

        def receive(event, now):
            if isinstance(event, events.Received):
                self.received.append((name, event := self.alter(name, event)))
            return handle(event, now)

        agent.handle = receive
        bus.add(agent, state.save)
        return agent
