"""The live services, one a file. Each provides `SERVICE`, a subclass of Service."""

from abc import ABC, abstractmethod
from datetime import UTC, datetime
from typing import Any, ClassVar

from lowtide_core.grid.series import Readings, Series
from lowtide_core.grid.signal import SignalInfo
from lowtide_core.grid.spec import SignalSpec
from lowtide_core.plugins import Registry

# What picking apart a JSON document of the wrong shape can raise.
WRONG_SHAPE = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


class Service(ABC):
    """One place at one service. Its requests block, and raise Refused or Unavailable.

    Credentials are read from the environment for each request, and are never part of a pickle.
    """

    title: ClassVar[str]
    refresh_s: ClassVar[float]
    credentials: ClassVar[tuple[str, ...]] = ()  # the environment variables that hold them
    url: str
    info: SignalInfo

    @abstractmethod
    def __init__(self, place: str, source: SignalSpec) -> None:
        """Refuses a wrong place or option. It needs no credentials, so a source can be checked for another machine."""

    @abstractmethod
    def latest(self, now: float) -> list[Readings]:
        """The past day, and the forecast if there is one."""

    @abstractmethod
    def between(self, start: float, end: float) -> Readings:
        """An interval of the past, of a few days at most."""

    @staticmethod
    @abstractmethod
    def read(reply: Any, place: str | None) -> Readings | None:
        """None if the reply is not one of this service's. `place` picks from a reply that has several."""


SERVICES: Registry[type[Service]] = Registry("service", "lowtide_core.grid.services", "SERVICE")


def instant(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def series_of(periods: list[tuple[float, float, float | None]], factor: float = 1.0) -> Series | None:
    """A null is a gap. None if nothing else is left."""
    known = [(start, end, value * factor) for start, end, value in periods if value is not None]
    if not all(start < end and abs(value) < 1e5 for start, end, value in known):
        raise ValueError("a period or a value is out of range")
    return Series.from_periods("the reply", known) if known else None
