from collections.abc import Sequence

from lowtide_coordinator.modes.base import Round
from lowtide_coordinator.modes.fa_d import DeepSleepAveraging


class Averaging(DeepSleepAveraging):
    """FA (Savazzi et al., arXiv 2206.10380): all devices download and train; the scheduled ones upload."""

    sleeps = counts_sleep = False

    def trainers(self, round: Round) -> Sequence[int]:
        return sorted({*round.active, *round.selected})


MODE = Averaging
