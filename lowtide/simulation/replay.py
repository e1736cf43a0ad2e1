"""`lowtide replay`: the coordinator and the agents on the in-memory bus."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from device_agent.runtime.agent import Agent
from device_agent.runtime.state import FORMAT, AgentState
from device_agent.runtime.state_dir import StateDir
from lowtide.runner.handle import RunHandle
from lowtide.simulation.bus import Bus
from lowtide.simulation.cohorts import cohorts_of, copy_agent
from lowtide.simulation.device_states import keep_latest_states
from lowtide.simulation.fleet import build_fleet
from lowtide.simulation.held_results import HeldResults
from lowtide.simulation.hindsight import hindsight_grams
from lowtide.simulation.scoring import BackgroundScorer
from lowtide.simulation.snapshots import ReplaySnapshot, Snapshots
from lowtide.simulation.timing import FleetTiming
from lowtide.simulation.workers import worker_pool
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.rounds.pace import BackToBackPace, FixedPace, Pace
from lowtide_coordinator.storage.progress import Changes
from lowtide_core.allocator import fewer_collections
from lowtide_core.protocol import topics
from lowtide_core.runtime.blob_store import BlobStore, MemoryBlobStore
from lowtide_core.runtime.coroutines import Coroutine, wait
from lowtide_core.runtime.port import Port

_WAKING_S = 0.01
_MOMENT_S = 1e-6  # every message that is under way arrives sooner
_POLL_S = 0.1
_AMPLE_S = 86_400.0


@dataclass(frozen=True)
class _ReplayPace(FixedPace):
    """A round ends only once no device is at work, late ones included, so that a snapshot can hold everything."""

    busy_until: Callable[[], float | None]

    def wait_for_messages(self, port: Port) -> Coroutine[None]:
        yield from wait(None, math.nextafter(port.now, math.inf))  # an idle device's messages take no time

    def wait_before_commit(self, port: Port) -> Coroutine[None]:
        return _until_idle(port, self.busy_until)


@dataclass(kw_only=True)
class _AsynchronousPace(BackToBackPace):
    busy_until: Callable[[], float | None]

    def wait_for_messages(self, port: Port) -> Coroutine[None]:
        return _until_idle(port, self.busy_until)

    def wait_before_commit(self, port: Port) -> Coroutine[None]:
        yield from wait(None, port.now + _MOMENT_S)


def _until_idle(port: Port, busy_until: Callable[[], float | None]) -> Coroutine[None]:
    yield from wait(None, port.now + _MOMENT_S)
    while (until := busy_until()) is not None:
        yield from wait(None, max(until, port.now + _POLL_S) + _MOMENT_S)


def replay(handle: RunHandle, workers: int | None = None) -> None:
    resolved, scratch, progress = handle.resolved, handle.folder.scratch, handle.folder.store.progress()
    devices, round_s, snapshots = (
        build_fleet(resolved, scratch),
        virtual_round_s(resolved),
        Snapshots(scratch / ".snapshots"),
    )
    snapshot = snapshots.load(progress.round) or ReplaySnapshot(progress.round * round_s)
    incarnation = progress.incarnation + (snapshot.coordinator is None)

    def notify(name: str, text: str) -> None:
        if name == topics.COORDINATOR:
            handle.observer.notice(text)

    def blobs_of(name: str) -> BlobStore:
        if not resolved.policy.trains:
            return MemoryBlobStore()
        blobs = StateDir(scratch / name, resolved.policy).blobs
        return blobs if asynchronous else held.before(blobs)

    def start_agent(record: DeviceRecord) -> Agent:
        if snapshot.agents:
            state = snapshot.state_of(record.name, resolved.config)
        else:  # release 0.1.0 kept the state in the device's folder
            state = (
                StateDir(scratch / record.name, resolved.policy).load() if progress.incarnation else AgentState(FORMAT)
            )
        return Agent(devices[record.device_index], state, blobs_of(record.name), incarnation)

    def add_copy(record: DeviceRecord, original: DeviceRecord) -> None:
        index, name = record.device_index, record.name
        agents[name] = copy_agent(agents[original.name], devices[index], index, blobs_of(name), incarnation, bus.now)
        bus.add(agents[name])

    def busy_until() -> float | None:
        if bus.transfers_until >= bus.now:
            return bus.transfers_until
        awake = (agents[name] for name in bus.connected if name != topics.COORDINATOR)
        return bus.computes_until if any(agent.busy for agent in awake) else None

    def save(changes: Changes) -> None:
        if changes.rounds and resolved.policy.trains:
            if asynchronous:
                snapshot.update_in_mid_task(coordinator, agents)
            else:
                snapshot.update(coordinator, agents)
            snapshots.save(coordinator.progress.round, snapshot)
            held.clear()
        scorer.save(changes)

    pace: Pace = _ReplayPace(0.0, round_s, _WAKING_S, busy_until)
    if asynchronous := resolved.mode.tasks_outlast_rounds:
        pace = _AsynchronousPace(busy_until=busy_until)
        pace.task_s = devices.task_s
    if resolved.by_cohort and not progress.incarnation:  # a run that has begun goes on as it began
        handle.folder.store.set_cohorts(cohorts_of(devices))
    cohorts, held = handle.folder.store.cohorts(), HeldResults()
    if resolved.policy.trains:
        handle.folder.blobs = held.before(handle.folder.blobs)
    coordinator = handle.start(resolved.device_names, pace, snapshot.coordinator, cohorts)
    coordinator.registry.on_separated.append(add_copy)
    for device in coordinator.registry.devices if asynchronous else ():
        device.ledger.owed = ()  # each device does that work again, or says that it was cut short
    with worker_pool(resolved, workers) as pool, fewer_collections():
        bus = Bus(notify, pool, speed_of=devices.link_speed)
        agents = {record.name: start_agent(record) for record in coordinator.registry.records}
        bus.now, scorer = snapshot.now, BackgroundScorer(handle, pool)
        head = None if snapshot.coordinator else bus.add(coordinator, save)
        for agent in agents.values():
            bus.add(agent)
        if head is None:  # they load their data before a round can open
            bus.run(lambda: bus.idle)
            head = bus.add(coordinator, save)
        bus.run(lambda: head.stopped)
        scorer.finish()
    if resolved.policy.trains:
        end = coordinator.progress.round
        snapshots.save(end, ReplaySnapshot.at_end(end * round_s, agents), last=True)
        keep_latest_states(scratch, agents)
    if (least := hindsight_grams(resolved, devices)) is not None:
        handle.folder.store.set_value("hindsight", least)


def virtual_round_s(resolved: ResolvedExperiment) -> float:
    """Long enough for the slowest device to probe, transfer and train, so that leases end just in time."""
    if resolved.config.accounting == "physical" and not resolved.config.sleeps:
        return 0.0  # there are no leases, and any slack would count as waiting
    if resolved.experiment.flower.app:  # nothing is known of its work
        return _AMPLE_S
    return min(1.2 * FleetTiming(resolved).longest_task_s(), resolved.deadline_s) + 0.5
