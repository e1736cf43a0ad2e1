import re
from dataclasses import dataclass
from typing import Annotated, TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from lowtide_core.accounting.units import DAY_S, HOUR_S
from lowtide_core.errors import Refused, require

_LONGEST_BOOT_S = 120.0
_UNITS_S = {"s": 1, "m": 60, "min": 60, "h": HOUR_S, "d": DAY_S, "w": 7 * DAY_S}


@dataclass(frozen=True)
class GridClock:
    """Maps rounds to intervals of grid time, so that a run can cover 100 days in minutes.

    It also says how much of that time a forecast may know; see past_forecast.py.
    """

    start: float  # seconds since 1970, UTC
    round_s: float
    wall: bool = False  # whether rounds really last that long
    forecast_every: int = 32  # rounds, for a trace that is forecast from its past
    plans_ahead: bool = False  # whether the strategy reads the forecasts of later rounds
    foresight: bool = False  # whether a trace is its own forecast by default, as in a run that release 0.1.0 began

    def __post_init__(self) -> None:
        require(0 < self.round_s <= 366 * DAY_S, "A round lasts more than no time, and a year at most.")
        require(self.forecast_every > 0, "A forecast lasts at least one round.")

    @property
    def waking_s(self) -> float:
        """How long a device is given to wake and connect, which on the wall clock may mean to boot."""
        return min(_LONGEST_BOOT_S, self.round_s / 10) if self.wall else 0.0

    def interval(self, round: int, rounds: int = 1) -> tuple[float, float]:
        return self.start + round * self.round_s, self.start + (round + rounds) * self.round_s


Duration: TypeAlias = Annotated[str, 'a duration such as "90s"']  # as a setting


def parse_duration(text: str) -> float:
    """The seconds in "90s", "15m", "1.5h" or "1d"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", text.strip().lower())
    if match is None or match[2] not in _UNITS_S or float(match[1]) == 0:
        raise Refused(f"{text!r} is not a duration. Write it like '90s', '15m', '2h' or '1d'.")
    return float(match[1]) * _UNITS_S[match[2]]


def time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise Refused(f"{name!r} is not a time zone. Use an IANA name such as 'Europe/London'.") from None
