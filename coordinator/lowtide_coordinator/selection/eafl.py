from collections.abc import Mapping

from lowtide_coordinator.selection.base import FleetView
from lowtide_coordinator.selection.oort import Oort


class EnergyAware(Oort):
    """EAFL (Arouj and Abdelmoniem, arXiv 2208.04505): Oort, with the battery in each device's utility."""

    def utilities(self, fleet: FleetView) -> dict[int, float]:
        battery = _battery_left(fleet)
        statistical = {device: value for device, value in super().utilities(fleet).items() if device in battery}
        if fleet.settings.battery == "share":
            statistical, battery = _normalised(statistical), _normalised(battery)
        weight = fleet.settings.utility_weight
        return {device: weight * statistical[device] + (1 - weight) * battery[device] for device in battery}


def _battery_left(fleet: FleetView) -> dict[int, float]:
    """After one training. A device that it would empty is left out, and one on the mains counts as the fullest."""
    left = {}
    for device in fleet.available:
        if (details := fleet.devices[device].details) and details.battery_joules:
            unit = details.battery_joules if fleet.settings.battery == "share" else 1.0
            left[device] = (details.battery_joules - details.joules) / unit
    fullest = max([1.0, *left.values()])
    return {device: charge for device in fleet.available if (charge := left.get(device, fullest)) > 0}


def _normalised(values: Mapping[int, float]) -> dict[int, float]:
    low = min(values.values(), default=0.0)
    span = max(values.values(), default=0.0) - low
    return {device: (value - low) / span if span else 0.0 for device, value in values.items()}


STRATEGY = EnergyAware
