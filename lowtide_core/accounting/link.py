"""The energy of network traffic. Every upload, download and message between peers is priced here."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from lowtide_core.errors import require

Direction: TypeAlias = Literal["upload", "download", "peer"]


@dataclass(frozen=True, slots=True)
class Link:
    """A device's network connection, as the kilobits that it carries for a joule."""

    name: str
    up_kbit_per_joule: float
    down_kbit_per_joule: float
    side_kbit_per_joule: float | None = None

    def __post_init__(self) -> None:
        rates = (self.up_kbit_per_joule, self.down_kbit_per_joule, self.side_kbit_per_joule)
        valid = all(rate is None or 1e-6 <= rate <= 1e12 for rate in rates)
        require(valid, "A link's efficiencies must be finite and above 0.")

    def joules(self, direction: Direction, size_bytes: float, pue: float) -> float:
        if direction == "upload":
            return self.upload_joules(size_bytes)
        return (self.download_joules if direction == "download" else self.peer_joules)(size_bytes, pue)

    def upload_joules(self, size_bytes: float) -> float:
        return size_bytes * 8e-3 / self.up_kbit_per_joule

    def download_joules(self, size_bytes: float, pue: float) -> float:
        return pue * size_bytes * 8e-3 / self.down_kbit_per_joule

    def peer_joules(self, size_bytes: float, pue: float) -> float:
        """By the sidelink, or else up and down again (Savazzi et al., equation 14)."""
        if self.side_kbit_per_joule is None:
            return self.upload_joules(size_bytes) + self.download_joules(size_bytes, pue)
        return size_bytes * 8e-3 / self.side_kbit_per_joule
