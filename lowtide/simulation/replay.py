"""`lowtide replay`: the coordinator and the agents on the in-memory bus."""

from device_agent.runtime.agent import Agent
from device_agent.runtime.state import FORMAT, AgentState
from device_agent.runtime.state_dir import StateDir
from lowtide.runner.handle import RunHandle
from lowtide.simulation.bus import Bus
from lowtide.simulation.fleet import build_fleet
from lowtide.simulation.hindsight import hindsight_grams
from lowtide.simulation.workers import worker_pool
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.rounds.pace import FixedPace
from lowtide_core.allocator import fewer_collections
from lowtide_core.protocol import topics
from lowtide_core.runtime.blob_store import MemoryBlobStore

_WAKING_S = 0.01


def replay(handle: RunHandle, workers: int | None = None) -> None:
    resolved, scratch = handle.resolved, handle.folder.scratch
    devices = build_fleet(resolved, scratch)
    round_s, first = virtual_round_s(resolved), handle.folder.store.progress().round
    coordinator = handle.start([device.name for device in devices], FixedPace(-first * round_s, round_s, _WAKING_S))
    incarnation = coordinator.progress.incarnation

    def notify(name: str, text: str) -> None:
        if name == topics.COORDINATOR:
            handle.observer.notice(text)

    with worker_pool(resolved, workers) as pool, fewer_collections():
        bus = Bus(notify, pool)
        head = bus.add(coordinator, handle.save)
        for device in devices:
            if resolved.policy.trains:
                state = StateDir(scratch / device.name, resolved.policy)
                bus.add(Agent(device, state.load(), state.blobs, incarnation), state.save)
            else:
                bus.add(Agent(device, AgentState(FORMAT), MemoryBlobStore(), incarnation))
        bus.run(lambda: head.stopped)
    if (least := hindsight_grams(resolved, devices)) is not None:
        handle.folder.store.set_value("hindsight", least)


def virtual_round_s(resolved: ResolvedExperiment) -> float:
    """Long enough for the slowest device to probe and train, so that leases end just in time."""
    work_size = resolved.workload.work_size(resolved.config.model_spec.samples or 1)
    slowest_s = max(profile.cost(work_size).seconds for profile in resolved.profiles)
    return min(1.2 * slowest_s, resolved.deadline_s) + 0.5
