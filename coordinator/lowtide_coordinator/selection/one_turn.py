from dataclasses import dataclass

import numpy as np

from lowtide_coordinator.selection.base import FleetView, Strategy
from lowtide_core.errors import require

_TOLERANCE = 0.01  # a later round must be cleaner by this share to be worth the wait


@dataclass(frozen=True)
class OneTurn(Strategy):
    """Each device in the round that is cleanest by its own forecast. It needs the algorithm closed-form.

    There `fleet.available` has only the devices that have yet to be counted. `per_round` is the fewest that go
    together, for a secure sum needs company, and each solution costs the server. Latecomers go at once.
    """

    within: int = 7  # the rounds to choose from. Half of the run's are always left for second tries

    foreseeable = True

    def __post_init__(self) -> None:
        require(type(self.within) is int and 1 <= self.within <= 32, "selection.args.within is from 1 to 32 rounds.")

    def select(self, fleet: FleetView) -> list[int]:
        rounds = range(fleet.round, min(self.within, (fleet.rounds + 1) // 2))
        if len(rounds) < 2:
            return list(fleet.available)
        grams = np.array([list(map(fleet.devices[index].estimate, rounds)) for index in fleet.available], float)
        grams[np.isnan(grams)] = np.inf
        while True:
            least = grams.min(axis=1, keepdims=True)
            turns = (grams <= least + _TOLERANCE * abs(least)).argmax(axis=1)
            sizes = np.bincount(turns, minlength=len(rounds))
            if not (small := [at for at in np.argsort(sizes, kind="stable") if 0 < sizes[at] < fleet.per_round]):
                break
            # Everyone can go now, so that round is closed last, and only if all its devices can go in another.
            if later := [at for at in small if at]:
                grams[:, later[0]] = np.inf
            elif np.isfinite(grams[turns == 0][:, 1:][:, sizes[1:] > 0].min(axis=1, initial=np.inf)).all():
                return []
            else:
                return list(fleet.available)
        return [index for index, turn in zip(fleet.available, turns, strict=True) if turn == 0]


STRATEGY = OneTurn
