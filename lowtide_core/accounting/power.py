from dataclasses import dataclass, replace
from typing import Self

from lowtide_core.accounting.coefficients import Coefficients
from lowtide_core.accounting.cost import Hardware
from lowtide_core.errors import require


@dataclass(frozen=True, slots=True)
class DevicePower:
    """What a device draws beside its work. Watts are on the device's side of its charger or supply."""

    hardware: Hardware
    efficiency: float  # of its charger or supply; 1 if its figures are taken at the wall
    rest_watts: float
    suspends: bool = False  # whether it is really asleep at rest, and not only disconnected
    awake_watts: float = 0.0  # more, for as long as it is kept from suspending
    wake_lock: bool = False  # whether that is all the time
    metered: bool = False  # whether it reports its rest itself, from a meter that sees the whole device
    on_shelf: bool = False  # whether it keeps its details private behind a meter whose total another device reports

    def __post_init__(self) -> None:
        require(0.01 <= self.efficiency <= 1 and min(self.rest_watts, self.awake_watts) >= 0, "a power is out of range")
        require(max(self.rest_watts, self.awake_watts) <= 1e6, "a power is out of range")

    def under_wake_lock(self, held: bool) -> Self:
        """Hardware that never suspends draws no more for it."""
        return replace(self, suspends=False, wake_lock=True) if held and self.awake_watts else self

    def with_efficiency(self, efficiency: float) -> Self:
        """The same draw at the wall, as seen behind a supply of that efficiency."""
        scale = efficiency / self.efficiency
        rest_watts, awake_watts = scale * self.rest_watts, scale * self.awake_watts
        return replace(self, efficiency=efficiency, rest_watts=rest_watts, awake_watts=awake_watts)

    @classmethod
    def typical(cls, hardware: Hardware, table: Coefficients) -> Self:
        """A phone suspends by itself. Anything else stays on."""
        efficiency, at_wall, awake = (
            table[f"{hardware}_{key}"].central for key in ("efficiency", "rest_watts", "awake_watts")
        )
        return cls(hardware, efficiency, at_wall * efficiency, hardware == "phone", awake)
