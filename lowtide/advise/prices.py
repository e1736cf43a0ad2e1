"""Prices a stored run's rows again, from their bytes, their connections and the joules of their computing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from lowtide_coordinator.accounting.overheads import overheads
from lowtide_core.accounting import units
from lowtide_core.accounting.ledger import CONNECTION, TAIL, TRANSFERS, Entry
from lowtide_core.accounting.link import Link
from lowtide_core.accounting.power import DevicePower

Rated = tuple[Entry, float | None]  # a row, and the g/kWh to price it at


@dataclass(frozen=True)
class Prices:
    """By device name, where "" stands for the rows of the whole fleet."""

    links: Mapping[str, Link]
    powers: Mapping[str, DevicePower] | None  # None under the accounting of Savazzi et al.
    pue: float
    server_factor: float  # the new PUE over the recorded one

    def apply(self, rows: list[Rated]) -> list[Entry]:
        """`rows` are without those of the network and the supplies, which follow from the others."""
        priced, by_device = [self._price(*row) for row in rows], defaultdict(list)
        for entry in priced:
            if entry.activity != "server":
                by_device[entry.device].append(entry)
        if self.powers is not None:
            for name, entries in by_device.items():
                priced += overheads(entries, name, self.links[name], self.powers[name])
        return priced

    def _price(self, entry: Entry, rate: float | None) -> Entry:
        joules, link = entry.joules, self.links[entry.device]
        if joules is None or rate is None:
            return entry
        if entry.activity == "server":
            joules *= self.server_factor
        elif entry.activity in TRANSFERS:
            joules = link.joules(entry.activity, entry.bytes, self.pue)
        elif entry.detail == CONNECTION:
            joules = link.connection_joules
        return replace(entry, joules=joules, grams=units.grams(joules, rate))


def without_tails(rows: list[Rated]) -> Iterator[Rated]:
    """A metered radio's tails are its own link's. Its connections stand for them, also those that cost no login."""
    rates = {entry.device: rate for entry, rate in rows if entry.detail == TAIL}
    for entry, rate in rows:
        if entry.detail != TAIL:
            yield entry, rates.get(entry.device) if rate is None and entry.detail == CONNECTION else rate


def with_connections(rows: list[Rated], fallback_rate: float) -> Iterator[Rated]:
    """One for each training, for a run that counted none."""
    yield from rows
    for entry, rate in rows:
        if entry.activity == "training":
            connection = Entry(entry.round, "wake", entry.device, detail=CONNECTION, joules=0.0)
            yield connection, fallback_rate if rate is None else rate


def as_physical(rows: list[Rated], server_round_joules: float, *, averages: bool) -> Iterator[Rated]:
    """The rows of a run under the accounting of Savazzi et al., as the physical one would have had them.

    Rest is no extra energy, a download is on its receiver's grid, and a peer's message is also received.
    """
    rates = {(entry.device, entry.round): rate for entry, rate in rows if entry.activity in ("upload", "peer")}
    for entry, rate in rows:
        if entry.activity == "download":
            yield entry, rates.get((entry.device, entry.round), rate)
        elif entry.activity == "server" and averages:
            yield replace(entry, joules=server_round_joules), rate
        elif entry.activity not in ("sleep", "idle"):
            yield entry, rate
            if entry.activity == "peer":
                yield replace(entry, activity="download"), rate
