from .api import compare as compare, replay as replay, run as run, write_report as write_report
from .comparison.outcome import Comparison as Comparison, read_comparison as read_comparison
from .extending import (
    CountingMeter as CountingMeter,
    DeviceView as DeviceView,
    Energy as Energy,
    Failed as Failed,
    FleetView as FleetView,
    Meter as Meter,
    Place as Place,
    Refused as Refused,
    SampledMeter as SampledMeter,
    Selection as Selection,
    Strategy as Strategy,
    Unreadable as Unreadable,
    Unsupported as Unsupported,
    __version__ as __version__,
)
from .results import Entry as Entry, Result as Result, RoundRecord as RoundRecord, Summary as Summary, read as read
