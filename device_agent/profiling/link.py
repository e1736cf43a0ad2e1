"""Fits a link's three coefficients. A transfer is too short for a meter, so each kind is repeated between rests."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from device_agent.meters import Meter
from device_agent.profiling.recorder import read, read_idle_watts
from lowtide_core.accounting.cost import WHOLE_DEVICE
from lowtide_core.accounting.link import MEASURED_LINKS
from lowtide_core.errors import Failed, require

_MESSAGE_BYTES = 250_000
_TAIL_S = {"network_fixed": 1.0, "network_mobile": 20.0}  # a radio stays up this long, at most, after a connection
_MIN_ABOVE_IDLE = 0.01  # of the idle power; less is taken for noise


class Traffic(Protocol):
    """Makes traffic on the device's link."""

    def connected(self) -> AbstractContextManager[None]: ...

    def upload(self, size: int) -> None: ...

    def echo(self, size: int) -> None:
        """Sends that many bytes, and receives them again."""


def record_link(
    link: str, meter: Meter, traffic: Traffic, window_s: float, say: Callable[[str], None]
) -> dict[str, float]:
    """Joules for each MB and each connection, by their names in `[coefficients]`. One that is too small is left out."""
    require(link in MEASURED_LINKS, f"The link '{link}' has no coefficients. Use one of {', '.join(MEASURED_LINKS)}.")
    require(meter.scope in WHOLE_DEVICE, f"The meter {meter.name} does not see the radio. Use one of the whole device.")
    require(not meter.shelf, "A shelf's meter sees other devices too. Put this one on the meter alone.")
    window_s, tail_s = max(window_s, meter.shortest_s), _TAIL_S[MEASURED_LINKS[link]]
    say(f"Recording {link} with {meter.name}, for at least {7 * window_s:.0f} s.")

    def connect() -> None:
        with traffic.connected():
            pass
        time.sleep(tail_s)

    def rest() -> float:
        time.sleep(tail_s)
        return read_idle_watts(meter, window_s)

    def above_idle(work: Callable[[], object], what: str) -> float:
        """Idle is read on both sides, since it drifts as the device warms up."""
        cost = read(meter, work, window_s)
        rests.append(rest())
        idle_joules = (rests[-2] + rests[-1]) / 2 * cost.seconds
        joules = (cost.joules or 0.0) - idle_joules
        say(f"{what}: {joules:.3g} J above idle ({rests[-1]:.4g} W)")
        return joules if joules > _MIN_ABOVE_IDLE * idle_joules else 0.0

    connect()  # a broker that is down is found before any waiting
    rests, megabytes = [rest()], _MESSAGE_BYTES / 1e6
    connection = above_idle(connect, "A connection")
    with traffic.connected():
        up = above_idle(lambda: traffic.upload(_MESSAGE_BYTES), f"{megabytes:g} MB up") / megabytes
        both = above_idle(lambda: traffic.echo(_MESSAGE_BYTES), f"{megabytes:g} MB up and down") / megabytes
    fit = {f"{link}_up": up, f"{link}_down": both - up, f"{link}_connection": connection}
    if not (found := {name: float(f"{joules:.3g}") for name, joules in fit.items() if joules > 0}):
        raise Failed(f"The meter {meter.name} could not tell the traffic from idle. Try a longer --window.")
    for name in sorted(fit.keys() - found.keys()):
        say(f"{name} is too small for this meter to tell, so it is left out.")
    return found
