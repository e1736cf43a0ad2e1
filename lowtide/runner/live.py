"""The coordinator on a real broker."""

import asyncio
import time
from collections.abc import Sequence

from lowtide.runner.handle import RunHandle
from lowtide_coordinator.rounds.pace import FixedPace, FreePace, Pace
from lowtide_core.mqtt.connection import Endpoint
from lowtide_core.mqtt.driver import ComputeThread, LiveDriver

_LONGEST_BOOT_S = 120.0


async def coordinate(handle: RunHandle, endpoint: Endpoint, expected: Sequence[str]) -> None:
    clock = handle.resolved.config.clock
    pace: Pace = FreePace()
    if clock.wall:
        origin = asyncio.get_running_loop().time() - (time.time() - clock.start)
        pace = FixedPace(origin, clock.round_s, min(_LONGEST_BOOT_S, clock.round_s / 10))
    worker = ComputeThread()
    try:
        machine = handle.start(expected, pace)
        await LiveDriver(machine, endpoint, worker, save=handle.save, notify=handle.observer.notice).run()
    finally:
        worker.close()
