"""Real sleep between rounds: suspend to RAM on a PC, or power off until the alarm on a Raspberry Pi 5."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lowtide_core.errors import require

_LONGEST_S = 23 * 3600  # some alarms reach less than a day ahead; the agent then stays up for the rest


def _run(command: Sequence[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.strip()}")


def _seconds_suspended() -> float:
    """Since boot: of Linux's two steady clocks, only one runs through a suspend."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


@dataclass(frozen=True)
class System:
    """The parts of the operating system that suspending uses. Tests replace them."""

    root: Path = Path("/")
    find: Callable[[str], str | None] = shutil.which
    run: Callable[[Sequence[str]], None] = _run
    seconds_suspended: Callable[[], float] = _seconds_suspended

    def require(self, method: str, program: str, control: str) -> Path:
        path, cure = self.root / control, 'Set suspend = "never" in the join file.'
        require(path.exists(), f"This device cannot sleep by {method}: it has no {path}. {cure}")
        require(os.access(path, os.W_OK), f"Sleeping by {method} writes to {path}. Run the agent as root. Or: {cure}")
        require(self.find(program), f"Sleeping by {method} needs the program {program} on the PATH. {cure}")
        return path


class Method(Protocol):
    """A way to suspend the device for a given time."""

    shortest_s: float  # a shorter sleep would not repay the waking

    def sleep(self, seconds: int) -> float:
        """Returns the seconds that the monotonic clock missed. Raises OSError."""


class Rtcwake:
    """Suspends to memory with the program rtcwake."""

    shortest_s = 60.0

    def __init__(self, system: System) -> None:
        self._system = system
        system.require("rtcwake", "rtcwake", "sys/power/state")

    def sleep(self, seconds: int) -> float:
        before = self._system.seconds_suspended()
        self._system.run(["rtcwake", "--mode", "mem", "--seconds", str(seconds)])
        return max(0.0, self._system.seconds_suspended() - before)


class WakeAlarm:
    """Waking is a cold boot, after which the service starts the agent from its state on disk."""

    shortest_s = 600.0
    _BOOT_S = 60

    def __init__(self, system: System) -> None:
        self._system = system
        self._alarm = system.require("wakealarm", "systemctl", "sys/class/rtc/rtc0/wakealarm")

    def sleep(self, seconds: int) -> float:
        self._alarm.write_text("0")  # the kernel refuses a new alarm while one is pending
        self._alarm.write_text(f"+{seconds - self._BOOT_S}")
        if not self._alarm.read_text().strip():
            raise OSError("the clock did not take the alarm")  # and nothing else would wake the board
        self._system.run(["systemctl", "poweroff"])
        return 0.0


def open_suspend(
    name: str, on_wall_clock: Callable[[], bool], notify: Callable[[str], None], system: System | None = None
) -> Callable[[float], float] | None:
    """The live driver's `suspend`. Off the wall clock a lease is a guess, so the device only disconnects."""
    if name == "never":
        return None
    methods: dict[str, Callable[[System], Method]] = {"rtcwake": Rtcwake, "wakealarm": WakeAlarm}
    method = methods[name](system or System())

    def suspend(seconds: float) -> float:
        if seconds < method.shortest_s or not on_wall_clock():
            return 0.0
        whole_s = int(min(seconds, _LONGEST_S))
        notify(f"Sleeping for {whole_s} s by {name}.")
        try:
            return method.sleep(whole_s)
        except OSError as error:
            notify(f"Staying awake: {error}")
            return 0.0

    return suspend
