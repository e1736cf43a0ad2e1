"""What every meter offers, and the ways in which one can fail."""

import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from lowtide_core.accounting.cost import Scope
from lowtide_core.accounting.ledger import Provenance
from lowtide_core.errors import Refused

THIS_DEVICE = "this device"

ShelfRole: TypeAlias = Literal["lead", "member"]


class MeterError(Refused):
    """The message names the cause and the cure."""


class Unsupported(MeterError):
    """This device has no such meter, or lacks the program that reads it."""


class NotPermitted(MeterError):
    """The meter is there, but this user may not read it."""


class Unreadable(MeterError):
    """This reading failed. The next may succeed."""


class Charging(Unreadable):
    """The meter works, but a battery on its charger tells nothing of the load."""


def _is_android() -> bool:
    return hasattr(sys, "getandroidapilevel") or "ANDROID_ROOT" in os.environ


@dataclass(frozen=True)
class Place:
    """The machine that a meter runs on: the paths and clocks that it reads."""

    home: Path | None = None  # a folder for what must outlast a crash
    sysfs: Path = field(default_factory=lambda: Path(os.environ.get("LOWTIDE_SYSFS", "/sys")))
    android: bool = field(default_factory=_is_android)
    clock: Callable[[], float] = time.monotonic
    wall_clock: Callable[[], float] = time.time


@dataclass(frozen=True)
class Energy:
    """What a meter read over one window."""

    joules: float
    note: str = ""  # whatever went into the figure and could have been chosen otherwise


class Meter(ABC):
    """Measures one window at a time. Further parameters of `__init__` are its options, as in `adb,serial=X`.

    `__init__` raises Unsupported or NotPermitted. The other methods raise Unreadable, and never hang.
    """

    name = ""  # default: the name under which it was opened
    covers = ""
    scope: Scope = "app"  # "wall", "board" and "battery" are the whole device
    shelf: ShelfRole | None = None  # where it also sees other machines: whether this one reports the total
    source: Provenance = "measured"
    shortest_s = 0.0  # a shorter window gives no figure
    cheap = True  # whether a reading costs so little that every training may have one
    includes_idle = True  # whether it also sees what is drawn at rest
    idle_watts: float | None = None  # as its owner gives it; default: measured
    seen_idle_watts: float | None = None  # read before the first window
    # Those who use one name are behind one meter; None if it sees this process alone.
    # For a user's own meter the default is its class with its options.
    shared_as: str | None = THIS_DEVICE

    def __init__(self, place: Place) -> None:
        self.place = place

    @property
    def rest_watts(self) -> float | None:
        """The idle power as given, or else as seen."""
        return self.seen_idle_watts if self.idle_watts is None else self.idle_watts

    @abstractmethod
    def start(self) -> None:
        """If it raises, it has left nothing to stop."""

    @abstractmethod
    def stop(self, began: float, ended: float) -> Energy:
        """The energy since `start`. The work lasted from `began` to `ended`, on the place's clock."""

    def watts(self) -> float | None:
        """The power right now, if the meter can tell. It also serves to test the meter."""
        return None
