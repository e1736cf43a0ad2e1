"""What this device can do, and how to fix the rest."""

import importlib.metadata
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from device_agent.availability.charger import find_charger
from device_agent.meters import METERS, MeterError, NotPermitted, Place, Unsupported, open_meter
from lowtide_core.errors import Refused

_NEEDS = {"torch": "python-torch", "numpy": "python-numpy"}  # and their names in Termux, where pip has no build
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
    for package, in_termux in _NEEDS.items():
        try:
            yield Finding(package, "works", importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            yield Finding(package, "absent", f"Run `{_install_command(package, in_termux, place)}`.")
    try:
        charger = find_charger(place)
        now = {True: "attached", False: "not attached", None: "unknown"}[charger.is_attached()]
        yield Finding("charger", "works", f"Now {now} ({charger.source}).")
    except Refused as error:
        yield Finding("charger", "absent", str(error))
    if place.android:
        yield Finding(
            "staying alive",
            "advice",
            "Android 12 and later kill busy processes (signal 9). From 14, turn on Developer options > Disable child "
            "process restrictions; from 12L, run `adb shell settings put global settings_enable_monitor_phantom_procs "
            "false`. `termux-wake-lock` keeps the phone awake.",
        )


def _install_command(package: str, in_termux: str, place: Place) -> str:
    if place.android:
        return f"pkg install {in_termux}"
    brings_cuda = package == "torch" and re.match("aarch64|arm", platform.machine()) and platform.system() == "Linux"
    return "pip install 'torch<2.11'" if brings_cuda else f"pip install {package}"
