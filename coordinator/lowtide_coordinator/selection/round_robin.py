import math

from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.selection.base import FleetView, Strategy


class RoundRobin(Strategy):
    """Round t takes the next `per_round` devices, cyclically. An unavailable one loses its turn."""

    foreseeable = True

    def table(self, settings: Selection, devices: int, rounds: int) -> list[list[int]]:
        period = devices // math.gcd(devices, settings.per_round)
        return [_turn(round, settings.per_round, devices) for round in range(min(rounds, period))]

    def select(self, fleet: FleetView) -> list[int]:
        available = set(fleet.available)
        return [device for device in _turn(fleet.round, fleet.per_round, fleet.size) if device in available]


def _turn(round: int, per_round: int, devices: int) -> list[int]:
    return sorted((round * per_round + place) % devices for place in range(per_round))


STRATEGY = RoundRobin
