"""Keeps a device's grid out of the grams that it reports.

Noise would not: over many rounds it averages out, and the grid's shape remains. So the device reports no shape at all.
It prices every round at one intensity, its mean forecast, and rounds the grams to a coarse scale that all devices
share. As the run ends, it corrects its rows by one factor, which brings them to their total.
"""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from lowtide_core.accounting import units
from lowtide_core.accounting.ledger import BLURRED, CORRECTED, CORRECTION, ROUNDED, Entry
from lowtide_core.grid.round_intensity import RoundIntensity
from lowtide_core.privacy.randomness import SecretSource

STEP = math.sqrt(2)  # the ratio between neighbouring values of the scale
MEAN_ROUNDS = 400  # the most that the mean forecast is taken over


def on_scale(grams: float, *, upward: bool = False) -> float:
    """The nearest power of STEP, or the next one up."""
    return float(STEP ** (math.ceil if upward else round)(math.log(grams, STEP))) if grams > 0 else 0.0


def on_scale_at_random(grams: float, uniform: float) -> float:
    """The power of STEP below or above, so that the mean over `uniform`, from 0 to 1, is `grams`."""
    if grams <= 0:
        return 0.0
    below = float(STEP ** math.floor(math.log(grams, STEP)))
    return below * STEP if uniform < (grams / below - 1) / (STEP - 1) else below


@dataclass(slots=True)
class Blur:
    """What a device that blurs its grams remembers of a run."""

    upward: bool = False  # for a run with a budget, the rows that are sent never sum to less than the truth
    grams_per_kwh: float | None = None  # fixed once there is a forecast, since each change would tell of the grid
    sent: list[Entry] = field(default_factory=list)  # the rows that have yet to be corrected
    true_grams: float = 0.0  # of those rows

    def fix_intensity(self, intensity: RoundIntensity, round: int, rounds: int) -> None:
        if self.grams_per_kwh is None:
            rates = (intensity.forecast(each, round) for each in range(round, min(rounds, round + MEAN_ROUNDS)))
            self.grams_per_kwh = fmean(known) if (known := list(filter(math.isfinite, rates))) else None

    def grams(self, joules: float, grams_per_kwh: float) -> float:
        """`grams_per_kwh` is the true one, which counts only if no forecast has come before it."""
        if self.grams_per_kwh is None:
            self.grams_per_kwh = grams_per_kwh
        return on_scale(units.grams(joules, self.grams_per_kwh), upward=self.upward)

    def row(self, entry: Entry) -> Entry:
        """The row that the coordinator gets in place of one of the device's own work."""
        public, rate = entry.without_details(), entry.grams_per_kwh
        if not entry.joules or rate is None:
            return public
        self.true_grams += entry.grams or 0.0
        grams = self.grams(entry.joules, rate)
        if self.upward:
            grams = max(grams, on_scale(self.true_grams - self._sent_grams, upward=True))
        self.sent.append(replace(public, grams=grams, note=""))
        return replace(public, grams=grams, note="; ".join(filter(None, (public.note, BLURRED))))

    def corrections(self, secrets: SecretSource | None, *label: object) -> list[Entry]:
        """One for each row that was sent. With `secrets`, the total is rounded to the scale, without bias.

        Activities share one factor: the total of one whose joules are modelled, as masking's are, would tell the grid.
        """
        rows, total, sent, note = self.sent, self.true_grams, self._sent_grams, CORRECTED
        self.sent, self.true_grams = [], 0.0
        if secrets is not None:
            total, note = on_scale_at_random(total, int.from_bytes(secrets.token(6, "blur", *label)) / 2**48), ROUNDED
        shares = ((row, (row.grams or 0.0) / sent if sent else 1 / len(rows)) for row in rows)
        return [replace(row, grams=share * (total - sent), detail=CORRECTION, note=note) for row, share in shares]

    @property
    def _sent_grams(self) -> float:
        return math.fsum(row.grams or 0.0 for row in self.sent)
