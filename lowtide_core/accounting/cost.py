"""A piece of work, and the energy that it takes."""

from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from lowtide_core.accounting.coefficients import Accounting
from lowtide_core.accounting.ledger import Provenance

SLEEP_WATTS = 1e-5  # Savazzi et al.
STEP_OVERHEAD_MACS = 1e8  # what a step costs however small it is; the Pixel profiles' fits are of this order

Hardware: TypeAlias = Literal["phone", "pi", "laptop", "pc"]
Scope: TypeAlias = Literal["wall", "board", "battery", "cpu", "gpu", "app"]  # how much of a device a figure covers
WHOLE_DEVICE: tuple[Scope, ...] = ("wall", "board", "battery")
ABOVE_IDLE = ", above idle"  # ends the `covers` of a figure that has had its idle power taken out

OWN_WORK = "workload"  # in place of a data set's name, for the training of a user's own workload
_FORWARD_SHARE = 0.1  # of such a training, for scoring the same samples: a third of one of a few epochs
_ORIGINS = {
    "counted": "counted in a trial",
    "calibrated": "calibrated by CPU time",
    "given": "given by workload.macs",
    "unknown": "not known",
}


@dataclass(frozen=True)
class TrainingStep:
    """The multiply-accumulates of one training step, as counted on the model."""

    sample_macs: int  # for each sample, forward and backward
    batch_macs: int = 0  # likewise, but once for the batch: products of weights with weights
    update_macs: int = 0  # the optimiser's
    frozen: bool = False  # whether some parameters get no gradient
    assumed: bool = False  # the step failed when it was to be counted, and is taken for three forward passes


@dataclass(frozen=True)
class CustomWork:
    """How much a user's own workload computes for each sample of a training, and how that is known."""

    name: str  # its class, and a digest of its code and arguments. A profile's recordings of it have this name
    origin: Literal["counted", "calibrated", "given", "unknown"]
    macs: int  # unless `steps` were counted, with each step's overhead as the multiply-accumulates that cost as much
    steps: float = 0.0
    samples: int = 1  # of the device that it was tried on, which stand for another's until that has trained

    @property
    def how(self) -> str:
        return _ORIGINS[self.origin]

    def size(self, samples: int) -> "WorkSize":
        """Its epochs and batches are unknown, so each step is given as an epoch of one batch."""
        steps, forward_macs = max(1, round(self.steps * samples)), max(1, round(self.macs * _FORWARD_SHARE))
        step = TrainingStep(max(1, round(self.macs / steps)))
        return WorkSize(OWN_WORK, self.name, forward_macs, samples, steps, samples, step, own=self)


@dataclass(frozen=True)
class WorkSize:
    """How much one training computes. A profile's energy is scaled by it."""

    dataset: str
    model: str
    macs: int  # multiply-accumulates in one sample's forward pass
    samples: int
    epochs: float
    batch_size: int
    step: TrainingStep | None = None  # if not counted, the whole model trains, at the cost of three forward passes
    forward_passes: float = 0.0  # for each sample, besides those of training
    format_1: bool = False  # its run was begun by release 0.1.0, and is scaled by that release's rule to the end
    format_1_macs: int = field(default=0, compare=False)  # `macs` as it stands in that release's profiles
    own: CustomWork | None = field(default=None, compare=False)  # what it was made from, for a user's own workload

    @property
    def passes(self) -> float:
        """Samples trained on. A forward pass alone counts as a third."""
        return self.samples * (self.epochs + self.forward_passes / 3)

    @property
    def batches(self) -> int:
        """In one epoch."""
        return -(-self.samples // self.batch_size)

    @property
    def steps(self) -> float:
        return self.epochs * self.batches

    @property
    def operations(self) -> float:
        """The multiply-accumulates of all its forward and backward passes."""
        step = self.step or TrainingStep(3 * self.macs)
        training = self.epochs * self.samples * step.sample_macs + self.steps * step.batch_macs
        return training + self.forward_passes * self.samples * self.macs

    @property
    def frozen(self) -> bool:
        return self.step is not None and self.step.frozen

    def is_model(self, model: str, macs: int) -> bool:
        """Whether a profile that gives this name and count means this model."""
        return model == self.model and macs in (self.macs, self.format_1_macs)

    def forward_only(self, samples: int) -> "WorkSize":
        return replace(self, samples=samples, epochs=0, forward_passes=1.0)


@dataclass(frozen=True)
class Cost:
    """The energy and duration of a piece of work. `joules` is None when a reading failed; `note` then says why."""

    joules: float | None
    seconds: float
    source: Provenance
    meter: str
    covers: str = ""
    note: str = ""
    idle_watts: float = 0.0  # of the hardware that did the work, where that is known
    scope: Scope = "app"  # with any other, `joules` includes that idle power

    def part(self, share: float, note: str) -> "Cost":
        """Of work that was stopped that far through."""
        joules = self.joules and share * self.joules
        return replace(self, joules=joules, seconds=share * self.seconds, source="modelled", note=note)

    def slowed(self, factor: float, awake_watts: float) -> "Cost":
        """The same operations over a longer time, throughout which the device has to stay awake."""
        extra_s, watts = (factor - 1) * self.seconds, awake_watts if self.scope == "app" else self.idle_watts
        note = "; ".join(filter(None, (self.note, f"slowed {factor:.3g} times")))
        joules = (self.joules or 0.0) + watts * extra_s
        return replace(self, joules=joules, seconds=self.seconds + extra_s, source="modelled", note=note)

    def as_recorded(self, accounting: Accounting) -> "Cost":
        """As the ledger records it: with idle power subtracted under the physical accounting, and else unchanged."""
        if accounting != "physical" or self.scope == "app" or not self.idle_watts or self.joules is None:
            return self
        joules = max(0.0, self.joules - self.idle_watts * self.seconds)
        return replace(self, joules=joules, covers=self.covers + ABOVE_IDLE, idle_watts=0.0)
