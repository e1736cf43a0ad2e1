"""The energy and carbon of each mode, in closed form: Table I of Savazzi et al. (arXiv 2206.10380)."""

from collections.abc import Callable
from dataclasses import dataclass

from lowtide_core.accounting import units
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
    data_bytes: float  # bE_k, of one device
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

    def __post_init__(self) -> None:
        positive = ("devices", "active", "rounds", "model_bytes", "update_bytes", "data_bytes", "uploads")
        for name, value in vars(self).items():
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
    """A whole run's energy and carbon."""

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
class _Joules:
    """By whose grid they are drawn from. The sender pays for a transfer."""

    devices_compute: float = 0.0
    devices_send: float = 0.0
    server_computes: float = 0.0
    server_sends: float = 0.0


def _centralized(s: Scenario, link: Link) -> _Joules:
    uploads = s.uploads * s.devices
    return _Joules(
        devices_compute=uploads * s.collection_joules,
        devices_send=uploads * link.upload_joules(s.data_bytes),
        server_computes=s.rounds * s.pue * s.server_joules,
        # To gather observations, a device must act on the latest model.
        server_sends=uploads * link.download_joules(s.model_bytes, s.pue) if s.collection_joules else 0.0,
    )


def _averaging(s: Scenario, link: Link, awake: float) -> _Joules:
    return _Joules(
        devices_compute=_training_and_sleep(s, awake),
        devices_send=s.rounds * s.active * link.upload_joules(s.update_bytes),
        server_computes=s.rounds * s.pue * s.beta * s.server_joules,
        server_sends=s.rounds * awake * link.download_joules(s.model_bytes, s.pue),
    )


def _consensus(s: Scenario, link: Link) -> _Joules:
    transfers = s.rounds * s.active * s.neighbours
    return _Joules(_training_and_sleep(s, s.active), transfers * link.peer_joules(s.model_bytes, s.pue))


def _training_and_sleep(s: Scenario, awake: float) -> float:
    return s.rounds * (awake * (s.device_joules + s.collection_joules) + (s.devices - awake) * s.sleep_joules)


# Where two modes tie, the earlier is advised.
_LEDGERS: dict[str, Callable[[Scenario, Link], _Joules]] = {
    "fa-d": lambda s, link: _averaging(s, link, awake=s.active),
    "fa": lambda s, link: _averaging(s, link, awake=s.devices),
    "cfa": _consensus,
    "centralized": _centralized,
}
MODES = tuple(_LEDGERS)


def footprint(scenario: Scenario, mode: str, link: Link) -> Footprint:
    def grams(on_devices: float, on_server: float) -> float:
        devices = units.grams(on_devices, scenario.device_grams_per_kwh)
        return devices + units.grams(on_server, scenario.server_grams_per_kwh)

    joules = _LEDGERS[mode](scenario, link)
    return Footprint(
        joules.devices_compute + joules.server_computes,
        joules.devices_send + joules.server_sends,
        grams(joules.devices_compute, joules.server_computes),
        grams(joules.devices_send, joules.server_sends),
    )
