"""The agent on a real broker, and as a process of its own on a real device."""

import asyncio
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from device_agent.availability.suspend import open_suspend
from device_agent.config.device_config import DeviceConfig
from device_agent.config.from_join_file import open_device, with_full_paths
from device_agent.config.join_file import read_join_file
from device_agent.energy.companion import serve_meter
from device_agent.meters.base import Place
from device_agent.meters.support.factory import open_meter
from device_agent.runtime.agent import Agent
from device_agent.runtime.state_dir import StateDir
from lowtide_core.errors import Failed, Refused, require
from lowtide_core.exits import say
from lowtide_core.locks import locked
from lowtide_core.mqtt.connection import Endpoint
from lowtide_core.mqtt.driver import ComputeThread, LiveDriver, new_incarnation
from lowtide_core.protocol.topics import METER_SUFFIX, metered_device


async def drive_agent(
    device: DeviceConfig,
    state: StateDir,
    endpoint: Endpoint,
    thread: ComputeThread,
    notify: Callable[[str], None],
    *,
    suspend: Callable[[float], float] | None = None,
    one_run: bool = False,
) -> None:
    try:
        agent = Agent(device, state.load(), state.blobs, new_incarnation(), one_run=one_run)
        await LiveDriver(agent, endpoint, thread, save=state.save, notify=notify, suspend=suspend).run()
    except OSError as error:
        raise Failed(f"{device.name} cannot write to {state.folder}: {error.strerror}. Fix that.") from error


def serve_companion(path: Path, host: str | None, folder: Path | None, overrides: Mapping[str, str]) -> None:
    join = read_join_file(path)
    require(
        metered_device(join.name),
        f"{path} is a device's file. A meter has its own: `lowtide enroll TESTBED {join.name}{METER_SUFFIX}`.",
    )
    folder = folder or join.default_home()
    join = with_full_paths(join, path.parent, folder, overrides)
    asyncio.run(serve_meter(open_meter(join.meter or "adb", Place(folder)), join.endpoint(host), say))


def serve(path: Path, host: str | None, folder: Path | None, overrides: Mapping[str, str], *, one_run: bool) -> None:
    """Runs until it is interrupted or revoked, or, with `one_run`, until an experiment has finished."""
    join = read_join_file(path)
    require(metered_device(join.name) is None, f"{path} is a meter companion's. Start it with `lowtide meter`.")
    endpoint, folder = join.endpoint(host), folder or join.default_home()
    if os.name == "posix" and path.stat().st_mode & 0o044:
        say(f"Warning: other users can read {path}, and with it pose as this device. Run: chmod 600 {path}")
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        (folder / ".lock").touch()
    except OSError as error:
        raise Refused(f"{folder} cannot hold the agent's state: {error.strerror}. Pass --home DIR.") from error

    state = StateDir(folder)

    def on_wall_clock() -> bool:
        return (run := state.load().run) is not None and run.config.clock.wall

    with locked(folder / ".lock", f"Another agent is running in {folder}. Stop it, or pass another --home."):
        try:
            suspend = open_suspend(join.suspend, on_wall_clock, say)
            device = open_device(with_full_paths(join, path.parent, folder, overrides), folder)
            grid, energy = device.signal.info.label, device.estimator.name
            say(f"{device.name}: grid {grid}, energy from {energy}, state in {folder}")
            say(f"Waiting for an experiment at {endpoint.host}:{endpoint.port}.")
            asyncio.run(drive_agent(device, state, endpoint, ComputeThread(), say, suspend=suspend, one_run=one_run))
        except OSError as error:
            raise Failed(
                f"The agent stopped: {error.strerror or error}. Once that is mended (a full disk under "
                f"{folder}, for instance), the same command resumes the run."
            ) from error
