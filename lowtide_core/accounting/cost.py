"""A piece of work, and the energy that it takes."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from lowtide_core.accounting.ledger import Provenance

SLEEP_WATTS = 1e-5  # Savazzi et al.

Hardware: TypeAlias = Literal["phone", "pi", "laptop", "pc"]
Scope: TypeAlias = Literal["wall", "board", "battery", "cpu", "gpu", "app"]  # how much of a device a figure covers
WHOLE_DEVICE: tuple[Scope, ...] = ("wall", "board", "battery")


@dataclass(frozen=True)
class WorkSize:
    """How much one training computes. A profile's energy is scaled by it."""

    dataset: str
    model: str
    macs: int  # multiply-accumulates in one sample's forward pass
    samples: int
    epochs: float  # a forward pass alone counts as a third
    batch_size: int

    @property
    def passes(self) -> float:
        return self.samples * self.epochs

    def forward_only(self, samples: int) -> "WorkSize":
        return replace(self, samples=samples, epochs=1 / 3)


@dataclass(frozen=True)
class Cost:
    """`joules` is None when a reading failed; `note` then says why."""

    joules: float | None
    seconds: float
    source: Provenance
    meter: str
    covers: str = ""
    note: str = ""
    idle_watts: float = 0.0  # the part of `joules` that a whole device would have drawn anyway, for each second
