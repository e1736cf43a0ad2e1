from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lowtide_coordinator.storage.record import Record

STATES = ("failing", "late", "offline", "training", "waiting", "asleep")  # those that most need a look come first


@dataclass(frozen=True)
class DeviceState:
    """One device's row on the dashboard."""

    name: str
    state: str
    trainings: int
    problem: str


@dataclass(frozen=True)
class Fleet:
    """What each device of a run is doing, for the dashboard."""

    round: int  # the open one
    rounds: int
    finished: bool
    places: int
    devices: list[DeviceState]

    @property
    def totals(self) -> dict[str, int]:
        counts = Counter(device.state for device in self.devices)
        return {state: counts[state] for state in STATES}

    def most_notable(self, limit: int) -> list[DeviceState]:
        """All of a small fleet, each in its own place."""
        if len(self.devices) <= limit:
            return self.devices
        return sorted(self.devices, key=lambda device: STATES.index(device.state))[:limit]


def read_fleet(folder: Path) -> Fleet:
    with Record.open(folder) as record:
        record.database.execute("BEGIN")
        progress, experiment = record.progress(), record.description().experiment
        devices = [DeviceState(d.name, d.status(progress.round), d.trainings, d.problem) for d in record.devices()]
    joined = [device for device in devices if device.name]
    return Fleet(progress.round, experiment["rounds"], progress.finished, experiment["fleet"]["devices"], joined)
