"""A grid's carbon intensity, looked up by time. Instants are seconds since 1970, UTC."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal, Protocol, TypeAlias

from lowtide_core.accounting.units import DAY_S
from lowtide_core.errors import Refused

Basis: TypeAlias = Literal["direct", "lifecycle"]
BASIS_NAMES: dict[Basis, str] = {"direct": "direct", "lifecycle": "life-cycle"}

STALE = "stale grid data"  # begins each reason that `Signal.stale` gives, so that the ledger can be searched for it


class Uncovered(Refused):
    """The signal has no value for that time. Its last value is never held."""


@dataclass(frozen=True)
class SignalInfo:
    """Where a signal comes from, and what kind of intensity it gives."""

    label: str
    origin: Literal["constant", "typical", "yearly", "trace", "service"]
    basis: Basis | None = None  # None when the source does not say
    marginal: bool = False
    zone: str | None = None
    forecast: str = "its actual values"
    sha256: str | None = None
    time_zone: str | None = None  # if the source names one
    notes: tuple[str, ...] = ()  # what was assumed in reading it
    range: tuple[float, float] | None = None  # 5 to 95%, in g/kWh, where the grid itself is a guess

    def describe(self) -> str:
        basis = BASIS_NAMES[self.basis] if self.basis else "unstated"
        if self.origin == "constant":
            return f"Grid {self.label}: a constant."
        if self.origin == "yearly":
            kind = f"a {basis} yearly mean, with no day shape, so the time of training saves nothing on it"
            spread = [f"9 countries in 10 have {self.range[0]:g} to {self.range[1]:g} g/kWh"] if self.range else []
            return "; ".join([f"Grid {self.label}: {kind}", *self.notes, *spread]) + "."
        if self.origin == "typical":
            kind = f"{basis} means by month and hour, from Electricity Maps data, not real days"
        else:
            kind = f"{'marginal' if self.marginal else 'average'} intensity, {basis} basis"
        return "; ".join([f"Grid {self.label}: {kind}", f"its forecast is {self.forecast}", *self.notes]) + "."


class Signal(Protocol):
    """Look-ups are made by state machines, so they never block: a service refreshes in the background."""

    @property
    def info(self) -> SignalInfo: ...

    @property
    def stale(self) -> str:
        """Why the values may be out of date just now. Empty if they are not."""

    def actual(self, start: float, end: float) -> float:
        """The mean g/kWh over [start, end), or at `start` if they are equal. Raises Uncovered."""

    def forecast(self, start: float, end: float) -> float:
        """The same, as it was expected beforehand."""


@dataclass(frozen=True)
class Constant:
    """A Signal that never changes."""

    grams_per_kwh: float
    stale = ""

    @property
    def info(self) -> SignalInfo:
        return SignalInfo(f"{self.grams_per_kwh:g} g/kWh", "constant")

    def actual(self, start: float, end: float) -> float:
        return self.grams_per_kwh

    def forecast(self, start: float, end: float) -> float:
        return self.grams_per_kwh


@dataclass(frozen=True)
class Yesterday:
    """Another signal, with the values of 24 hours earlier as its forecast."""

    signal: Signal

    @property
    def info(self) -> SignalInfo:
        return replace(self.signal.info, forecast="yesterday's values")

    @property
    def stale(self) -> str:
        return self.signal.stale

    def actual(self, start: float, end: float) -> float:
        return self.signal.actual(start, end)

    def forecast(self, start: float, end: float) -> float:
        try:
            return self.signal.actual(start - DAY_S, end - DAY_S)
        except Uncovered as error:
            raise Uncovered(f"{error} Yesterday's values are the forecast, so it must begin a day earlier.") from None


def format_time(instant: float) -> str:
    return f"{datetime.fromtimestamp(instant, UTC):%Y-%m-%dT%H:%MZ}"
