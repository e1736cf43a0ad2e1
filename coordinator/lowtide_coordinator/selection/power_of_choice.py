from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.selection.base import FleetView, Strategy
from lowtide_coordinator.selection.support.sampling import draw_weighted
from lowtide_core.errors import require


class PowerOfChoice(Strategy):
    """Power-of-Choice (Cho et al., arXiv 2010.01243): the highest losses among candidates drawn by data size."""

    needs_losses = True

    def check(self, settings: Selection, devices: int, rounds: int) -> list[str]:
        require(
            settings.candidates is None or settings.per_round <= settings.candidates <= devices,
            f"selection.candidates is {settings.candidates}, but must be from selection.per_round "
            f"({settings.per_round}) to fleet.devices ({devices}).",
        )
        return []

    def candidates(self, fleet: FleetView) -> list[int]:
        samples = {device: fleet.devices[device].samples for device in fleet.available}
        return draw_weighted(fleet.rng, samples, fleet.settings.candidates or 2 * fleet.per_round)

    def select(self, fleet: FleetView) -> list[int]:
        probes = {device: fleet.devices[device].probe for device in fleet.available}
        losses = {device: probe.loss for device, probe in probes.items() if probe and probe.loss is not None}
        return sorted(losses, key=lambda device: -losses[device])[: fleet.per_round]


STRATEGY = PowerOfChoice
