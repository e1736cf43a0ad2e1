"""The energy and carbon of each mode, in closed form.

It is Table I of Savazzi et al. (arXiv 2206.10380), with the connections, the network and the supplies' loss added.
"""

from collections.abc import Callable
from dataclasses import dataclass

from lowtide_coordinator.storage.record import OriginTotals
from lowtide_core.accounting import units
from lowtide_core.accounting.cost import Hardware
from lowtide_core.accounting.ledger import Activity
from lowtide_core.accounting.link import Link
from lowtide_core.errors import require

_LARGEST = 1e18  # keeps every product of a few figures finite


@dataclass(frozen=True)
class Scenario:
    """Every device is alike. The comments give the paper's symbols."""

    devices: int  # K
    active: float  # Ka, in each round
    rounds: float  # n
    model_bytes: float  # bW, as it is sent to a device
    update_bytes: float  # the same as it is sent to the server, where compression may differ
    data_bytes: float | None  # bE_k, of one device; None if the data cannot be pooled
    device_joules: float  # E_k, for a round of training
    server_joules: float  # E_0, for a round of training, without the PUE
    sleep_joules: float  # S_k, for a round
    device_grams_per_kwh: float
    server_grams_per_kwh: float
    pue: float  # gamma
    beta: float  # the energy of averaging, over E_0
    neighbours: float = 1  # M
    uploads: float = 1  # alpha: how often a central server needs each device's data
    collection_joules: float = 0.0  # to gather a round's observations, in reinforcement learning
    # The physical accounting adds these.
    server_round_joules: float | None = None  # to average, evaluate and save, without the PUE; in place of beta
    efficiency: float = 1.0  # of a device's supply
    hardware: Hardware = "phone"

    @property
    def modes(self) -> tuple[str, ...]:
        return tuple(mode for mode in MODES if mode != "centralized" or self.data_bytes is not None)

    @property
    def averaging_joules(self) -> float:
        return self.beta * self.server_joules if self.server_round_joules is None else self.server_round_joules

    def __post_init__(self) -> None:
        positive = ("devices", "active", "rounds", "model_bytes", "update_bytes", "data_bytes", "uploads")
        for name, value in vars(self).items():
            if not isinstance(value, int | float):
                continue
            spoken = name.replace("_", " ")
            require(abs(value) < _LARGEST, f"The figure for {spoken}, {value}, is out of range.")
            if name in (*positive, "device_joules", "server_joules"):
                require(value > 1 / _LARGEST, f"The figure for {spoken} must be above 0, not {value:g}.")
            else:
                require(value >= 0, f"The figure for {spoken} cannot be negative.")
        require(self.active <= self.devices, f"{self.active:g} active devices are more than all {self.devices}.")
        require(self.neighbours < self.devices, f"{self.devices} devices cannot have {self.neighbours:g} neighbours.")
        require(self.pue >= 1, "A PUE is at least 1.")


@dataclass(frozen=True)
class Footprint:
    """A whole run's energy and carbon. Each includes what the devices' supplies lose on it."""

    computing_joules: float  # sleep included
    communication_joules: float
    computing_grams: float
    communication_grams: float

    @property
    def joules(self) -> float:
        return self.computing_joules + self.communication_joules

    @property
    def grams(self) -> float:
        return self.computing_grams + self.communication_grams


@dataclass(frozen=True)
class _Work:
    """What a mode does in a whole run."""

    device_joules: float
    connections: float
    upload_bytes: float = 0.0
    download_bytes: float = 0.0
    peer_bytes: float = 0.0
    server_trainings: float = 0.0
    server_rounds: float = 0.0


def _centralized(s: Scenario) -> _Work:
    uploads = s.uploads * s.devices
    return _Work(
        uploads * s.collection_joules,
        connections=uploads,
        upload_bytes=uploads * (s.data_bytes or 0.0),
        # To gather observations, a device must act on the latest model.
        download_bytes=uploads * s.model_bytes if s.collection_joules else 0.0,
        server_trainings=s.rounds,
        server_rounds=0 if s.server_round_joules is None else s.rounds,
    )


def _averaging(s: Scenario, awake: float) -> _Work:
    uploaded, downloaded = s.rounds * s.active * s.update_bytes, s.rounds * awake * s.model_bytes
    return _Work(_training_and_sleep(s, awake), s.rounds * awake, uploaded, downloaded, server_rounds=s.rounds)


def _consensus(s: Scenario) -> _Work:
    trainings = s.rounds * s.active  # a device wakes for its own, and again to serve its model in the next round
    return _Work(_training_and_sleep(s, s.active), 2 * trainings, peer_bytes=trainings * s.neighbours * s.model_bytes)


def _training_and_sleep(s: Scenario, awake: float) -> float:
    return s.rounds * (awake * (s.device_joules + s.collection_joules) + (s.devices - awake) * s.sleep_joules)


# Where two modes tie, the earlier is advised.
_WORK: dict[str, Callable[[Scenario], _Work]] = {
    "fa-d": lambda s: _averaging(s, awake=s.active),
    "fa": lambda s: _averaging(s, awake=s.devices),
    "cfa": _consensus,
    "centralized": _centralized,
}
MODES = tuple(_WORK)


def ledger_of(s: Scenario, mode: str, link: Link) -> list[OriginTotals]:
    """The totals that a run of this mode would have in its ledger."""

    def row(activity: Activity, meter: str, joules: float, *, on_server: bool = False) -> OriginTotals:
        grams = units.grams(joules, s.server_grams_per_kwh if on_server else s.device_grams_per_kwh)
        return OriginTotals(activity, "modelled", meter, "", "", "extra", 1, grams, joules, 0.0)

    work = _WORK[mode](s)
    received = work.download_bytes + link.receiver_pays * work.peer_bytes
    on_devices = [
        row("training", "", work.device_joules),
        row("upload", link.name, link.upload_joules(work.upload_bytes)),
        row("peer", link.name, link.joules("peer", work.peer_bytes, s.pue)),
        row("download", link.name, link.download_joules(received, s.pue), on_server=not link.receiver_pays),
        row("wake", link.name, (work.connections + 2 * s.devices) * link.connection_joules),  # also to join and leave
    ]
    return [
        *on_devices,
        row("supply", s.hardware, (1 / s.efficiency - 1) * sum(each.joules for each in on_devices)),
        row("network", link.name, link.network_joules(work.upload_bytes + work.peer_bytes + received)),
        row("server", "server_gmac", work.server_trainings * s.pue * s.server_joules, on_server=True),
        row("server", "server_round", work.server_rounds * s.pue * s.averaging_joules, on_server=True),
    ]


def footprint(scenario: Scenario, mode: str, link: Link) -> Footprint:
    joules, grams = [0.0, 0.0], [0.0, 0.0]
    for row in ledger_of(scenario, mode, link):
        if row.activity != "supply":
            kind = row.activity not in ("training", "server")
            supplied = 1 if row.activity in ("server", "network") else 1 / scenario.efficiency
            joules[kind] += supplied * row.joules
            grams[kind] += supplied * (row.grams or 0.0)
    return Footprint(joules[0], joules[1], grams[0], grams[1])
