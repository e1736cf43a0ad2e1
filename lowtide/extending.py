"""What users' own strategies and meters import. It needs none of the server's packages, so it loads on a device."""

from device_agent.meters import CountingMeter, Energy, Meter, Place, SampledMeter, Unreadable, Unsupported
from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.selection.base import DeviceView, FleetView, Strategy
from lowtide_core import __version__
from lowtide_core.errors import Failed, Refused

__all__ = ["DeviceView", "Failed", "FleetView", "Refused", "Selection", "Strategy", "__version__"]
__all__ += ["CountingMeter", "Energy", "Meter", "Place", "SampledMeter", "Unreadable", "Unsupported"]
