"""What a turn emits in all: the training, the update that goes up, and the model that comes down."""

import numpy as np

from lowtide_coordinator.selection.base import FleetView, Traffic
from lowtide_coordinator.selection.support.solver import Floats
from lowtide_core.accounting import units
from lowtide_core.protocol.messages import Details


def outlay_grams(fleet: FleetView, estimates: Floats) -> Floats:
    """Adds traffic to training estimates, which are by device and round from the present one.

    A device that keeps its details private is taken to be like the median of those that share them, so that
    sharing is neither rewarded nor punished.
    """
    traffic = fleet.traffic
    sharing = {index: d.details for index, d in enumerate(fleet.devices) if d.details is not None and d.details.joules}
    if traffic is None or not sharing:
        return estimates.copy()
    uploads, downloads = zip(*(_outlay(details, traffic) for details in sharing.values()), strict=True)
    upload_ratios, download_joules = np.full(fleet.size, np.median(uploads)), np.full(fleet.size, np.median(downloads))
    upload_ratios[list(sharing)], download_joules[list(sharing)] = uploads, downloads

    rounds = range(fleet.round, fleet.round + estimates.shape[1])
    rates = np.array([traffic.server.intensity.forecast(round, fleet.round) for round in rounds])
    known = np.isfinite(rates)
    rates[~known] = rates[known].mean() if known.any() else 0.0
    grams: Floats = estimates * (1 + upload_ratios[:, None]) + np.outer(download_joules, rates) * units.grams(1, 1)
    return grams


def _outlay(details: Details, traffic: Traffic) -> tuple[float, float]:
    """A turn's further energy on the device's grid, over that of its training; and its joules on the server's."""
    link, pue, efficiency = details.link, traffic.server.pue, details.power.efficiency if details.power else 1.0
    up = link.whole_joules("upload", traffic.update_bytes, pue, efficiency)
    down = link.whole_joules("download", traffic.model_bytes, pue, efficiency)
    if not link.receiver_pays:
        return up / details.joules, down
    return ((details.joules + link.connection_joules) / efficiency + up + down) / details.joules - 1, 0.0
