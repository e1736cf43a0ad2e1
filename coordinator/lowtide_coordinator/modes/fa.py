from collections.abc import Sequence

from lowtide_coordinator.modes.base import Round
from lowtide_coordinator.modes.fa_d import DeepSleepAveraging
from lowtide_core.learning.algorithms.support import ResolvedAlgorithm


class Averaging(DeepSleepAveraging):
    """FA (Savazzi et al., arXiv 2206.10380): all devices download and train; the scheduled ones upload."""

    sleeps = counts_sleep = False

    @classmethod
    def incompatibility_with(cls, algorithm: ResolvedAlgorithm) -> str:
        return "devices there also train in rounds in which they send nothing" * algorithm.acts_on_devices

    def trainers(self, round: Round) -> Sequence[int]:
        return sorted({*round.active, *round.selected})


MODE = Averaging
