"""Energy meters, one a file. Each provides `METER`: a subclass of Meter, or a function that returns one.

    meter = open_meter("rapl")  # None picks the best that works here
    cost = measure(meter, work)  # of one call of `work`

Everything here blocks. Inside a run, `device_agent.energy.metered` drives a meter off the network thread.
"""

from device_agent.meters.base import (
    THIS_DEVICE,
    Charging,
    Energy,
    Meter,
    MeterError,
    NotPermitted,
    Place,
    Unreadable,
    Unsupported,
)
from device_agent.meters.support.factory import METERS, open_meter
from device_agent.meters.support.lock import MeterLock
from device_agent.meters.support.polling import ContinuousMeter, CountingMeter, Readout, SampledMeter
from device_agent.meters.support.window import Measurement, measure

__all__ = ["METERS", "THIS_DEVICE", "Measurement", "MeterLock", "Place", "measure", "open_meter"]
__all__ += ["ContinuousMeter", "CountingMeter", "Energy", "Meter", "Readout", "SampledMeter"]
__all__ += ["Charging", "MeterError", "NotPermitted", "Unreadable", "Unsupported"]
