"""The rows that follow from a device's own: the network's share of its traffic, and the loss in its supply."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from lowtide_core.accounting.ledger import ON_SHELF, TRANSFERS, Boundary, Entry
from lowtide_core.accounting.link import Link
from lowtide_core.accounting.power import DevicePower


def overheads(rows: Iterable[Entry], device: str, link: Link, power: DevicePower) -> Iterator[Entry]:
    """Each is at the intensity of the rows that it follows from. The network's is not the device's, and has no name."""
    network: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])  # joules and grams
    supplied: defaultdict[tuple[int, Boundary], list[float]] = defaultdict(lambda: [0.0, 0.0])
    private = set()
    for row in rows:
        if row.grams is None:
            continue
        sums = supplied[row.round, row.boundary]
        sums[0], sums[1] = sums[0] + (row.joules or 0.0), sums[1] + row.grams
        if row.joules is None:
            private.add(row.round)
        elif row.activity in TRANSFERS and row.joules and (joules := link.network_joules(row.bytes)):
            sums = network[row.round]
            sums[0], sums[1] = sums[0] + joules, sums[1] + joules * row.grams / row.joules
    if power.on_shelf:  # as a device that shares its details does for itself
        for (round, _), (joules, grams) in list(supplied.items()):
            yield Entry(round, "unattributed", device, joules=-joules, grams=-grams, note=ON_SHELF, boundary="wall")
            supplied[round, "wall"] = [-joules, -grams]
    for round, (joules, grams) in network.items():
        yield Entry(round, "network", joules=joules, grams=grams, meter=link.name)
    if loss := 1 / power.efficiency - 1:
        for (round, boundary), (joules, grams) in supplied.items():
            lost = None if round in private else loss * joules
            yield Entry(
                round, "supply", device, joules=lost, grams=loss * grams, meter=power.hardware, boundary=boundary
            )
