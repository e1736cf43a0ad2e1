"""The coordinator on a real broker."""

import asyncio
import sys
import time
from collections.abc import Sequence

from lowtide.runner.handle import RunHandle
from lowtide_coordinator.rounds.pace import BackToBackPace, FixedPace
from lowtide_core.mqtt.connection import Endpoint
from lowtide_core.mqtt.driver import ComputeThread, LiveDriver

_JUMP_S = 30.0
_LOOK_S = 1.0


async def coordinate(handle: RunHandle, endpoint: Endpoint, expected: Sequence[str]) -> None:
    """On the wall clock it starts anew, from its record, whenever that clock jumps or the machine has slept."""
    worker, loop = ComputeThread(), asyncio.get_running_loop()
    try:
        if handle.resolved.config.clock.wall:
            _mend_clock_set_back(handle)
        while True:
            clock, offset, booted = handle.resolved.config.clock, time.time() - loop.time(), _booted()
            pace = FixedPace(clock.start - offset, clock.round_s, clock.waking_s) if clock.wall else BackToBackPace()
            driver = LiveDriver(
                handle.start(expected, pace), endpoint, worker, save=handle.save, notify=handle.observer.notice
            )
            running = asyncio.create_task(driver.run())
            try:
                while not (clock.wall and abs(time.time() - loop.time() - offset) > _JUMP_S):
                    if (await asyncio.wait([running], timeout=_LOOK_S))[0]:
                        return running.result()
            finally:
                running.cancel()
                await asyncio.wait([running])
            if abs(jump_s := _booted() - booted) > _JUMP_S:
                _shift(handle, jump_s)
    finally:
        worker.close()


def _booted() -> float:
    """By the wall clock. It changes when that clock is set, and not when the machine sleeps."""
    if sys.platform == "win32":
        return time.time() - time.monotonic()
    return time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _mend_clock_set_back(handle: RunHandle) -> None:
    """While the coordinator was down. A clock that was set forward cannot be told from a long stop."""
    clock, round = handle.resolved.config.clock, handle.folder.store.progress().round
    if time.time() < clock.interval(max(0, round - 1))[0] - _JUMP_S:
        _shift(handle, time.time() - clock.interval(round)[0])


def _shift(handle: RunHandle, seconds: float) -> None:
    way, round = "forward" if seconds > 0 else "back", handle.folder.store.progress().round
    note = (
        f"The coordinator's clock was set {way} by about {abs(seconds) / 3600:.2g} h in round {round + 1}. "
        "The run follows it; rows from before then were priced at the earlier clock's times."
    )
    handle.folder.shift_clock(seconds, note)
    handle.observer.notice(note)
