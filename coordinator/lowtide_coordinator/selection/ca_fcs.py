from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.selection.base import FleetView, Strategy
from lowtide_coordinator.selection.support.fairness import check_fairness, eligible, preparation_rounds


class CarbonAwareFair(Strategy):
    """CA-FCS (Gao et al., arXiv 2611.09552): everyone in turn, then the cleanest eligible devices.

    A round runs short rather than break a rule. A device that missed its turn goes first afterwards.
    """

    foreseeable = True

    def check(self, settings: Selection, devices: int, rounds: int) -> list[str]:
        return check_fairness(settings, devices, rounds)

    def select(self, fleet: FleetView) -> list[int]:
        if fleet.round < preparation_rounds(fleet.settings, fleet.size):
            return _prepare(fleet)
        cleanest = sorted(eligible(fleet), key=fleet.grams.__getitem__)
        owed = [device for device in cleanest if fleet.times_selected[device] < fleet.settings.min_selections]
        return list(dict.fromkeys(owed + cleanest[: fleet.per_round]))[: fleet.per_round]


def _prepare(fleet: FleetView) -> list[int]:
    free = set(eligible(fleet))
    first = fleet.round * fleet.per_round
    turns = range(first, min(first + fleet.per_round, fleet.size * fleet.settings.min_selections))
    chosen = [turn % fleet.size for turn in turns if turn % fleet.size in free]
    return chosen + fleet.draw(sorted(free.difference(chosen)), fleet.per_round - len(chosen))


STRATEGY = CarbonAwareFair
