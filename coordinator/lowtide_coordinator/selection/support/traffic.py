"""What a turn emits in all: the training, the update that goes up, and the model that comes down."""

import numpy as np

from lowtide_coordinator.selection.base import FleetView
from lowtide_coordinator.selection.support.solver import Floats
from lowtide_core.accounting import units


def outlay_grams(fleet: FleetView, estimates: Floats) -> Floats:
    """Adds traffic to training estimates, which are by device and round from the present one.

    A device that keeps its details private is taken to be like the median of those that share them, so that
    sharing is neither rewarded nor punished.
    """
    traffic = fleet.traffic
    sharing = {index: d.details for index, d in enumerate(fleet.devices) if d.details is not None and d.details.joules}
    if traffic is None or not sharing:
        return estimates.copy()
    uploads = [details.link.upload_joules(traffic.update_bytes) / details.joules for details in sharing.values()]
    downloads = [details.link.download_joules(traffic.model_bytes, traffic.server.pue) for details in sharing.values()]
    upload_ratios, download_joules = np.full(fleet.size, np.median(uploads)), np.full(fleet.size, np.median(downloads))
    upload_ratios[list(sharing)], download_joules[list(sharing)] = uploads, downloads

    rounds = range(fleet.round, fleet.round + estimates.shape[1])
    rates = np.array([traffic.server.intensity.forecast(round, fleet.round) for round in rounds])
    known = np.isfinite(rates)
    rates[~known] = rates[known].mean() if known.any() else 0.0
    return estimates * (1 + upload_ratios[:, None]) + np.outer(download_joules, rates) * units.grams(1, 1)
