"""What a radio draws while it stays up after a packet."""

import math
from collections.abc import Callable

from device_agent.energy.intervals import MeterTotals
from lowtide_core.accounting.coefficients import Coefficients
from lowtide_core.accounting.link import Link


class RadioTail:
    """Counts tails from the times of real traffic, so that a meter's rise is not taken for idle power or for work.

    Each is added to the totals as it begins, and so is not lost if the agent is killed during it.
    """

    def __init__(self, totals: MeterTotals, link: Link, table: Coefficients, clock: Callable[[], float]) -> None:
        self._totals, self._clock, self._ends_at = totals, clock, -math.inf
        self._seconds, watts = (
            table[name].central if (name := f"{link.name}_tail_{unit}") in table else 0.0 for unit in ("s", "watts")
        )
        tail_joules = min(self._seconds * watts, link.connection_joules)
        self._watts = tail_joules / self._seconds if self._seconds else 0.0
        self.login_joules = link.connection_joules - tail_joules  # the rest of a connection

    @property
    def unrecorded_joules(self) -> float:
        """Drawn so far."""
        return max(0.0, self._totals.tail_joules - self._watts * max(0.0, self._ends_at - self._clock()))

    def on_packet(self) -> None:
        ends_at = self._clock() + self._seconds
        self._totals.tail_joules += self._watts * min(self._seconds, ends_at - self._ends_at)
        self._ends_at = ends_at

    def take_joules(self) -> float:
        """The joules drawn since the last call, which the caller must record."""
        joules = self.unrecorded_joules
        self._totals.tail_joules -= joules
        return joules
