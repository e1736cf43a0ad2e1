from lowtide_coordinator.selection.base import FleetView, Strategy


class Random(Strategy):
    """Uniform selection, the baseline of FedAvg."""

    foreseeable = True

    def select(self, fleet: FleetView) -> list[int]:
        return fleet.draw(fleet.available, fleet.per_round)


STRATEGY = Random
