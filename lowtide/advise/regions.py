"""Where federated learning beats centralized learning on one cost: Table II of Savazzi et al. (arXiv 2206.10380).

These are screening tests, and all but R_CI take the grids to be alike. They leave out the cost of connecting.
The whole ledger decides.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from lowtide.advise.closed_form import Scenario
from lowtide_core.accounting.link import Link

_DOWNLINK = "the energy to send a byte over that to receive one"
_SIDELINK = "the energy to upload a byte over that to send it to a neighbour"
_OVERHEAD = "the devices' carbon over the server's, before its overhead (PUE),"
_NEIGHBOURS = "the number of neighbours"


@dataclass(frozen=True)
class Region:
    """The condition `quantity` `relation` `limit`. Each break-even value changes one figure and keeps the rest."""

    name: str
    mode: str
    rival: str
    cost: Literal["communication", "computing"]
    quantity: str  # in words
    value: float | None  # None if it is infinite
    relation: Literal[">", "<"]
    limit: float | None  # None if no value would do
    holds: bool
    max_rounds: float | None = None  # None where the rounds make no difference
    max_active: float | None = None  # for R_CI under fa, of all devices, since all of them train


def regions(scenario: Scenario, link: Link) -> list[Region]:
    s = replace(scenario, beta=scenario.averaging_joules / scenario.server_joules)
    if link.receiver_pays:  # the paper's kind of link, at the same cost for each byte
        up, down = (link.whole_joules(way, 125, s.pue, s.efficiency) for way in ("upload", "download"))
        link = Link(link.name, 1 / up, s.pue / down)
        s = replace(s, device_joules=s.device_joules / s.efficiency)
    among_federated = [consensus_region(s, link, rival) for rival in ("fa", "fa-d")]
    if s.data_bytes is None:
        return among_federated
    return [
        *(downlink_region(s, link, mode) for mode in ("fa", "fa-d")),
        sidelink_region(s, link),
        *(model_size_region(s, mode) for mode in ("fa", "fa-d", "cfa")),
        *(intensity_region(s, mode) for mode in ("fa", "fa-d", "cfa")),
        *among_federated,
    ]


def downlink_region(s: Scenario, link: Link, mode: str) -> Region:
    """R_DU, equations 16 and 17."""
    ratio = link.down_kbit_per_joule / link.up_kbit_per_joule
    updates = _data_bytes(s) / s.update_bytes  # as many as cost what the data does
    download = s.pue * s.model_bytes / s.update_bytes  # in updates, at equal efficiencies
    listeners = s.devices if mode == "fa" else s.active
    spare = updates / s.rounds - s.active
    limit = download * listeners / spare if spare > 0 else None
    if mode == "fa":
        max_active = max(0.0, updates / s.rounds - download * s.devices / ratio)
    else:
        max_active = updates / s.rounds / (1 + download / ratio)
    max_rounds = updates / (s.active + download * listeners / ratio)
    holds = limit is not None and ratio > limit
    return Region(
        "R_DU", mode, "centralized", "communication", _DOWNLINK, ratio, ">", limit, holds, max_rounds, max_active
    )


def sidelink_region(s: Scenario, link: Link) -> Region:
    """R_SU, equations 18 and 19."""
    ratio = _sidelink_ratio(s, link)
    limit = s.rounds * s.active * s.neighbours * s.model_bytes / _data_bytes(s)
    margins = _margins(s, ratio, limit)
    holds = ratio > limit
    return Region("R_SU", "cfa", "centralized", "communication", _SIDELINK, ratio, ">", limit, holds, *margins)


def model_size_region(s: Scenario, mode: str) -> Region:
    """R_bW, equations 20 and 21. It leaves out the downlink, and takes the sidelink to be like the uplink."""
    ratio = (s.model_bytes * s.neighbours if mode == "cfa" else s.update_bytes) / (s.data_bytes or math.inf)
    limit = s.uploads * s.devices / (s.rounds * s.active)
    quantity = (
        f"the size of what a device {'receives' if mode == 'cfa' else 'uploads'} in a round over that of its data"
    )
    margins = _margins(s, limit, ratio)
    return Region("R_bW", mode, "centralized", "communication", quantity, ratio, "<", limit, ratio < limit, *margins)


def intensity_region(s: Scenario, mode: str) -> Region:
    """R_CI, equations 22 and 23, for a round's computing. Its value is the PUE at which the two sides tie."""
    trainers = s.devices if mode == "fa" else s.active
    each = s.device_joules * s.device_grams_per_kwh
    saved = s.server_joules * s.server_grams_per_kwh * (1 if mode == "cfa" else 1 - s.beta)
    value = trainers * each / saved if saved > 0 else None
    max_active = s.pue * max(saved, 0) / each if each else None
    holds = value is not None and value < s.pue
    return Region("R_CI", mode, "centralized", "computing", _OVERHEAD, value, "<", s.pue, holds, None, max_active)


def consensus_region(s: Scenario, link: Link, rival: str) -> Region:
    """Whether a round of cfa sends for less than a round with a parameter server."""
    listeners = s.devices if rival == "fa" else s.active
    served = link.upload_joules(s.update_bytes) + listeners / s.active * link.download_joules(s.model_bytes, s.pue)
    limit = served / link.peer_joules(s.model_bytes, s.pue)
    holds = s.neighbours < limit * (1 - 1e-9)  # without a sidelink the two are often exactly equal
    return Region("R_M", "cfa", rival, "communication", _NEIGHBOURS, s.neighbours, "<", limit, holds)


def _data_bytes(s: Scenario) -> float:
    return s.uploads * s.devices * (s.data_bytes or 0.0)


def _sidelink_ratio(s: Scenario, link: Link) -> float:
    return link.upload_joules(1) / link.peer_joules(1, s.pue)


def _margins(s: Scenario, allowed: float, used: float) -> tuple[float | None, float | None]:
    """The break-even rounds and active devices, where what is used grows in step with each."""
    return (s.rounds * allowed / used, s.active * allowed / used) if used else (None, None)
