"""One ledger row for all the devices of a cohort, and back again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.devices.registry import Cohorts
from lowtide_core.accounting.ledger import Entry

_PREFIX = "cohort "  # no device's name has a space


def for_cohort(row: Entry, cohort: int, count: int) -> Entry:
    """From the row of the device that stands for them. Its `device` is as in "cohort 7 of 1388"."""
    return replace(_scaled(row, count), device=f"{_PREFIX}{cohort} of {count}")


def cohort_of(device: str) -> tuple[int, int] | None:
    """The cohort and its size, if that is a cohort's row's `device`."""
    if not device.startswith(_PREFIX):
        return None
    cohort, count = map(int, device.split()[1::2])
    return cohort, count


def for_each_device(rows: Iterable[Entry], fleet: Mapping[str, DeviceRecord], cohorts: Cohorts) -> Iterator[Entry]:
    """A cohort only shrinks, so its size in a row tells which devices were still in it."""
    members: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
    for cohort, (name, device) in zip(cohorts.tolist(), fleet.items(), strict=False):
        members[cohort].append((device.left_cohort_of, name))
    for row in rows:
        if not (members and (found := cohort_of(row.device))):
            yield row
            continue
        cohort, count = found
        each = _scaled(row, 1 / count)
        for left_at, name in members[cohort]:
            if left_at <= count:
                yield each.with_device("" if row.activity == "network" else name)


def _scaled(row: Entry, factor: float) -> Entry:
    joules, grams = row.joules and factor * row.joules, row.grams and factor * row.grams
    return replace(row, joules=joules, grams=grams, bytes=round(factor * row.bytes), seconds=factor * row.seconds)
