"""What users' own code imports. It needs none of the server's packages, so it loads on a device."""

from device_agent.meters import CountingMeter, Energy, Meter, Place, SampledMeter, Unreadable, Unsupported
from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.selection.base import DeviceView, FleetView, Strategy
from lowtide_core import __version__
from lowtide_core.errors import Failed, Refused
from lowtide_core.learning.algorithms.base import Algorithm, AlgorithmContext, by_coordinate, coordinate_blocks
from lowtide_core.learning.algorithms.fedavg import FedAvg
from lowtide_core.learning.tensors import average, join_groups, split_groups
from lowtide_core.learning.workloads.interface import Context, Update, Workload

__all__ = ["DeviceView", "Failed", "FleetView", "Refused", "Selection", "Strategy", "__version__"]
__all__ += ["CountingMeter", "Energy", "Meter", "Place", "SampledMeter", "Unreadable", "Unsupported"]
__all__ += ["Algorithm", "AlgorithmContext", "Context", "FedAvg", "Update", "Workload"]
__all__ += ["average", "by_coordinate", "coordinate_blocks", "join_groups", "split_groups"]
