"""What this device can do, and how to fix the rest."""

import platform
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from device_agent.availability.charger import find_charger
from device_agent.availability.wake_job import check_scheduler
from device_agent.installer.system import System
from device_agent.meters import METERS, MeterError, NotPermitted, Place, Unsupported, open_meter
from lowtide_core.errors import Refused
from lowtide_core.learning.backends.probe import check_backend

_BY_ADDRESS = "plug"  # it cannot be found, only named


@dataclass(frozen=True)
class Finding:
    """The state of one meter or one feature of the device."""

    subject: str
    state: Literal["works", "model", "absent", "not permitted", "failing", "advice"]
    detail: str  # what it covers, or else the cause and the cure


@dataclass(frozen=True)
class Diagnosis:
    """All that `lowtide doctor` reports."""

    device: list[Finding]
    meters: list[Finding]
    default_meter: str


def diagnose(place: Place) -> Diagnosis:
    meters = [try_meter(name, place) for name in METERS.built_in() if name != _BY_ADDRESS]
    advice = "To try one, run `lowtide doctor --meter plug,kind=tasmota,topic=TOPIC,broker=HOST`."
    meters.append(Finding(_BY_ADDRESS, "advice", advice))
    return Diagnosis(list(_examine_device(place)), meters, open_meter(None, place).name)


def try_meter(words: str, place: Place) -> Finding:
    """By a real read, since files and programs are often there and of no use."""
    name = words.partition(",")[0]
    try:
        meter = open_meter(words, place)
        watts = meter.watts()
    except Unsupported as error:
        return Finding(name, "absent", str(error))
    except NotPermitted as error:
        return Finding(name, "not permitted", str(error))
    except MeterError as error:
        return Finding(name, "failing", str(error))
    except Refused:
        raise  # the words are wrong, not the device
    except Exception as error:  # a user's own meter can raise anything
        return Finding(name, "failing", f"{type(error).__name__}: {error}")
    window = f"; needs {meter.shortest_s:g} s of work" if meter.shortest_s else ""
    now = "" if watts is None else f"; {watts:.3g} W now"
    return Finding(name, "works" if meter.source == "measured" else "model", f"Covers {meter.covers}{window}{now}.")


def _examine_device(place: Place) -> Iterator[Finding]:
    system = "Android" if place.android else platform.system()
    yield Finding("python", "works", f"{platform.python_version()} on {system} {platform.machine()}")
    for backend in ("numpy", "torch"):
        yield try_backend(backend, System.detect(place.android))
    try:
        charger = find_charger(place)
        now = {True: "attached", False: "not attached", None: "unknown"}[charger.is_attached()]
        yield Finding("charger", "works", f"Now {now} ({charger.source}).")
    except Refused as error:
        yield Finding("charger", "absent", str(error))
    if place.android:
        yield _try_wake_lock()
        yield Finding(
            "staying alive",
            "advice",
            "Android 12 and later kill busy processes (signal 9). From 14, turn on Developer options > Disable child "
            "process restrictions; from 12L, run `adb shell settings put global settings_enable_monitor_phantom_procs "
            "false`.",
        )


def _try_wake_lock() -> Finding:
    """It neither takes the lock nor schedules a job, so an agent that is running is not disturbed."""
    if shutil.which("termux-wake-lock") is None:
        return Finding("wake lock", "absent", "Outside Termux nothing can wake this phone. Keep it awake yourself.")
    try:
        check_scheduler()
    except MeterError as error:
        return Finding("wake lock", "failing", f"It stays between rounds, since no job can wake the phone. {error}")
    return Finding("wake lock", "works", "It is released in long leases, once Android has run the agent's job on time.")


def try_backend(name: str, system: System) -> Finding:
    """By a real training step in a child process, since a library that is installed may not load."""
    version, problem = check_backend(name)
    if not problem:
        return Finding(name, "works", version)
    if find_spec(name):
        return Finding(name, "failing", f"{problem}. {_cure(name, system, '--force-reinstall')}")
    need = "Most runs do without it, but not a model that cannot be traced, or code that imports it."
    return Finding(name, "absent", f"{need} {_cure(name, system)}")


def _cure(backend: str, system: System, *pip_options: str) -> str:
    if backend == "torch" and system.lacks_torch:
        return system.lacks_torch
    if system.name == "Termux":
        return f"Run `pkg upgrade`, then `pkg install python-{backend}`."
    if system.name == "Pydroid":
        return f"Install {backend} again from Pydroid's Pip menu."
    if backend in system.provides:
        return "Run `sudo apt-get install --reinstall python3-numpy libopenblas0-pthread`."
    flag, packages = (" with --torch", system.torch_for_pip) if backend == "torch" else ("", [backend])
    command = shlex.join(["pip", "install", *pip_options, *packages])
    return f"Run the agent's installer again{flag}, or in an environment of your own: `{command}`."
