"""What the coordinator needs of a meter. Meters belong to the agent's package, so a driver passes one in."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from lowtide_core.accounting.cost import Cost
from lowtide_core.accounting.ledger import Entry

T = TypeVar("T")


class ServerReading(NamedTuple):
    """The server's energy since the reading before."""

    work: list[Cost]  # above idle, and without the PUE
    rest: list[Entry]  # unpriced. With the work they add up to a meter of the whole server; otherwise there are none


class ServerMeter(Protocol):
    """Both methods block, and are called one at a time. A meter's failure is never raised."""

    def measure(self, call: Callable[[], T]) -> T:
        """Runs one of the coordinator's computations."""

    def read(self, round: int) -> ServerReading: ...
