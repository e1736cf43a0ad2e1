"""Converts the bytes of every upload, download and message between peers to joules. accountant.py gives the grams."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from lowtide_core.errors import require

Direction: TypeAlias = Literal["upload", "download", "peer"]

# Each with the coefficient of the network behind it.
MEASURED_LINKS = dict.fromkeys(("wifi", "ethernet", "6tisch"), "network_fixed")
MEASURED_LINKS |= dict.fromkeys(("lte", "5g", "nb-iot"), "network_mobile")


@dataclass(frozen=True, slots=True)
class Link:
    """A device's network connection: the kilobits that its radio carries for a joule, and what else it costs."""

    name: str
    up_kbit_per_joule: float
    down_kbit_per_joule: float
    side_kbit_per_joule: float | None = None
    connection_joules: float = 0.0
    network_joules_per_mb: float = 0.0  # beyond the device
    receiver_pays: bool = False  # a download is the device's energy. For Savazzi et al. it is the server's

    def __post_init__(self) -> None:
        rates = (self.up_kbit_per_joule, self.down_kbit_per_joule, self.side_kbit_per_joule)
        valid = all(rate is None or 1e-6 <= rate <= 1e12 for rate in rates)
        require(valid, "A link's efficiencies must be finite and above 0.")
        require(
            0 <= self.connection_joules <= 1e6 and 0 <= self.network_joules_per_mb <= 1e6, "A link is out of range."
        )

    def joules(self, direction: Direction, size_bytes: float, pue: float) -> float:
        """One party's row in the ledger. Where the receiver pays, a peer's message is also its receiver's download."""
        if direction == "upload" or (direction == "peer" and self.receiver_pays):
            return self.upload_joules(size_bytes)
        return (self.download_joules if direction == "download" else self.peer_joules)(size_bytes, pue)

    def whole_joules(self, direction: Direction, size_bytes: float, pue: float, efficiency: float = 1.0) -> float:
        """All that a transfer costs: the radios, their supplies' loss, and the network."""
        if not self.receiver_pays:
            return self.joules(direction, size_bytes, pue)
        legs: tuple[Direction, ...] = ("upload", "download") if direction == "peer" else (direction,)
        return sum(self.joules(leg, size_bytes, pue) / efficiency + self.network_joules(size_bytes) for leg in legs)

    def upload_joules(self, size_bytes: float) -> float:
        return size_bytes * 8e-3 / self.up_kbit_per_joule

    def download_joules(self, size_bytes: float, pue: float) -> float:
        return (1 if self.receiver_pays else pue) * size_bytes * 8e-3 / self.down_kbit_per_joule

    def peer_joules(self, size_bytes: float, pue: float) -> float:
        """By the sidelink, or else up and down again (Savazzi et al., equation 14)."""
        if self.side_kbit_per_joule is None:
            return self.upload_joules(size_bytes) + self.download_joules(size_bytes, pue)
        return size_bytes * 8e-3 / self.side_kbit_per_joule

    def network_joules(self, size_bytes: float) -> float:
        return size_bytes / 1e6 * self.network_joules_per_mb
