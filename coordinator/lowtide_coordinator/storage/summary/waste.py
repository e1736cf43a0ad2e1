"""The carbon of trainings that never reached the model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from lowtide_coordinator.accounting.cohort_rows import cohort_of
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.record import Record

_BY_DEVICE = """
SELECT device, total(grams) FROM ledger
WHERE round = ? AND boundary = 'extra' AND activity NOT IN ('sleep', 'network') GROUP BY device
"""


@dataclass(frozen=True)
class Waste:
    """Tasks that were lost, failed, came too late or were left out, with all that their devices emitted for them."""

    tasks: int = 0
    grams: float = 0.0  # part of the extra total

    @classmethod
    def of(cls, record: Record, rounds: Sequence[RoundRecord], devices: Sequence[DeviceRecord]) -> Self:
        tasks = {task for round in rounds for task in round.wasted}
        if record.progress().ended and any(round.arrivals for round in rounds):  # some tasks outlast the run
            names = {device.device_index: device.name for device in devices}
            ended = {(task.started_in, names[task.device_index]) for round in rounds for task in round.arrivals}
            tasks |= {(round.round, name) for round in rounds for name in round.devices} - ended
        by_round = defaultdict[int, set[str]](set)
        for number, name in tasks:
            by_round[number].add(name)
        cohorts, by_name, parts = record.cohorts(), {device.name: device for device in devices}, list[float]()
        for number, wasters in by_round.items():
            sizes = defaultdict[int, list[int]](list)  # of each cohort, as the wasters left it
            if cohorts is not None:
                for device in map(by_name.__getitem__, wasters):
                    sizes[int(cohorts[device.device_index])].append(device.left_cohort_of)
            for name, grams in record.database.execute(_BY_DEVICE, (number,)):
                if found := cohort_of(name):
                    parts.append(grams / found[1] * sum(size <= found[1] for size in sizes[found[0]]))
                elif name in wasters:
                    parts.append(grams)
        return cls(len(tasks), math.fsum(parts))
